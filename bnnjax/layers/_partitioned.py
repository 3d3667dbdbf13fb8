"""A frozen linen kernel that keeps the names from `nn.with_partitioning`."""

import dataclasses
import math
from typing import Any, Self

import jax
from flax import linen as nn
from flax.core.meta import AxisMetadata
from jax.sharding import NamedSharding, PartitionSpec

from bnnjax._core._bits import WORD_BITS
from bnnjax.layers._frozen import FrozenKernel


@dataclasses.dataclass(frozen=True)
class PartitionedKernel(FrozenKernel, AxisMetadata):
    """It is a box itself. Inside one of Flax's, its leaves would get other paths in checkpoints."""

    box: Any = None  # the latent kernel's, emptied

    @classmethod
    def like(cls, box: nn.Partitioned, kernel: FrozenKernel) -> Self:
        return cls(**_fields(kernel), box=box.replace_boxed(None))

    @property
    def names(self) -> tuple[Any, ...]:
        return self.box.names

    def unbox(self) -> FrozenKernel:
        """Unlike Flax's, it adds no sharding constraint: the words run wherever they are."""
        return FrozenKernel(**_fields(self))

    def replace_boxed(self, val: Any) -> Self:
        return self.like(self.box, val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return dataclasses.replace(self, box=self.box.add_axis(index, params))

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return dataclasses.replace(self, box=self.box.remove_axis(index, params))

    def get_partition_spec(self) -> Any:
        """One spec, as from Flax's boxes; or one for each leaf, if there are scales."""
        return self._specs(shards=2)

    def get_sharding(self, mesh: jax.sharding.Mesh) -> Any:
        split = self.names[self.ndim - 2 : self.ndim - 1]
        shards = math.prod(mesh.shape[name] for name in jax.tree.leaves(split))
        return jax.tree.map(lambda spec: NamedSharding(mesh, spec), self._specs(shards))

    def _specs(self, shards: int) -> Any:
        """The summed axis keeps its name only if it can be cut between words and blocks."""
        code, size, names = self.format.code, self.format.size, dict(enumerate(self.names))
        block_size = self.format.block_size or size
        unit = math.lcm(WORD_BITS, block_size) if block_size < size else WORD_BITS
        if code and (code.bits > 1 or size % (unit * shards)):
            names[self.ndim - 2] = None

        def spec(leaf: Any) -> PartitionSpec:
            # A scale is not split along the axes where it is constant.
            kept = (leaf is self.data or length > 1 for length in leaf.shape)
            return PartitionSpec(*(names.get(i) if keep else None for i, keep in enumerate(kept)))

        return spec(self.data) if self.scale is None else jax.tree.map(spec, self)


def _fields(kernel: FrozenKernel) -> dict[str, Any]:
    return {field.name: getattr(kernel, field.name) for field in dataclasses.fields(FrozenKernel)}
