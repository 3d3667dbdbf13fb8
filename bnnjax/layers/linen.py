"""Quantized layers for Flax linen."""

from bnnjax.layers._linen import Conv, Dense

__all__ = ["Conv", "Dense"]
