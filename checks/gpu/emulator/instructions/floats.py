"""Floating-point arithmetic and conversions, and comparisons of every type."""

from collections.abc import Callable

import numpy as np

from emulator._decode import DTYPES, Operands, Run, instruction
from emulator._fault import require
from emulator._state import Block, Mask
from emulator.instructions.integers import LOGIC

_SCALAR = "f16|bf16|f32|f64"
_FLOAT = f"{_SCALAR}|f16x2|bf16x2|f32x2"
_INTEGER = "[su](?:8|16|32|64)"

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ORDERED = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
_COMPARISONS = {
    **_ORDERED,
    **{
        f"{name}u": lambda a, b, name=name: _ORDERED[name](a, b) | (a != a) | (b != b)
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMPARISON = "|".join(_COMPARISONS)


def _rounded(exact: np.ndarray, kind: str, mode: str = "rn") -> np.ndarray:
    """From float64, in one rounding."""
    dtype = DTYPES[kind]
    if mode == "rn" and kind.startswith("bf16"):
        # The cast passes through float32. An odd last bit there keeps ties from arising.
        single = _rounded(exact, "f32", "rz")
        return (single.view(np.uint32) | (single != exact)).view(np.float32).astype(dtype)
    nearest = exact.astype(dtype)
    if mode == "rn":
        return nearest
    goal = {"rz": np.zeros_like(exact), "rm": -np.inf, "rp": np.inf}[mode]
    wide = nearest.astype(np.float64)
    overshot = np.where(goal > exact, wide < exact, wide > exact)
    return np.where(overshot, np.nextafter(nearest, np.asarray(goal).astype(dtype)), nearest)


def _flushed(values: np.ndarray, kind: str) -> np.ndarray:
    smallest_normal = 2.0 ** (-14 if kind.startswith("f16") else -126)
    return np.where(np.abs(values) < smallest_normal, values * values.dtype.type(0), values)


def _clamped(values: np.ndarray, clamp: str) -> np.ndarray:
    if clamp == ".sat":
        return np.nan_to_num(values).clip(0, 1)
    return np.maximum(values, 0) if clamp == ".relu" else values


def _in_float64(
    operands: Operands,
    function: Callable[..., np.ndarray],
    kind: str,
    flush: str = "",
    clamp: str = "",
) -> Run:
    def compute(*sources: np.ndarray) -> np.ndarray:
        wide = [x.astype(np.float64) for x in sources]
        if flush:
            return _flushed(compute_wide(*[_flushed(x, kind) for x in wide]), kind)
        return compute_wide(*wide)

    def compute_wide(*wide: np.ndarray) -> np.ndarray:
        return _rounded(_clamped(function(*wide), clamp), kind)

    return operands.elementwise(compute, *[kind] * len(operands))


@instruction(f"(add|sub|mul)(?:.rn)?(.ftz)?(.sat)?.({_FLOAT})")
def _arithmetic(operands: Operands, name: str, flush: str, clamp: str, kind: str) -> Run:
    operands.expect(3)
    if kind.startswith("f32") and not flush and not clamp:
        return operands.elementwise(_ARITHMETIC[name], kind, kind, kind)
    return _in_float64(operands, _ARITHMETIC[name], kind, flush, clamp)


@instruction("(?:fma|mad).rn(.ftz)?(.sat|.relu)?.(f16|bf16|f32|f16x2|bf16x2|f32x2)")
def _fused(operands: Operands, flush: str, clamp: str, kind: str) -> Run:
    def fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        product = a * b  # exact
        total = product + c
        taken = total - product
        error = (product - (total - taken)) + (c - taken)
        # Rounds to odd, so that the next rounding is the only one that counts.
        nudge = np.isfinite(total) & (error != 0) & (total.view(np.uint64) & 1 == 0)
        return np.where(nudge, np.nextafter(total, error * np.inf), total)

    operands.expect(4)
    return _in_float64(operands, fused, kind, flush, clamp)


@instruction("div.(?:rn|full|approx)(.ftz)?.(f32|f64)")
def _divide(operands: Operands, flush: str, kind: str) -> Run:
    operands.expect(3)
    return _in_float64(operands, np.divide, kind, flush)


@instruction(f"({'|'.join(_FUNCTIONS)}).(?:rn|approx)(.ftz)?.({_FLOAT})")
def _function(operands: Operands, name: str, flush: str, kind: str) -> Run:
    operands.expect(2)
    return _in_float64(operands, _FUNCTIONS[name], kind, flush)


@instruction(f"(neg|abs)(.ftz)?.({_FLOAT})")
def _sign(operands: Operands, name: str, flush: str, kind: str) -> Run:
    operands.expect(2)
    return _in_float64(operands, np.negative if name == "neg" else np.abs, kind, flush)


@instruction("copysign.(f32|f64)")
def _copy_sign(operands: Operands, kind: str) -> Run:
    return operands.elementwise(lambda sign, size: np.copysign(size, sign), kind, kind, kind)


@instruction(f"(min|max)(.ftz)?(.NaN)?.({_FLOAT})")
def _extreme(operands: Operands, name: str, flush: str, keep_nan: str, kind: str) -> Run:
    of_two = (np.minimum if keep_nan else np.fmin) if name == "min" else None
    of_two = of_two or (np.maximum if keep_nan else np.fmax)

    def extreme(first: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        for other in rest:
            # Zeros of opposite sign are ordered too.
            tie = np.where(np.signbit(first) == (name == "min"), first, other)
            first = np.where(first == other, tie, of_two(first, other))
        return first

    operands.expect(3, 4)
    return _in_float64(operands, extreme, kind, flush)


@instruction(f"cvt(?:.(rn|rz|rm|rp))?(.ftz)?(.sat|.relu)?.({_SCALAR}).({_SCALAR}|[su](?:8|16|32))")
def _to_float(operands: Operands, mode: str, flush: str, clamp: str, result: str, kind: str) -> Run:
    def convert(a: np.ndarray) -> np.ndarray:
        wide = _flushed(a.astype(np.float64), "f32") if flush else a.astype(np.float64)
        return _rounded(_clamped(wide, clamp), result, mode or "rn")

    return operands.elementwise(convert, result, kind)


@instruction("cvt.rn.(f32|f64).([su]64)")
def _long_to_float(operands: Operands, result: str, kind: str) -> Run:
    return operands.elementwise(lambda a: a.astype(DTYPES[result]), result, kind)


@instruction("cvt.(rn|rz)(.relu)?.(f16x2|bf16x2).f32")
def _to_pair(operands: Operands, mode: str, clamp: str, result: str) -> Run:
    def convert(high: np.ndarray, low: np.ndarray) -> np.ndarray:
        return _rounded(_clamped(np.array([low, high], np.float64).T.ravel(), clamp), result, mode)

    return operands.elementwise(convert, result, "f32", "f32")


@instruction(f"cvt.(rni|rzi|rmi|rpi)(.ftz)?(?:.sat)?.({_INTEGER}).({_SCALAR})")
def _to_integer(operands: Operands, mode: str, flush: str, result: str, kind: str) -> Run:
    limits = np.iinfo(DTYPES[result])

    def convert(a: np.ndarray) -> np.ndarray:
        wide = _flushed(a.astype(np.float64), kind) if flush else a.astype(np.float64)
        whole = np.nan_to_num(_TO_INTEGER[mode](wide)).clip(limits.min, None)
        return np.where(whole >= limits.max, limits.max, whole.astype(limits.dtype))

    return operands.elementwise(convert, result, kind)


@instruction(rf"cvt.(rni|rzi|rmi|rpi)(.ftz)?.({_SCALAR}).\3")
def _to_whole(operands: Operands, mode: str, flush: str, kind: str) -> Run:
    operands.expect(2)
    return _in_float64(operands, _TO_INTEGER[mode], kind, flush)


@instruction(f"setp.({_COMPARISON})(?:.(and|or|xor))?(.ftz)?.({_FLOAT}|[bsu](?:16|32|64))")
def _set_predicate(operands: Operands, name: str, logic: str, flush: str, kind: str) -> Run:
    destinations, *_ = operands.expect(4 if logic else 3)
    compare = _comparison(operands, name, flush, kind)
    writes = [operands.writer(text.strip(), "pred") for text in destinations.split("|")]
    other = operands.reader(operands[3], "pred") if logic else None

    def run(block: Block, mask: Mask) -> None:
        holds = compare(block)
        # A second destination is for the upper half of a pair, or else for the opposite.
        results = holds.reshape(-1, 2).T.copy() if kind.endswith("x2") else (holds, ~holds)
        if other:
            results = [LOGIC[logic](result, other(block)) for result in results]
        for write, result in zip(writes, results, strict=False):
            write(block, mask, result)

    return run


@instruction(f"set.({_COMPARISON})(.ftz)?.([su]32|[su]16|{_FLOAT}).({_FLOAT}|[bsu](?:16|32|64))")
def _set(operands: Operands, name: str, flush: str, result: str, kind: str) -> Run:
    write = operands.writer(operands.expect(3)[0], result)
    compare = _comparison(operands, name, flush, kind)
    dtype = DTYPES[result]
    if "f" not in result:
        dtype = np.dtype(f"i{2 if kind.endswith('x2') else dtype.itemsize}")
    true, false = np.array([1 if "f" in result else -1, 0]).astype(dtype)
    return lambda block, mask: write(block, mask, np.where(compare(block), true, false))


def _comparison(
    operands: Operands, name: str, flush: str, kind: str
) -> Callable[[Block], np.ndarray]:
    require(name not in ("lo", "ls", "hi", "hs") or kind[0] == "u", "unknown comparison")
    a, b = (operands.reader(text, kind) for text in operands[1:3])
    compare = _COMPARISONS[name]
    if flush:
        return lambda block: compare(_flushed(a(block), kind), _flushed(b(block), kind))
    return lambda block: compare(a(block), b(block))
