"""The inner step that unpacks weights in registers, into the int8 or 16-bit tensor cores.

A register of the tensor cores' left operand holds L consecutive elements, 4 of int8 or 2 of a
16-bit float. `(word >> q) & 0x01010101` fills all four bytes at once, with bits q, q + 8, q + 16
and q + 24. So element `L q + i` of the operand is bit `q + 32 i / L` of the word, and the
activations are put in the same order beforehand.

Only Pallas's own primitives are used. They cannot view a word as four bytes, so each element
repeats its register's arithmetic and keeps its own field; the compiler shares the common part.
"""

import functools
import operator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from bnnjax._core._bits import WORD_BITS, unpack_values
from bnnjax._core._code import Code
from bnnjax._core._problem import Conv
from bnnjax.pallas._shared import bfloat16_parts
from bnnjax.pallas.gpu._fragments import indices, merge_planes, multiply, spread, zero_sums
from bnnjax.pallas.gpu._plan import Pipeline, Plan, Ref, without_padding
from bnnjax.pallas.gpu._tiles import Footprint

_BYTES = 0x01010101
_MOST_UNROLLED = 32  # weight words per column and step, over all planes


@dataclass(frozen=True)
class Unpacked:
    lhs: Code | np.dtype  # the values of integer activations, or the dtype of float ones
    rhs: Code

    @property
    def dtype(self) -> np.dtype:
        """What the tensor cores multiply."""
        if isinstance(self.lhs, Code):
            return np.dtype(np.int8)
        return np.dtype(np.float16 if self.lhs == np.float16 else jnp.bfloat16)

    @property
    def is_split(self) -> bool:
        """float32 activations become three bfloat16 terms, which add up to them exactly."""
        return not isinstance(self.lhs, Code) and self.lhs.itemsize > 2

    @property
    def footprint(self) -> Footprint:
        # Rows of at least 64 bytes: Mosaic rejects narrower ones beside int8 registers.
        least = 2 // self.dtype.itemsize
        return Footprint(
            word_bytes=WORD_BITS * self.dtype.itemsize,
            word_choices=tuple(
                n for n in (1, 2, 4, 8, 16) if least <= n <= _MOST_UNROLLED // self.rhs.bits
            ),
            planes=3 if self.is_split else 1,
            weight_planes=self.rhs.bits,
            margin=0,
            several_sums=self.is_split,
        )

    @property
    def lhs_affine(self) -> tuple[int, int]:
        return self.lhs.int8_affine if isinstance(self.lhs, Code) else (1, 0)

    @property
    def rhs_affine(self) -> tuple[int, int]:
        return self.rhs.int8_affine if isinstance(self.lhs, Code) else (1, 0)

    def encode(self, problem: Conv, x: jax.Array) -> tuple[Conv, jax.Array]:
        problem, x = dense_activations(problem, x, WORD_BITS)
        u = jnp.stack(bfloat16_parts(x, 3) if self.is_split else [x], -2).astype(self.dtype)
        per_register = 4 // self.dtype.itemsize
        fields = u.reshape(*u.shape[:-1], -1, per_register, WORD_BITS // per_register)
        return problem, fields.swapaxes(-1, -2).reshape(u.shape)

    def row_terms(self, u: jax.Array) -> jax.Array | None:
        _, shift = self.rhs_affine
        return shift * u.sum((-2, -1), dtype=jnp.int32) if shift else None

    def dots(self, plan: Plan, pipeline: Pipeline) -> jax.Array:
        shape, dtype = (plan.tiles.columns, plan.stacked_rows), plan.problem.accumulator

        def in_tensor_cores(sums: Ref) -> jax.Array:
            pipeline(lambda weights, u, _: self._multiply(plan, sums, weights, u), None)
            return sums[...]

        # The tensor cores truncate as they add, so a long sum would drift by more than float32
        # allows. Here they sum one step at a time.
        def add_step(weights: Ref, u: Ref, total: jax.Array) -> jax.Array:
            def one_step(sums: Ref) -> jax.Array:
                self._multiply(plan, sums, weights, u)
                return sums[...]

            return total + pl.run_scoped(one_step, plgpu.ACC(shape, dtype))

        if self.is_split:
            return merge_planes(pipeline(add_step, zero_sums(shape, dtype)), (1, 1, 1))
        return self.rhs_affine[0] * pl.run_scoped(in_tensor_cores, plgpu.ACC(shape, dtype))

    def _multiply(self, plan: Plan, sums: Ref, weights: Ref, u: Ref) -> None:
        """Adds one step to `sums`, unpacking each run of words while the last is multiplied."""
        is_integer = isinstance(self.lhs, Code)
        layout = plgpu.Layout.WGMMA_8BIT if is_integer else plgpu.Layout.WGMMA
        as_values = self._as_bytes if is_integer else self._as_floats
        shape, per_register = (plan.tiles.columns, WORD_BITS), 4 // self.dtype.itemsize
        element = indices(shape, 1, layout).astype(jnp.uint32)
        register = element >> (per_register.bit_length() - 1)
        field = (element & (per_register - 1)) * (WORD_BITS // per_register)
        words = plgpu.load(weights, layout=layout.reduce(1), optimized=False)

        def unpack(index: int) -> jax.Array:
            planes = (spread(words[p, index], shape, 0, layout) for p in range(self.rhs.bits))
            return as_values([plane >> register for plane in planes], field)

        run = plan.swizzle // self.footprint.word_bytes
        for start in range(0, plan.tiles.words, run):
            left = jnp.concatenate([unpack(start + i) for i in range(run)], 1)
            multiply(plan, sums, left, u, start * WORD_BITS)

    def _as_bytes(self, planes: list[jax.Array], field: jax.Array) -> jax.Array:
        """Each plane flips its own bits of the byte for code 0, so no sum carries."""
        code, (multiplier, shift) = self.rhs, self.rhs_affine
        zero, *singles = (
            (code.offset + weight - shift) // multiplier % 256
            for weight in (0, *code.plane_weights)
        )
        first, *rest = (
            (plane & _BYTES) * (single ^ zero)
            for plane, single in zip(planes, singles, strict=True)
        )
        return ((sum(rest, first) ^ np.uint32(zero * _BYTES)) >> field).astype(jnp.int8)

    def _as_floats(self, planes: list[jax.Array], field: jax.Array) -> jax.Array:
        """An integer in the fraction of the float 2**nmant adds to it, with no conversion."""
        code = self.rhs
        bits = (
            ((plane << p) >> field).astype(jnp.uint16) & 1 << p for p, plane in enumerate(planes)
        )
        steps = functools.reduce(operator.or_, bits)
        if code.encoding == "signed":  # counts from the lowest value
            steps ^= -code.lowest
        carrier = self.dtype
        if code.bits > jnp.finfo(carrier).nmant:
            carrier, steps = np.dtype(np.float32), steps.astype(jnp.uint32)
        base = np.array(2 ** jnp.finfo(carrier).nmant, carrier)
        floats = lax.bitcast_convert_type(steps | int(base.view(steps.dtype)), carrier)
        return ((floats - base) * code.step + code.lowest).astype(self.dtype)


def dense_activations(problem: Conv, x: jax.Array, multiple: int) -> tuple[Conv, jax.Array]:
    """Floats as float32, or integers as the u of their int8 form; zeros fill the last axis."""
    multiplier, shift = problem.lhs_code.int8_affine if problem.lhs_code else (1, 0)
    if isinstance(problem.lhs, Code):
        x = unpack_values(x, problem.lhs, problem.depth, -1)
    x = x.astype(problem.accumulator)
    # The kernel pads with u = 0. Any other value goes in here, unless no byte stands for it.
    if problem.pad_value != shift and (multiplier == 1 or problem.pad_value != 0):
        problem, x = without_padding(problem), problem.window.pad(x, problem.pad_value)
    if problem.lhs_code:
        x = (x - shift) // multiplier
    return problem, jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -problem.depth % multiple)])
