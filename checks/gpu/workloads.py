"""The products that the GPU kernels are compiled for, and that bench.gpu times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import bnnjax as bnn
from bnnjax._core._stages import Threshold
from bnnjax.ops._conv import staged_conv
from bnnjax.ops._matmul import staged_matmul

CODES = {"1-bit": (1, "bipolar"), "ternary": (2, "signed"), "4-bit": (4, "signed")}


@dataclass(frozen=True)
class Workload:
    lhs: str  # a key of CODES, or a dtype
    rhs: str
    lhs_shape: tuple[int, ...]
    rhs_shape: tuple[int, ...]
    peer: str  # the dtype that XLA multiplies
    packed_output: bool = False
    block_size: int | None = None  # of the weights, with a float16 scale for each block

    def __str__(self) -> str:
        shapes = " by ".join("x".join(map(str, s)) for s in (self.lhs_shape, self.rhs_shape))
        rhs = f"{self.rhs} in blocks of {self.block_size}" if self.block_size else self.rhs
        return f"{self.lhs} by {rhs}, {shapes}" + ", packed output" * self.packed_output

    def implementations(self, both_families: bool) -> Sequence[str]:
        """Only Hopper has two families, and only packed activations have 1-bit kernels."""
        names = ["unpacked", *["mma"] * both_families]
        if self.lhs in CODES:
            names += ["b1", *["mma_b1"] * both_families]
        return [f"pallas_gpu:{name}" for name in names]

    def shrunk(self) -> "Workload":
        def shrink(shape: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(40 if length > 16 else min(length, 2) for length in shape)

        return replace(self, lhs_shape=shrink(self.lhs_shape), rhs_shape=shrink(self.rhs_shape))

    def operands(self, key: jax.Array) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The same random values as the arguments of `packed` and of `dense`."""
        lhs_key, rhs_key, scale_key = jax.random.split(key, 3)
        x, w = (
            _values(lhs_key, self.lhs, self.lhs_shape),
            _values(rhs_key, self.rhs, self.rhs_shape),
        )
        lhs = bnn.pack(x, *CODES[self.lhs]) if self.lhs in CODES else x.astype(self.lhs)
        rhs: Any = bnn.pack(w, *CODES[self.rhs], axis=-2)
        if self.block_size:
            shape = (*w.shape[:-2], math.ceil(w.shape[-2] / self.block_size), w.shape[-1])
            scale = jax.random.randint(scale_key, shape, -2, 3).astype(jnp.float16)
            rhs = bnn.QuantizedArray(rhs, scale, block_size=self.block_size)
            w *= jnp.repeat(scale, self.block_size, -2)[..., : w.shape[-2], :].astype(w.dtype)
        # Sums of binary products are even here, so the peer's rounding cannot cross 1.
        threshold, flip = (jnp.full(w.shape[-1], value, jnp.int32) for value in (1, 0))
        stage = Threshold.of(threshold, flip) if self.packed_output else None
        dense_w = w.T if w.ndim == 2 else jnp.moveaxis(w, -1, 0)  # as the tensor cores like it
        return (lhs, rhs, stage), (x.astype(self.peer), dense_w.astype(self.peer))

    def packed(self, implementation: str | None, *operands: Any) -> jax.Array:
        product = staged_matmul if len(self.rhs_shape) == 2 else staged_conv
        return product(*operands, implementation)

    def dense(self, x: jax.Array, w: jax.Array) -> jax.Array:
        if w.ndim == 4:
            layout = ("NHWC", "OHWI", "NHWC")
            return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)
        sums = jnp.int32 if self.peer == "int8" else jnp.float32
        return jnp.einsum("mk,nk->mn", x, w, preferred_element_type=sums)

    def agrees(self, ours: jax.Array, theirs: jax.Array) -> jax.Array:
        """Exactly: all values are small integers, whose sums float32 holds."""
        expected = bnn.binarize(theirs - 1.0, implementation="xla").words
        return (ours == (expected if self.packed_output else theirs.astype(ours.dtype))).all()


# One token through a language model's layers. These fill a GPU only if their sums are split.
DECODING = tuple(
    Workload(lhs, "4-bit", (1, depth), (depth, columns), "bfloat16", block_size=32)
    for depth, columns in [(2048, 1024), (2048, 2048), (4096, 1024), (4096, 4096)]
    for lhs in ("int8", "bfloat16")
)
WORKLOADS = (
    Workload("1-bit", "1-bit", (8192, 8192), (8192, 8192), "int8", True),
    Workload("1-bit", "1-bit", (256, 14, 14, 256), (3, 3, 256, 256), "bfloat16", True),
    Workload("int8", "ternary", (8, 16384), (16384, 16384), "bfloat16"),
    Workload("1-bit", "1-bit", (8, 16384), (16384, 16384), "bfloat16"),
    Workload("bfloat16", "ternary", (8, 16384), (16384, 16384), "bfloat16"),
    Workload("int8", "ternary", (4096, 4096), (4096, 4096), "int8"),
    Workload("int8", "1-bit", (8, 16384), (16384, 16384), "bfloat16", block_size=128),
    Workload("int8", "4-bit", (8, 16384), (16384, 16384), "bfloat16", block_size=32),
    Workload("bfloat16", "4-bit", (8, 16384), (16384, 16384), "bfloat16", block_size=32),
    Workload("int8", "ternary", (4096, 4096), (4096, 4096), "int8", block_size=256),
    *DECODING,
)


def _values(key: jax.Array, kind: str, shape: tuple[int, ...]) -> jax.Array:
    if kind == "1-bit":
        return 2 * jax.random.randint(key, shape, 0, 2, jnp.int8) - 1
    lowest, highest = {"ternary": (-1, 1), "4-bit": (-8, 7)}.get(kind, (-127, 126))
    return jax.random.randint(key, shape, lowest, highest + 1, jnp.int8)
