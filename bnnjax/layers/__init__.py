"""Quantized layers for Flax NNX. Those for linen are in `layers.linen`."""

from bnnjax.layers import linen
from bnnjax.layers._nnx import Conv, Linear

__all__ = ["Conv", "Linear", "linen"]
