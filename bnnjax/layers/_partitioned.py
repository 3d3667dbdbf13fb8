"""A frozen linen kernel that keeps the names from `nn.with_partitioning`."""

import dataclasses
from typing import Any, Self

import jax
from flax import linen as nn
from flax import struct
from flax.core.meta import AxisMetadata
from jax.sharding import NamedSharding, PartitionSpec

from bnnjax.layers._frozen import FrozenKernel


@struct.dataclass
class PartitionedKernel(FrozenKernel, AxisMetadata):
    """It is a box itself. Inside one of Flax's, its leaves would get other paths in checkpoints."""

    box: Any = struct.field(pytree_node=False, default=None)  # the latent kernel's, emptied

    @classmethod
    def like(cls, box: nn.Partitioned, kernel: FrozenKernel) -> Self:
        return cls(**_fields(kernel), box=box.replace_boxed(None))

    @property
    def names(self) -> tuple[Any, ...]:
        return self.box.names

    def unbox(self) -> FrozenKernel:
        return FrozenKernel(**_fields(self) | {"data": self.box.replace_boxed(self.data).unbox()})

    def replace_boxed(self, val: Any) -> Self:
        return self.like(self.box, val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return dataclasses.replace(self, box=self.box.add_axis(index, params))

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return dataclasses.replace(self, box=self.box.remove_axis(index, params))

    def get_partition_spec(self) -> Any:
        """One spec, as from Flax's boxes; or one for each leaf, if there are scales."""

        def spec(leaf: Any) -> PartitionSpec:
            is_whole = leaf is self.data  # a scale is not split along the axes where it is constant
            pairs = zip(self.names, leaf.shape, strict=False)
            return PartitionSpec(*(name if is_whole or n > 1 else None for name, n in pairs))

        return spec(self.data) if self.scale is None else jax.tree.map(spec, self)

    def get_sharding(self, mesh: jax.sharding.Mesh) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(mesh, spec), self.get_partition_spec())


def _fields(kernel: FrozenKernel) -> dict[str, Any]:
    return {field.name: getattr(kernel, field.name) for field in dataclasses.fields(FrozenKernel)}
