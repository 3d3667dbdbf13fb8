"""Quantizers for training, conversion to and from codes, and exact integer arithmetic."""

from bnnjax.quant._ascend import ascend_dequantize, ascend_quantize, ascend_requantize
from bnnjax.quant._litert import add, multiply, requantize, subtract
from bnnjax.quant._protocol import Quantizer
from bnnjax.quant._quantize import dequantize, quantize
from bnnjax.quant._training import (
    AbsmaxInt8,
    AbsmeanTernary,
    ApproxSign,
    DoReFa,
    MagnitudeAwareSign,
    SteHeaviside,
    SteSign,
    SteTern,
    SwishSign,
    XnorSign,
)

__all__ = [
    "AbsmaxInt8",
    "AbsmeanTernary",
    "ApproxSign",
    "DoReFa",
    "MagnitudeAwareSign",
    "Quantizer",
    "SteHeaviside",
    "SteSign",
    "SteTern",
    "SwishSign",
    "XnorSign",
    "add",
    "ascend_dequantize",
    "ascend_quantize",
    "ascend_requantize",
    "dequantize",
    "multiply",
    "quantize",
    "requantize",
    "subtract",
]
