"""Quantized layers for Flax linen."""

from bnnjax.layers._linen import Conv, Dense, RPReLU
from bnnjax.layers._linen_shaped import ConvTranspose, DenseGeneral, Einsum, Embed

__all__ = ["Conv", "ConvTranspose", "Dense", "DenseGeneral", "Einsum", "Embed", "RPReLU"]
