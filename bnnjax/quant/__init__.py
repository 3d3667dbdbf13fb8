"""Quantizers for training, conversion to and from codes, and exact integer arithmetic."""

from bnnjax.quant._ascend import ascend_dequantize, ascend_quantize, ascend_requantize
from bnnjax.quant._learned import Lsq, RSign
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
from bnnjax.quant._uniform import Uniform

__all__ = [
    "AbsmaxInt8",
    "AbsmeanTernary",
    "ApproxSign",
    "DoReFa",
    "Lsq",
    "MagnitudeAwareSign",
    "Quantizer",
    "RSign",
    "SteHeaviside",
    "SteSign",
    "SteTern",
    "SwishSign",
    "Uniform",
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
