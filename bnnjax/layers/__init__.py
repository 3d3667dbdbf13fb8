"""Quantized layers for Flax NNX. Those for linen are in `layers.linen`."""

from bnnjax.layers import linen
from bnnjax.layers._einsum import einsum
from bnnjax.layers._nnx import Conv, Linear
from bnnjax.layers._nnx_shaped import ConvTranspose, Einsum, Embed, LinearGeneral
from bnnjax.layers._rprelu import RPReLU

__all__ = [
    "Conv",
    "ConvTranspose",
    "Einsum",
    "Embed",
    "Linear",
    "LinearGeneral",
    "RPReLU",
    "einsum",
    "linen",
]
