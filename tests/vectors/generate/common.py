"""Shared plumbing for the vector generators: arguments, case store, a slow convolution."""

import argparse
import collections
import json
import pathlib

import numpy as np


def parse_args(doc):
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("--seed", type=int, required=True, help="decides shapes and values")
    parser.add_argument("--out", type=pathlib.Path, required=True, help="output folder")
    parser.add_argument("--audit", action="store_true", help="also print the slower cross-checks")
    return parser.parse_args()


class Draw:
    """Random choices that come back as plain Python values."""

    def __init__(self, seed, stream):
        self.rng = np.random.default_rng([seed, stream])

    def int(self, low, high):
        """Both ends included."""
        return int(self.rng.integers(low, high + 1))

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def ints(self, low, high, shape, dtype):
        return self.rng.integers(low, high, shape, dtype=dtype, endpoint=True)


class Family:
    """Collects cases, then writes <name>.npz and <name>.json."""

    def __init__(self, name, peer, version, environment):
        self.name = name
        self.head = {"peer": peer, "version": version, "environment": environment}
        self.cases, self.arrays = [], {}
        self.counts = collections.Counter()

    def add(self, op, params, inputs, outputs, tag=None):
        assert not set(inputs) & set(outputs)
        case = f"{op}_{self.counts[op]:03d}" + (f"_{tag}" if tag else "")
        self.counts[op] += 1
        for key, value in {**inputs, **outputs}.items():
            self.arrays[f"{case}/{key}"] = np.array(value, order="C")
        self.cases.append(
            {
                "case": case,
                "op": op,
                "params": params,
                "inputs": list(inputs),
                "outputs": list(outputs),
            }
        )

    def write(self, args):
        folder = args.out
        folder.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(folder / f"{self.name}.npz", **self.arrays)
        rows = ",\n".join(json.dumps(case, allow_nan=False) for case in self.cases)
        text = (
            json.dumps({**self.head, "random_state": args.seed})[:-1]
            + ', "cases": [\n'
            + rows
            + "\n]}\n"
        )
        (folder / f"{self.name}.json").write_text(text)
        print(self.name, len(self.cases), dict(self.counts))


def correlate(x, w, strides, pads, dilation=(1, 1), groups=1, fill=0):
    """NHWC by HWIO cross-correlation; pads is (top, left, bottom, right)."""
    top, left, bottom, right = pads
    x = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=fill)
    kh, kw, per_group, filters = w.shape
    (sh, sw), (dh, dw) = strides, dilation
    oh = (x.shape[1] - (kh - 1) * dh - 1) // sh + 1
    ow = (x.shape[2] - (kw - 1) * dw - 1) // sw + 1
    y = np.zeros((len(x), oh, ow, filters), np.result_type(x, w))
    step = filters // groups
    for i, j, g in np.ndindex(kh, kw, groups):
        window = x[:, i * dh :: sh, j * dw :: sw, g * per_group : (g + 1) * per_group]
        outs = slice(g * step, (g + 1) * step)
        y[..., outs] += window[:, :oh, :ow] @ w[i, j, :, outs]
    return y
