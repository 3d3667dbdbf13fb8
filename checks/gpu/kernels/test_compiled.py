"""Whole programs at full size, which are compiled but too large to emulate."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from soundness import assert_sound, instruction_for

import bnnjax as bnn
from checks.gpu import counts
from checks.gpu.compiler import compile_for
from checks.gpu.workloads import CODES, DECODING, WORKLOADS


def operands_of(work):
    if work.lhs in CODES:
        return "bits"
    return "floats" if "float" in work.lhs else "integers"


@pytest.mark.parametrize(
    ("work", "implementation"),
    [(work, name) for work in WORKLOADS for name in work.implementations(both_families=True)],
    ids=str,
)
def test_benchmark_shapes(gpu, tally, work, implementation):
    operands, _ = jax.eval_shape(work.operands, jax.random.key(0))
    hlo, (kernel,) = compile_for(gpu, functools.partial(work.packed, implementation), *operands)
    assert_sound(gpu, kernel, instruction_for(gpu, implementation, operands_of(work)), tally)
    assert counts.launches(hlo) <= (3 if work in DECODING else 2)  # one adds the splits


@pytest.mark.parametrize("limit", counts.LIMITS, ids=lambda limit: limit.name)
def test_hopper_stays_within_its_limits(gpu, limit):
    if gpu.arch != "sm_90a":
        pytest.skip("the limits are set for Hopper")
    assert 0 < limit.count(gpu) <= limit.most


@pytest.mark.parametrize("fused", [False, True])
def test_frozen_model_reaches_the_kernels_by_default(gpu, tally, fused):
    rngs = nnx.Rngs(0)
    layers = nnx.Sequential(
        bnn.layers.Conv(64, 96, (3, 3), rngs=rngs),
        nnx.BatchNorm(96, rngs=rngs),
        bnn.layers.Conv(96, 32, (3, 3), strides=2, rngs=rngs),
        lambda x: x.reshape(len(x), -1),
        bnn.layers.Linear(512, 10, input_quantizer=None, rngs=rngs),
    )
    model, x = bnn.freeze(layers), jax.ShapeDtypeStruct((4, 8, 8, 64), jnp.float32)
    hlo, kernels = compile_for(gpu, bnn.fuse(model) if fused else lambda x: model(x), x)
    assert hlo.count('custom_call_target="mosaic_gpu') == len(kernels) == 3
    for kernel in kernels:
        operands = "floats" if ".bf16.bf16" in kernel.ptx else "bits"
        assert_sound(gpu, kernel, instruction_for(gpu, "pallas_gpu:b1", operands), tally)
    tally.frozen_models += 1


@pytest.mark.parametrize("implementation", ["pallas_gpu:unpacked", "pallas_gpu:b1"])
@pytest.mark.parametrize(
    ("batch", "channels", "window"),
    [((64, 8, 8), 256, 3), ((64, 8, 8), 72, 3), ((1, 28, 28), 128, 3), ((1,), 1000, None)],
    ids=str,
)
def test_a_fused_layer_takes_two_kernels(gpu, implementation, batch, channels, window):
    def launches(layers):
        rngs, parts = nnx.Rngs(0), []
        for _ in range(layers):
            settings = {"implementation": implementation, "rngs": rngs}
            if window:
                parts.append(bnn.layers.Conv(channels, channels, (window, window), **settings))
            else:
                parts.append(bnn.layers.Linear(channels, channels, **settings))
            parts.append(nnx.BatchNorm(channels, rngs=rngs))
        fused = bnn.fuse(bnn.freeze(nnx.Sequential(*parts)))
        hlo, _ = compile_for(gpu, fused, jax.ShapeDtypeStruct((*batch, channels), jnp.float32))
        return counts.launches(hlo)

    assert 0 < launches(3) - launches(2) <= 2


@pytest.mark.parametrize("columns", [2048, 16384], ids=["split", "whole"])
def test_weights_in_blocks_are_not_copied(gpu, columns):
    def weights():
        part = jnp.ones((4096 // 32, columns), jnp.float16)
        codes = bnn.pack(jnp.ones((4096, columns)), 4, "unsigned", -2)
        return bnn.QuantizedArray(codes, part, part.astype(jnp.int8), 32, part)

    x = jax.ShapeDtypeStruct((8, 4096), jnp.bfloat16)
    hlo, _ = compile_for(gpu, bnn.matmul, x, jax.eval_shape(weights))
    arrays = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", hlo)
    smallest_part = 4096 // 32 * columns
    large = {op for shape, op in arrays if math.prod(map(int, shape.split(","))) >= smallest_part}
    assert large == {"parameter", "bitcast"}


@pytest.mark.parametrize("implementation", ["pallas_gpu:unpacked", "pallas_gpu:b1"])
def test_under_x64(gpu, tally, implementation):
    def operands():
        return bnn.pack(jnp.ones((30, 5, 5, 64))), bnn.pack(jnp.ones((3, 3, 64, 64)), axis=-2)

    function = functools.partial(bnn.conv, implementation=implementation)
    with jax.enable_x64():
        _, (kernel,) = compile_for(gpu, function, *jax.eval_shape(operands))
    assert_sound(gpu, kernel, instruction_for(gpu, implementation, "bits"), tally)


@pytest.mark.parametrize(("lhs", "types"), [("int8", "s32 s8 s8"), ("bfloat16", "f32 bf16 bf16")])
def test_xla_keeps_its_dots_of_blocks_narrow(gpu, lhs, types):
    def weights():
        codes = bnn.pack(jnp.ones((2048, 1024)), 4, "signed", -2)
        return bnn.QuantizedArray(codes, jnp.ones((2048 // 32, 1024), jnp.float16), block_size=32)

    x, function = jax.ShapeDtypeStruct((16, 2048), lhs), lambda x, w: bnn.matmul(x, w, "xla")
    hlo, _ = compile_for(gpu, function, x, jax.eval_shape(weights))
    type_of = dict(re.findall(r"(%\S+) = (\w+)\[", hlo))
    dots = re.findall(r"(%\S+) = \S+ dot\((%\S+), (%\S+)\)", hlo)
    assert {" ".join(map(type_of.get, dot)) for dot in dots} == {types}
