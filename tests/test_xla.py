"""What the jnp fallback promises about memory."""

import jax
import numpy as np
import pytest

import bnnjax as bnn


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def packed(*shape, axis):
    return jax.eval_shape(lambda x: bnn.binarize(x, axis), jax.ShapeDtypeStruct(shape, np.float32))


@pytest.mark.parametrize("depth", [1024, 8192])
def test_matmul_holds_no_array_per_word(depth):
    a, b = packed(512, depth, axis=-1), packed(depth, 512, axis=-2)
    assert temporary_bytes(lambda a, b: bnn.matmul(a, b, "xla"), a, b) <= 3 * 512 * 512 * 4


@pytest.mark.parametrize("implementation", ["xla", "native"])
@pytest.mark.parametrize("is_packed", [True, False])
def test_conv_makes_no_float_patches(implementation, is_packed):
    shape = (1, 64, 64, 64)
    x = packed(*shape, axis=-1) if is_packed else jax.ShapeDtypeStruct(shape, np.float32)
    kernel = packed(3, 3, 64, 64, axis=-2)
    used = temporary_bytes(lambda x, k: bnn.conv(x, k, implementation=implementation), x, kernel)
    assert used <= 3 * 4 * np.prod(shape)  # patches would be nine images
