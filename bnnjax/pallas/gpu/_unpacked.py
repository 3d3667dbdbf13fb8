"""The inner step that unpacks weights in registers, into the int8 or 16-bit tensor cores.

A register of the tensor cores' left operand holds L consecutive elements, 4 of int8 or 2 of a
16-bit float. `(word >> q) & 0x01010101` fills all four bytes at once, with bits q, q + 8, q + 16
and q + 24. So element `L q + i` of the operand is bit `q + 32 i / L` of the word, and the
activations are put in the same order beforehand. Runs of 16 take half a word at a time, with 16
for 32 in that formula.

Only Pallas's own primitives are used. They cannot view a word as four bytes, so each element
repeats its register's arithmetic and keeps its own field; the compiler shares the common part.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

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
    group: int = WORD_BITS  # the elements that are unpacked together, and change their order

    @property
    def dtype(self) -> np.dtype:
        """What the tensor cores multiply."""
        if isinstance(self.lhs, Code):
            return np.dtype(np.int8)
        return np.dtype(np.float16 if self.lhs == np.float16 else jnp.bfloat16)

    @property
    def layout(self) -> Any:
        """Of the unpacked weights."""
        return plgpu.Layout.WGMMA_8BIT if isinstance(self.lhs, Code) else plgpu.Layout.WGMMA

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
        return problem, self.in_order(x)

    def in_order(self, x: jax.Array) -> jax.Array:
        """From [..., depth] to [..., planes, depth], in the order of the unpacked weights."""
        u = jnp.stack(bfloat16_parts(x, 3) if self.is_split else [x], -2).astype(self.dtype)
        per_register = 4 // self.dtype.itemsize
        fields = u.reshape(*u.shape[:-1], -1, per_register, self.group // per_register)
        return fields.swapaxes(-1, -2).reshape(u.shape)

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
        """Adds one step to `sums`, unpacking a few words while the last few are multiplied."""
        unpack = self.unpacker(plan.tiles.columns)
        words = plgpu.load(weights, layout=self.layout.reduce(1), optimized=False)

        def values(index: int) -> jax.Array:
            return unpack(words[p, index] for p in range(self.rhs.bits)).astype(self.dtype)

        count = plan.swizzle // self.footprint.word_bytes
        for start in range(0, plan.tiles.words, count):
            left = jnp.concatenate([values(start + i) for i in range(count)], 1)
            multiply(plan, sums, left, u, start * WORD_BITS)

    def unpacker(
        self, columns: int, zero_point: jax.Array | None = None
    ) -> Callable[[Iterable[jax.Array]], jax.Array]:
        """A function from a word [columns] of each plane to the values [columns, group].

        They are less `zero_point` [columns], and in float32 if `dtype` cannot count that high.
        """
        shape, per_register = (columns, self.group), 4 // self.dtype.itemsize
        element = indices(shape, 1, self.layout).astype(jnp.uint32)
        register = element >> (per_register.bit_length() - 1)
        field = (element & (per_register - 1)) * (self.group // per_register)
        centre = None
        if zero_point is not None:
            centre = spread(self._centre(zero_point.astype(jnp.int32)), shape, 0, self.layout)

        def unpack(words: Iterable[jax.Array]) -> jax.Array:
            planes = [spread(word, shape, 0, self.layout) >> register for word in words]
            if not isinstance(self.lhs, Code):
                return self._as_floats(planes, field, centre)
            if centre is None:
                return self._as_bytes(planes, field)
            return self._as_centred_bytes(planes, field, centre)

        return unpack

    def _centre(self, zero_point: jax.Array) -> jax.Array:
        """What `_as_centred_bytes` or `_as_floats` adds to take off a zero point."""
        if isinstance(self.lhs, Code):
            return (128 + self.rhs.offset - zero_point).astype(jnp.uint32) * _BYTES
        return (self.rhs.lowest - zero_point).astype(jnp.float32)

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

    def _as_centred_bytes(
        self, planes: list[jax.Array], field: jax.Array, centre: jax.Array
    ) -> jax.Array:
        """Each value plus 128 lies from 0 to 255, so in the end no byte has borrowed or carried."""
        first, *rest = (
            (plane & _BYTES) * np.uint32(weight % 2**32)
            for plane, weight in zip(planes, self.rhs.plane_weights, strict=True)
        )
        return ((sum(rest, first) + centre) >> field).astype(jnp.int8) ^ np.int8(-128)

    def _as_floats(
        self, planes: list[jax.Array], field: jax.Array, centre: jax.Array | None
    ) -> jax.Array:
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
        lowest = code.lowest if centre is None else centre.astype(carrier)
        return (floats - base) * code.step + lowest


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
