"""What XLA does around the kernel: it lays out the operands and computes the corrections.

Every call becomes a convolution. The stored weights go to the kernel as they are. A fused layer is
at most two launches: XLA orders the activations, and our kernel ends in the output stage. Each of
these adds one more:

| Cause                                                 | What XLA does                           |
| `_tiles` splits the sum over several blocks           | adds the parts, and applies the stage   |
| The output channels are no multiple of 4              | copies the weights into 16-byte rows    |
| Integers by 8-bit unsigned or bipolar weights         | sums the activations' rows              |
| The activations have block scales                     | lays out the rows' sums or scales       |
| Activations with a shift (see `lhs_affine`)           | sums the weights, unless `fuse` did     |

uint8 and 8-bit bipolar activations have a shift, as do over 16 bipolar rows in `OneBit`.
"""

import math
from dataclasses import fields, replace

import jax
import jax.numpy as jnp
import numpy as np

from bnnjax._core import _arithmetic
from bnnjax._core._bits import word_count
from bnnjax._core._code import Code
from bnnjax._core._problem import Blocks, Conv, Operands, Product
from bnnjax._core._window import Window
from bnnjax.pallas._shared import ceil_div
from bnnjax.pallas.gpu import _kernel, _scale_layout, _tiles
from bnnjax.pallas.gpu._one_bit import OneBit
from bnnjax.pallas.gpu._plan import Device, Method, Part, Plan, Vectors, pad_pixels, pad_to
from bnnjax.pallas.gpu._scaled import Scaled
from bnnjax.pallas.gpu._tiles import COPY_BYTES, FEW_ROWS, MOST_ROWS, ROW_GROUP
from bnnjax.pallas.gpu._unpacked import Unpacked

_POINT = Window(shape=(1,), strides=(1,), dilation=(1,), padding=((0, 0),))


def compute(problem: Product, operands: Operands, device: Device, one_bit: bool) -> jax.Array:
    x, (result,) = operands["lhs"], problem.results(operands)
    if not isinstance(problem, Conv) or _is_pointwise(problem.window):
        common = {field.name: getattr(problem, field.name) for field in fields(Product)}
        problem = Conv(**common, window=_POINT, groups=1, pad_value=0)
        x = x.reshape(-1, 1, x.shape[-1])
    batch, height = x.shape[0], problem.window.output_shape(x.shape[1:-1])[0]
    if problem.blocks:
        y = _with_blocks(problem, problem.blocks, x, operands, device)
    else:
        method = _method(problem, batch, one_bit)
        problem, u = method.encode(problem, x)
        problem, u = _cut_into_strips(problem, method, u)
        y = _convolve(problem, method, u, operands, {}, device)
    joined = y.astype(result.dtype).reshape(batch, -1, result.size // (batch * height))
    return joined[:, :height].reshape(result.shape)


def _with_blocks(
    problem: Conv, blocks: Blocks, x: jax.Array, operands: Operands, device: Device
) -> jax.Array:
    method = Scaled.of(problem, blocks)
    whole, x, of_pixels = _scale_layout.centred_activations(problem, x, operands, method.run)
    problem, u = _cut_into_strips(whole, method, method.encode(whole, x)[1])
    of_pixels = {name: _cut_into_strips(whole, method, x)[1] for name, x in of_pixels.items()}
    parts = _scale_layout.row_parts(problem, of_pixels, method.run)
    parts |= _scale_layout.column_parts(problem, blocks, operands)
    return _convolve(problem, method, u, operands, parts, device)


def _method(problem: Conv, rows: int, one_bit: bool) -> Method:
    if one_bit and isinstance(problem.lhs, Code):
        return OneBit(problem.lhs, problem.rhs, small_batch=rows <= FEW_ROWS)
    return Unpacked.of(problem)


def _is_pointwise(window: Window) -> bool:
    return window.taps == math.prod(window.strides) == 1 and not window.is_padded


def _cut_into_strips(problem: Conv, method: Method, u: jax.Array) -> tuple[Conv, jax.Array]:
    """Fills the rows of a tile from a small batch, by cutting images into overlapping strips."""
    window, (batch, length) = problem.window, u.shape[:2]
    height = window.output_shape(u.shape[1 : 1 + window.rank])[0]
    strip_height = ceil_div(height, max(1, MOST_ROWS // batch))
    # One correction for padding serves all the rows of a tile, but only the outer strips are
    # padded. So an image that needs one stays whole.
    if strip_height == height or (_pads_wrongly(problem, method) and any(window.padding[0])):
        return problem, u
    stride, span = window.strides[0], window.spans[0]
    starts = np.arange(0, height, strip_height) * stride
    lines = starts[:, None] + np.arange((strip_height - 1) * stride + span)
    before = window.padding[0][0]
    after = max(0, int(lines.max()) + 1 - before - length)
    u = jnp.pad(u, [(0, 0), (before, after)] + [(0, 0)] * (u.ndim - 2))[:, lines]
    window = replace(window, padding=((0, 0), *window.padding[1:]))
    return replace(problem, window=window), u.reshape(-1, *u.shape[2:])


def _pads_wrongly(problem: Conv, method: Method) -> bool:
    """Whether the kernel's padding, u = 0, stands for another value than the one asked for."""
    _, shift = method.lhs_affine
    return problem.window.is_padded and problem.pad_value != shift


def _convolve(
    problem: Conv,
    method: Method,
    u: jax.Array,
    operands: Operands,
    parts: dict[str, Part],
    device: Device,
) -> jax.Array:
    """The result as [rows, positions, N], or with words for N."""
    weights = operands["rhs"]
    rows, image, columns = u.shape[0], u.shape[1:-2], weights.shape[-1]
    taps, words = problem.window.taps, word_count(problem.depth)
    positions = math.prod(problem.window.output_shape(image))
    gpu, family, interpret = device
    shape = rows, positions, taps, words, columns
    # The interpreter has no copies that go to several blocks.
    may_cluster = family.ASYNCHRONOUS and not interpret
    footprint = method.footprint
    if footprint.runs and footprint.planes == 1 and not family.ASYNCHRONOUS:
        # Block scales keep three sets of sums, and mma needs registers for the activations too.
        footprint = replace(footprint, most_rows=MOST_ROWS // 2)
    tiles = _tiles.choose(gpu, footprint, *shape, may_cluster=may_cluster)
    plan = Plan(problem, method, tiles, image, rows, columns, family, interpret)
    weights = weights.reshape(taps, problem.rhs.bits, words, columns)
    corrections = Vectors(_row_terms(plan, u), _tap_sums(plan, operands))
    activations, weights = _stack_planes(plan, u), pad_to(weights, -1, COPY_BYTES // 4)

    if tiles.splits > 1:
        partial = replace(plan, problem=problem.without_stage())
        shares = _kernel.launch(partial, activations, weights, corrections, parts)
        return problem.stage.apply(shares.sum(1, problem.accumulator, keepdims=True), operands)[0]

    vectors = corrections._replace(of_stage=tuple(operands[name] for name in problem.stage.vectors))
    return _kernel.launch(plan, activations, weights, vectors, parts)


def _row_terms(plan: Plan, u: jax.Array) -> jax.Array | None:
    """What to add to the multiplied dots, [positions, rows]."""
    of_pixels = plan.method.row_terms(u)
    if of_pixels is None:
        return None
    first, *rest = plan.problem.window.views(of_pixels[..., None])
    terms = plan.method.lhs_affine[0] * sum(rest, first).reshape(plan.rows, -1).T
    return pad_to(terms, -1, plan.tiles.rows)


def _tap_sums(plan: Plan, operands: Operands) -> jax.Array | None:
    """The weights' sums, [taps, N], if the epilogue needs them. A fused model supplies them."""
    problem = plan.problem
    if not plan.method.lhs_affine[1] and not _pads_wrongly(problem, plan.method):
        return None
    if problem.has_tap_sums:
        return operands["tap_sums"]
    return _arithmetic.tap_sums(problem, operands["rhs"])


def _stack_planes(plan: Plan, u: jax.Array) -> jax.Array:
    """From [rows, *image, planes, depth] to [rows, pixels, depth], stacking each tile's planes."""
    planes, depth = u.shape[-2:]
    u = pad_pixels(plan.problem, u.reshape(plan.rows, -1, planes, depth))
    u = pad_to(u, -1, plan.family.product_bytes(plan) // u.dtype.itemsize)
    if planes == 1:
        return pad_to(u[:, :, 0], 0, ROW_GROUP)
    u = pad_to(u, 0, plan.tiles.rows).reshape(-1, plan.tiles.rows, *u.shape[1:])
    return jnp.moveaxis(u, 3, 1).reshape(-1, u.shape[2], u.shape[4])
