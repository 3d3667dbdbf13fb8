"""The shape and the settings of a decoder."""

import dataclasses
import numbers
from typing import Any, Literal

from bnnjax._core import _inputs

_SIZES = ("vocabulary", "width", "hidden", "layers", "heads", "kv_heads", "head_size")
_LARGEST_SIZE, LARGEST_HEAD = 2**24, 2**12
_LARGEST_FLOAT = 1e38


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """What a `Decoder` is made from. The defaults are those of the `llama` architecture.

    Attributes:
        vocabulary: The number of tokens.
        width: The features of a token between the blocks.
        hidden: The features inside a block's feed-forward half.
        layers: The number of blocks.
        heads: The heads of the queries.
        kv_heads: The heads of the keys and values, which divide those of the queries.
        head_size: The features of one head.
        tied: Whether the embedding table is the head too.
        activation: `"silu"`, or BitNet's squared ReLU, `"relu2"`.
        head_norms: Whether each head of the queries and keys is normalized, as in `qwen3`.
        output_norms: Whether each half of a block normalizes before its last layer, as in `bitnet`.
        epsilon: For every norm.
        rope_base: Pair `i` of a head turns by `rope_base ** (-2 * i / head_size)` per token.
        rope_divisors: None, or what to divide each pair's angle by, as Llama 3 does.
        rope_gain: What the turned queries and keys are multiplied by, as YaRN does.
        end_tokens: The tokens that end an answer, at which `generate` stops.
        context: None, or the most tokens in a row that the model was trained for.
    """

    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    tied: bool = False
    activation: Literal["silu", "relu2"] = "silu"
    head_norms: bool = False
    output_norms: bool = False
    epsilon: float = 1e-5
    rope_base: float = 1e4
    rope_divisors: tuple[float, ...] | None = None
    rope_gain: float = 1.0
    end_tokens: tuple[int, ...] = ()
    context: int | None = None

    def __post_init__(self) -> None:
        tidy = vars(self)  # plain numbers and tuples, since a config must be hashable
        tidy.update({name: checked_size(tidy[name], name) for name in _SIZES})
        tidy.update(
            {name: positive(tidy[name], name) for name in ("epsilon", "rope_base", "rope_gain")}
        )
        checked_size(self.head_size, "head_size", LARGEST_HEAD)
        tidy["activation"] = _inputs.one_of(self.activation, "activation", ("silu", "relu2"))
        tidy["end_tokens"] = as_tokens(self.end_tokens, "end_tokens")
        if self.context is not None:
            tidy["context"] = checked_size(self.context, "context")
        if self.heads % self.kv_heads or self.head_size % 2:
            raise ValueError(
                "kv_heads must divide heads, and head_size must be even, got "
                f"heads={self.heads}, kv_heads={self.kv_heads} and head_size={self.head_size}."
            )
        if self.rope_divisors is not None:
            tidy["rope_divisors"] = tuple(positive(x, "rope_divisors") for x in self.rope_divisors)
            if len(self.rope_divisors) != self.head_size // 2:
                raise ValueError(
                    f"rope_divisors needs {self.head_size // 2} numbers, one for each pair of a "
                    f"head, got {len(self.rope_divisors)}."
                )


def checked_size(value: Any, name: str, largest: int = _LARGEST_SIZE) -> int:
    if (size := _inputs.as_int(value, name, minimum=1)) > largest:
        raise ValueError(f"{name} must be at most {largest}, got {size}.")
    return size


def positive(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or value <= 0 or not value < _LARGEST_FLOAT:
        raise ValueError(f"{name} must be a positive, finite number, got {value!r}.")
    return float(value)


def as_tokens(value: Any, name: str) -> tuple[int, ...]:
    """From None, one token or several."""
    are_several = _inputs.is_sequence(value) or isinstance(value, set | frozenset)
    tokens = () if value is None else value if are_several else (value,)
    return tuple(_inputs.as_int(token, name, minimum=0) for token in tokens)
