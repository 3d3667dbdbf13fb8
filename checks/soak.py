"""Memory must stay flat over many native calls: `python checks/soak.py`. Needs Linux."""

from pathlib import Path

import jax
import numpy as np

import bnnjax as bnn

WARM_UP_CALLS = 2000


def resident_bytes() -> int:
    return 4096 * int(Path("/proc/self/statm").read_text().split()[1])


def main() -> None:
    w = bnn.binarize(np.ones((3, 3, 64, 64)), -2)
    step = jax.jit(lambda x, w: bnn.conv(bnn.binarize(x), w, implementation="native"))
    # The first is small enough for one thread, and the second is shared with the pool.
    for shape, calls in [((1, 3, 3, 64), 100_000), ((1, 40, 40, 64), 10_000)]:
        x = jax.numpy.ones(shape)
        for call in range(-WARM_UP_CALLS, calls):
            if call == 0:
                before = resident_bytes()
            step(x, w).block_until_ready()
        growth = resident_bytes() - before
        print(f"{calls:,} calls on {shape} added {growth:,} bytes")
        assert growth < 2**21


if __name__ == "__main__":
    main()
