"""What every operation must return, in plain NumPy on unpacked values. Imports nothing of ours."""

import itertools

import numpy as np

ENCODINGS = ("bipolar", "unsigned", "signed")


def levels(bits, encoding):
    """The value of each code, from code 0 up."""
    codes = np.arange(2**bits)
    if encoding == "bipolar":
        return 2 * codes - (2**bits - 1)
    if encoding == "signed":
        return np.where(codes < 2 ** (bits - 1), codes, codes - 2**bits)
    return codes


def words(values, bits=1, encoding="bipolar", axis=-1):
    """The stored layout of `values`."""
    values = np.moveaxis(np.asarray(values), axis, -1)
    codes = (values[..., None] == levels(bits, encoding)).argmax(-1)
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % 32)])
    planes = [np.packbits((codes >> i) & 1, axis=-1, bitorder="little") for i in range(bits)]
    return np.moveaxis(np.ascontiguousarray(np.concatenate(planes, -1)).view("<u4"), -1, axis)


def spread(part, block_size, length, axis):
    """From one entry per block to one per element, in float64."""
    return np.asarray(part, np.float64).take(np.arange(length) // block_size, axis)


def matmul(a, b):
    """In float64, which holds every int32 sum exactly."""
    return np.asarray(a, np.float64) @ np.asarray(b, np.float64)


def windows(x, window, strides=1, padding="VALID", pad_value=0, dilation=1):
    """Yields each tap's index, and the elements of `x` [N, *spatial, C] under it."""
    rank = len(window)
    strides, dilation = np.broadcast_to(strides, rank), np.broadcast_to(dilation, rank)
    image, span = np.array(x.shape[1:-1]), (np.array(window) - 1) * dilation + 1
    if isinstance(padding, str):
        same = np.maximum((np.ceil(image / strides).astype(int) - 1) * strides + span - image, 0)
        padding = {
            "VALID": [(0, 0)] * rank,
            "SAME": [(total // 2, total - total // 2) for total in same],
            "CAUSAL": [(length - 1, 0) for length in span],
        }[padding]
    x = np.pad(np.asarray(x, np.float64), [(0, 0), *padding, (0, 0)], constant_values=pad_value)
    output = np.maximum((np.array(x.shape[1:-1]) - span) // strides + 1, 0)
    for tap in itertools.product(*map(range, window)):
        view = x
        for i in range(rank):
            view = view.take(tap[i] * dilation[i] + strides[i] * np.arange(output[i]), axis=i + 1)
        yield tap, view


def conv(x, kernel, strides=1, padding="SAME", pad_value=0, dilation=1, groups=1):
    total = 0
    for tap, view in windows(x, kernel.shape[:-2], strides, padding, pad_value, dilation):
        pairs = zip(np.split(view, groups, -1), np.split(kernel[tap], groups, -1), strict=True)
        total = total + np.concatenate([matmul(part, weights) for part, weights in pairs], -1)
    return total


def max_pool(x, window, strides, padding="VALID"):
    return np.max([view for _, view in windows(x, window, strides, padding, -np.inf)], axis=0)
