"""Arrays of more than 2^31 elements are exact on the native kernels. Needs 12 GB of memory."""

import jax
import jax.numpy as jnp
import numpy as np

import bnnjax as bnn

PERIOD = 1009  # a prime, so that an index that wraps around lands on other values
rng = np.random.default_rng(0)


def signs(*shape: int) -> np.ndarray:
    return rng.choice(np.int8([-1, 1]), shape)


def repeated(block: np.ndarray, times: int) -> jax.Array:
    return jax.jit(lambda x: jnp.broadcast_to(x, (times, *x.shape)))(block)


def verify(name: str, huge: int, result: jax.Array, expected: np.ndarray) -> None:
    assert huge > 2**31
    assert all(np.array_equal(block, expected) for block in np.asarray(result)), name
    print(f"ok  {name}: {huge:,} elements")


def main() -> None:
    a, b = signs(PERIOD, 1024), signs(1024, 8)
    weights, expected = bnn.pack(b, axis=-2), a.astype(np.int32) @ b
    x = repeated(a.astype(jnp.bfloat16), 2100)
    bits = bnn.binarize(x, implementation="native")
    verify("binarize, then matmul", x.size, bnn.matmul(bits, weights, "native"), expected)
    x = repeated(a, 2100)
    verify("int8 matmul", x.size, bnn.matmul(x, weights, "native"), expected)

    kernel = signs(2, 1024, 8)
    shifted = np.pad(a, [(0, 1), (0, 0)])[1:]
    expected = a.astype(np.int32) @ kernel[0] + shifted.astype(np.int32) @ kernel[1]
    y = bnn.conv(x, bnn.pack(kernel, axis=-2), implementation="native")
    verify("int8 conv", x.size, y, expected)
    del x, bits

    a, b = signs(PERIOD, 32), signs(32, 1024)
    rows = bnn.binarize(repeated(a, 2100))
    y = bnn.matmul(rows, bnn.pack(b, axis=-2), "native")
    verify("matmul's result", y.size, y, a.astype(np.int32) @ b)


if __name__ == "__main__":
    main()
