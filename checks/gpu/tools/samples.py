"""Small kernels for the emulator's tests."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from emulator import prepare
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from checks.gpu.compiler import H100

Layout = plgpu.Layout


def kernel(body, shape, dtype, *scratch, **options):
    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(shape, dtype),
        scratch_types=scratch,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        **options,
    )


def swizzled(shape, dtype, swizzle=128):
    tiling = plgpu.TilingTransform((8, swizzle // np.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


def integers(shape, dtype, limit=100):
    return np.random.default_rng(shape).integers(-limit, limit, shape).astype(dtype)


def words(*shape):
    return np.random.default_rng(shape).integers(0, 2**32, shape, np.uint32)


def sums_type(dtype):
    return np.int32 if dtype == "int8" else np.float32


def edited(emulation, pattern, replacement, count=0):
    ptx, changes = re.subn(pattern, replacement, emulation.kernel.ptx, count=count)
    assert changes, pattern
    return emulation.with_ptx(ptx)


# Each case is an emulation, its arguments and what it should give.


@functools.cache
def wgmma_case(dtype="int8", swizzle=128, in_registers=True):
    """Three steps through one slot. TMA reads zeros for the rows that `b` lacks."""
    depth = swizzle // np.dtype(dtype).itemsize

    def body(a, b, result, a_slot, b_slot, staged, arrived):
        first = lax.axis_index("block")  # zero, but Pallas would refuse a static overhang

        def step(index, sums):
            for source, slot in (a, a_slot), (b, b_slot):
                box = source.at[pl.ds(first * 8, slot.shape[0]), pl.ds(index * depth, depth)]
                plgpu.copy_gmem_to_smem(box, slot, arrived)
            plgpu.barrier_wait(arrived)
            layout = Layout.WGMMA_8BIT if dtype == "int8" else Layout.WGMMA
            left = plgpu.load(a_slot, layout=layout, optimized=False) if in_registers else a_slot
            return pl.run_state(lambda acc: plgpu.wgmma(acc, left, b_slot.T))(plgpu.ACC.init(sums))

        zeros = plgpu.layout_cast(jnp.zeros((64, 32), result.dtype), Layout.WGMMA)
        staged[...] = lax.fori_loop(0, 3, step, zeros)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, result)
        plgpu.wait_smem_to_gmem(0)

    a, b = integers((64, 3 * depth), dtype), integers((24, 3 * depth), dtype)
    slots = (swizzled((rows, depth), dtype, swizzle) for rows in (64, 32))
    scratch = *slots, swizzled((64, 32), sums_type(dtype)), plgpu.Barrier(num_arrivals=2)
    function = kernel(body, (64, 32), sums_type(dtype), *scratch, grid=(1,), grid_names=("block",))
    expected = np.pad(a.astype(float) @ b.astype(float).T, [(0, 0), (0, 8)])
    return prepare(H100, function, a, b), (a, b), expected


@functools.cache
def mma_case(dtype="int8"):
    def body(a, b, result, a_slot, b_slot):
        a_slot[...], b_slot[...] = a[...], b[...]
        left = plgpu.load(a_slot, layout=Layout.MMA_LHS(dtype), optimized=False)
        right = plgpu.load(b_slot.T, layout=Layout.MMA_RHS(dtype), optimized=False)
        zeros = plgpu.layout_cast(jnp.zeros(result.shape, result.dtype), Layout.MMA_ACC(dtype))
        result[...] = plgpu.mma(zeros, left, right)

    a, b = integers((64, 64), dtype), integers((16, 64), dtype)
    slots = (plgpu.SMEM(x.shape, dtype) for x in (a, b))
    function = kernel(body, (64, 16), sums_type(dtype), *slots)
    return prepare(H100, function, a, b), (a, b), a.astype(float) @ b.astype(float).T


@functools.cache
def cluster_case():
    """Each block shares one tile along its row and one along its column, in three steps."""

    def body(lefts, rights, result, left, right, arrived, consumed):
        group, x, y = map(lax.axis_index, ("group", "x", "y"))

        @pl.loop(0, 3)
        def _(step):
            plgpu.copy_gmem_to_smem(lefts.at[group, step, x], left, arrived, collective_axes="y")
            plgpu.copy_gmem_to_smem(rights.at[group, step, y], right, arrived, collective_axes="x")
            plgpu.barrier_wait(arrived)
            result[group, step, x, y] = left[...] - right[...]
            plgpu.barrier_arrive(consumed)
            plgpu.barrier_wait(consumed)

    lefts, rights = integers((2, 2, 3, 2, 16, 32), "int32")
    slots = [plgpu.SMEM((16, 32), "int32")] * 2
    barriers = plgpu.Barrier(num_arrivals=2), plgpu.ClusterBarrier(collective_axes=("x", "y"))
    mesh = {"grid": (2,), "grid_names": ("group",), "cluster": (2, 2), "cluster_names": ("x", "y")}
    function = kernel(body, (2, 3, 2, 2, 16, 32), "int32", *slots, *barriers, **mesh)
    expected = lefts[:, :, :, None] - rights[:, :, None]
    return prepare(H100, function, lefts, rights), (lefts, rights), expected


@functools.cache
def overlapping_case():
    """A wgmma is in flight across the loop's back edge, with both operands in shared memory."""

    def body(a, b, result, a_slots, b_slots, sums):
        for step in range(3):
            a_slots[step], b_slots[step] = (
                plgpu.load(x.at[step], layout=Layout.WGMMA, optimized=False) for x in (a, b)
            )
        plgpu.commit_smem()

        @pl.loop(0, 3)
        def _(step):
            plgpu.wgmma(sums, a_slots.at[step], b_slots.at[step].T)
            plgpu.wgmma_wait(1)

        result[...] = sums[...]

    a, b = integers((2, 3, 64, 64), "bfloat16")
    slots = [swizzled(a.shape, a.dtype)] * 2
    function = kernel(body, (64, 64), "float32", *slots, plgpu.ACC((64, 64), "float32"))
    return prepare(H100, function, a, b), (a, b), (a.astype(float) @ b.astype(float).mT).sum(0)
