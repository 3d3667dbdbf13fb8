"""The one form of a frozen layer's packed weights, in NNX, in linen and in files."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from bnnjax._core import _scales, _vmap
from bnnjax._core._bits import WORD_BITS
from bnnjax._core._blocks import Blocking
from bnnjax._core._code import BINARY, Code, code_of
from bnnjax.arrays import PackedArray, QuantizedArray
from bnnjax.arrays._packed import checked_code, pack_held
from bnnjax.arrays._quantized import unchecked_quantized, without_codebook
from bnnjax.layers._arrangement import Arrangement

PARTS = ("scale", "zero_point", "offset")
RESTORE_ADVICE = (
    "For a checkpoint that was read without a target, or is from bnnjax 0.2, use "
    "bnnjax.restore(checkpoint, like)."
)


class Format(NamedTuple):
    code: Code
    block_size: int | None
    parts: tuple[str, ...]  # those of `PARTS` that the kernel has as arrays
    arrangement: Arrangement
    dtype: np.dtype  # of the latent weights
    codebook: tuple[int, ...] | None = None

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes of a `QuantizedArray` that are not leaves."""
        size, book = self.block_size, self.codebook
        blocks = {"block_size": size, "_blocking": size and Blocking(size, -2)}
        books = {"_codebook": book, "codebook": book and np.array(book, np.int8)}
        return {"_format": self, "zero_point": 0, **blocks, **books}

    def __str__(self) -> str:
        shape = "x".join(map(str, self.arrangement.arranged))
        blocks = [f"blocks{self.block_size}"] if self.block_size else []
        book = [f"codebook{zlib.crc32(np.int8(self.codebook)):08x}"] if self.codebook else []
        return "_".join(
            [f"{self.code.encoding}{self.code.bits}", shape, *blocks, *self.parts, *book]
        )


@jax.tree_util.register_pytree_with_keys_class
class PackedKernel(QuantizedArray):
    """A `QuantizedArray` that reads as the weights it stands for, in Flax's shape and dtype.

    Its codes and scales are arranged as a product takes them, [*window, K, N], after any axes that
    stack layers. The key of its words spells out its format, such as `bipolar1_250x8`, so that a
    checkpoint cannot be restored into a layer that would read the same words differently.
    """

    words: jax.Array
    _format: Format

    @classmethod
    def of(
        cls, encoded: PackedArray | QuantizedArray, arrangement: Arrangement, dtype: Any
    ) -> Self:
        """`encoded` holds the codes of the arranged kernel."""
        if not isinstance(getattr(encoded, "codes", None), PackedArray):
            encoded = without_codebook(encoded)
        codes = encoded.codes if isinstance(encoded, QuantizedArray) else encoded
        if not isinstance(codes, PackedArray):
            if (code := code_of(codes.dtype)) is None:
                raise TypeError(
                    f"A kernel's codes must be packed, int8 or uint8, got {codes.dtype}."
                )
            codes = pack_held(codes, code, -2)
        code = checked_code(codes, "kernel", axis=-2)
        block_size = getattr(encoded, "block_size", None)
        parts = {}
        for name in PARTS if isinstance(encoded, QuantizedArray) else ():
            part = getattr(encoded, name)
            part_dtype = np.int32 if name == "zero_point" else np.float32
            if name != "scale" and _scales.is_zero(part):
                continue
            if _scales.is_static(part) or (part.dtype != part_dtype and not block_size):
                part = jnp.asarray(part, part_dtype)
            if part.ndim < codes.ndim or part.shape[-1] != codes.shape[-1]:
                # With an entry for every column, a part can be split over a mesh as the words are.
                part = _scales.with_rank(part, codes.ndim)
                part = jnp.broadcast_to(part, (*part.shape[:-1], codes.shape[-1]))
            parts[name] = part
        codebook = getattr(encoded, "_codebook", None)
        own = Format(code, block_size, tuple(parts), arrangement, np.dtype(dtype), codebook)
        return cls.tree_unflatten(own, [codes.words, *parts.values()])

    @property
    def arranged(self) -> PackedArray | QuantizedArray:
        """The codes and scales as a product takes them, [*window, K, N]."""
        if not self._format.parts:
            return self.codes
        parts = self.scale, self.zero_point, self.offset
        return unchecked_quantized(
            self.codes, *parts, blocking=self._blocking, codebook=self._codebook
        )

    @property
    def arrangement(self) -> Arrangement:
        return self._format.arrangement

    @property
    def is_signs(self) -> bool:
        """Whether the kernel is one bipolar bit with no scales."""
        return self._format.code == BINARY and not self._format.parts

    @property
    def codes(self) -> PackedArray:  # type: ignore[override]
        code, depth = self._format.code, self.arrangement.arranged[-2]
        return PackedArray(self.words, depth, code.bits, code.encoding, -2)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[: -len(self.arrangement.groups)], *self.arrangement.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def dtype(self) -> np.dtype:
        return self._format.dtype

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return self.words.sharding

    def axis_names(self, names: Any) -> tuple[Any, ...]:
        """From the latent kernel's sharding annotation, one that suits every leaf.

        The summed axis keeps its name only for unscaled signs that fill an even number of words.
        """
        own, leaves = list(self.arrangement.names(names, self.ndim)), jax.tree.leaves(self)
        if not self.is_signs or self.codes.size % (2 * WORD_BITS):
            own[-2] = None
        lengths = zip(*(leaf.shape for leaf in leaves), strict=True)
        return tuple(
            n if len(set(each)) == 1 else None for n, each in zip(own, lengths, strict=True)
        )

    def _values(self) -> jax.Array:
        return self.arrangement.undo(self.arranged._values().astype(np.float32))

    def _check_codes(self) -> None:
        if not self.arrangement.is_plain:
            raise TypeError(
                f"This frozen kernel has the shape {self.shape}, but its codes are arranged as "
                f"{self.codes.shape}. Pass its .arranged to use the codes, or compute with it as "
                "with any array."
            )

    # Outside a layer, the kernel acts as an array of its values.

    def __jax_array__(self) -> jax.Array:
        return self._values().astype(self.dtype)

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, PackedKernel):
            return self._format == other._format and self.arranged == other.arranged
        is_numeric = np.isscalar(other) or isinstance(other, jax.Array | np.ndarray)
        return is_numeric and self.__jax_array__() == other

    def __hash__(self) -> int:
        return hash(self._format)

    def __repr__(self) -> str:
        return f"PackedKernel({self.arranged!r}, shape={self.arrangement.shape})"

    def tree_flatten(self) -> tuple[list[Any], Format]:
        words = _vmap.guarded(self.words, -2, "packed axis")
        return [words, *(getattr(self, name) for name in self._format.parts)], self._format

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        parts = {name: getattr(self, name) for name in self._format.parts}
        leaves = {str(self._format): self.words, **parts}
        return [(jax.tree_util.DictKey(key), leaf) for key, leaf in leaves.items()], self._format

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        self = object.__new__(cls)
        vars(self).update(static.attributes, scale=1.0, offset=0)
        vars(self).update(zip(("words", *static.parts), children, strict=True))
        return self


def computes_on_values(kind: type) -> None:
    """Gives a class that has `__jax_array__` the operators and the methods of an array."""

    def method(name: str) -> Callable[..., Any]:
        return lambda self, *arguments: getattr(self.__jax_array__(), name)(*arguments)

    def attribute(self: Any, name: str) -> Any:
        if name.startswith("_") or name not in _ARRAY_METHODS:
            raise AttributeError(f"A {kind.__name__} has no attribute {name!r}.")
        return getattr(self.__jax_array__(), name)

    for name in [*_OPERATORS, *_BINARY, *(f"r{name}" for name in _BINARY)]:
        setattr(kind, f"__{name}__", method(f"__{name}__"))
    kind.transpose, kind.__getattr__ = method("transpose"), attribute  # type: ignore[attr-defined]


_ARRAY_METHODS = {*dir(jax.Array), "at", "mT"} & {*dir(np.ndarray), "at"}
_BINARY = ["add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"]
_OPERATORS = ["lt", "le", "gt", "ge", "ne", "neg", "pos", "abs", "getitem", "iter"]
computes_on_values(PackedKernel)


def to_state(kernel: PackedKernel) -> dict[str, Any]:
    return {key.key: leaf for key, leaf in kernel.tree_flatten_with_keys()[0]}


def from_state(kernel: PackedKernel, state: Any) -> PackedKernel:
    names = list(to_state(kernel))
    if not isinstance(state, dict) or set(state) != set(names):
        found = sorted(state) if isinstance(state, dict) else "a plain array"
        raise ValueError(
            f"The checkpoint has {found} at {serialization.current_path()}, but the frozen kernel "
            f"there has {names}. Restore it into a model that is frozen alike. {RESTORE_ADVICE}"
        )
    return kernel.tree_unflatten(
        kernel.tree_flatten_with_keys()[1], [state[name] for name in names]
    )


serialization.register_serialization_state(PackedKernel, to_state, from_state)
