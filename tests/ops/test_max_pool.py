import chex
import jax
import numpy as np
import pytest
import reference
from harness import BINARY, CODES, kind_id, random_operand
from hypothesis import given
from hypothesis import strategies as st

import bnnjax as bnn


def check(shape, code, window, strides, padding, pool=bnn.max_pool):
    values, x = random_operand(np.random.default_rng(0), shape, code)
    pooled = pool(x, window, strides, padding)
    expected = reference.max_pool(values, window, strides, padding)
    assert (pooled.shape, pooled.bits, pooled.encoding) == (expected.shape, *code)
    np.testing.assert_array_equal(pooled.words, reference.words(expected, *code))


@pytest.mark.parametrize(
    "code", [BINARY, (1, "unsigned"), (1, "signed"), (3, "signed")], ids=kind_id
)
def test_padding_never_wins(code):
    check((2, 5, 4, 37), code, (2, 3), 2, "SAME")


def test_several_bits_with_64_bit_types_enabled():
    with jax.enable_x64():
        check((1, 4, 3), (2, "unsigned"), (2,), 2, "VALID")


@given(data=st.data(), code=st.just(BINARY) | st.sampled_from(CODES), rank=st.integers(1, 3))
def test_any_pooling(data, code, rank):
    image, window, strides = (data.draw(st.tuples(*[st.integers(1, n)] * rank)) for n in (6, 3, 3))
    padding = data.draw(st.sampled_from(["SAME", "VALID", "CAUSAL"]))
    check((2, *image, data.draw(st.integers(0, 70))), code, window, strides, padding)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_pooling(self):
        pool = self.variant(bnn.max_pool, static_argnums=(1, 2, 3))
        check((1, 6, 6, 40), BINARY, (2, 2), 2, "VALID", pool)
