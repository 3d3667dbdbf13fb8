"""The products that the TPU kernels are compiled for, and that bench.tpu times."""

from checks.tpu.compiler import BINARY, FOUR_BITS, TERNARY, Kind

Shape = tuple[int, ...]

# (M, K, N), and the kinds of activations and weights.
MATMULS: list[tuple[Shape, Kind, Kind]] = [
    ((rows, 4096, 4096), lhs, rhs)
    for rows in (8, 1024)
    for lhs, rhs in [(BINARY, BINARY), ("int8", BINARY), ("int8", TERNARY), ("bfloat16", TERNARY)]
]
# The same, and the size of the weights' blocks, which have float16 scales.
BLOCK_MATMULS: list[tuple[Shape, Kind, Kind, int]] = [
    ((rows, 4096, 4096), lhs, rhs, size)
    for rows in (8, 1024)
    for lhs, rhs, size in [
        ("int8", BINARY, 128),
        ("int8", TERNARY, 256),
        ("int8", FOUR_BITS, 32),
        ("bfloat16", FOUR_BITS, 32),
    ]
]
# Image and kernel, both 1-bit: the 3x3 convolutions of a ResNet.
CONVS: list[tuple[Shape, Shape]] = [
    ((8, side, side, channels), (3, 3, channels, channels))
    for side, channels in [(56, 64), (28, 128), (14, 256), (7, 512)]
]
