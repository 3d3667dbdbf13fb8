"""Quantizers for training."""

from bnnjax.quant._training import (
    AbsmaxInt8,
    AbsmeanTernary,
    ApproxSign,
    DoReFa,
    MagnitudeAwareSign,
    Quantizer,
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
]
