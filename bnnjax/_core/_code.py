"""What the bits of a packed element mean."""

from dataclasses import dataclass
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

Encoding = Literal["bipolar", "unsigned", "signed"]

EXACT_IN_FLOAT32 = 2**24  # every whole number up to this one
EXACT_IN_BFLOAT16 = 2**8


@dataclass(frozen=True)
class Code:
    """A width and an encoding: `value = offset + sum(plane_weights[i] * bit[i])`."""

    bits: int
    encoding: Encoding

    def __post_init__(self) -> None:
        if self.encoding not in get_args(Encoding):
            raise ValueError(
                f"encoding must be 'bipolar', 'unsigned' or 'signed', got {self.encoding!r}."
            )
        if isinstance(self.bits, bool) or not isinstance(self.bits, int | np.integer):
            raise TypeError(f"bits must be an int from 1 to 8, got {self.bits!r}.")
        if not 1 <= self.bits <= 8:
            raise ValueError(f"bits must be from 1 to 8, got {self.bits}.")
        object.__setattr__(self, "bits", int(self.bits))

    def __str__(self) -> str:
        return f"{self.bits}-bit {self.encoding}"

    @property
    def step(self) -> int:
        """The distance between neighbouring values."""
        return 2 if self.encoding == "bipolar" else 1

    @property
    def offset(self) -> int:
        """The value of the all-zero code."""
        return 1 - 2**self.bits if self.encoding == "bipolar" else 0

    @property
    def plane_weights(self) -> tuple[int, ...]:
        *low, top = (self.step << plane for plane in range(self.bits))
        return (*low, -top if self.encoding == "signed" else top)

    @property
    def lowest(self) -> int:
        return self.offset + min(self.plane_weights[-1], 0)

    @property
    def highest(self) -> int:
        return self.lowest + self.step * (2**self.bits - 1)

    @property
    def magnitude(self) -> int:
        return max(-self.lowest, self.highest)

    def centred_range(self, has_zero_point: bool) -> tuple[int, int]:
        """The ends of `value - zero_point`. A zero point lies within the code's own range."""
        width = self.highest - self.lowest
        return (-width, width) if has_zero_point else (self.lowest, self.highest)

    @property
    def int8_affine(self) -> tuple[int, int]:
        """`(multiplier, shift)` such that every value is `multiplier * u + shift` for an int8 u."""
        if self.highest <= 127:
            return 1, 0
        return self.step, self.lowest + 128 * self.step

    def holds(self, values: np.typing.ArrayLike) -> np.ndarray:
        values = np.asarray(values, np.float64)
        inside = (self.lowest <= values) & (values <= self.highest)
        values = np.where(inside, values, self.lowest)
        return inside & (values == np.rint(values)) & ((values - self.lowest) % self.step == 0)

    def describe_values(self) -> str:
        if self.bits == 1:
            return f"{self.lowest} and {self.highest}"
        odd = "odd " if self.step == 2 else ""
        return f"the {odd}integers from {self.lowest} to {self.highest}"

    def encode(self, values: jax.Array) -> jax.Array:
        """The uint32 code of the nearest value, with ties going down. NaN counts as the lowest."""
        values = values.astype(jnp.float32)
        values = jnp.where(values >= self.lowest, jnp.minimum(values, self.highest), self.lowest)
        if self.encoding == "bipolar":
            codes = jnp.ceil(values / 2).astype(jnp.int32) + (2 ** (self.bits - 1) - 1)
        else:
            codes = jnp.ceil(values - 0.5).astype(jnp.int32) & (2**self.bits - 1)
        return codes.astype(jnp.uint32)


BINARY = Code(1, "bipolar")
INT8 = Code(8, "signed")
UINT8 = Code(8, "unsigned")


def code_of(kind: Code | np.dtype) -> Code | None:
    """The values that integer activations take, packed or plain; None for float ones."""
    return kind if isinstance(kind, Code) else {"int8": INT8, "uint8": UINT8}.get(kind.name)


def range_of(kind: Code | np.dtype) -> tuple[int, int]:
    """The lowest and the highest value of packed codes, or of an integer dtype."""
    if isinstance(kind, Code):
        return kind.lowest, kind.highest
    return int(jnp.iinfo(kind).min), int(jnp.iinfo(kind).max)
