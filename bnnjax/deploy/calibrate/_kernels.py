"""The kernels that there are to calibrate, each with the layers that use it."""

import dataclasses
import math
from collections import Counter
from typing import Any

import jax
import numpy as np

from bnnjax.deploy._copy import Copy
from bnnjax.deploy._sites import INPUT, KERNEL, Site
from bnnjax.quant import Lsq, Uniform


@dataclasses.dataclass(eq=False)
class Kernel:
    sites: list[Site]
    may_move: bool  # false if the weights are also looked up or used elsewhere

    @property
    def quantizer(self) -> Any:
        return self.sites[0].quantizer(KERNEL)

    @property
    def size(self) -> int:
        return math.prod(self.sites[0].kernel.shape)

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading axes of the arranged kernel, each index of which is a product."""
        site = self.sites[0]
        return *site.stack, *site.arrangement.arranged[: site.arrangement.batch_rank]

    def products(self) -> np.ndarray:
        """[products, *window, K, N], in the latent weights' dtype."""
        site = self.sites[0]
        arranged = np.asarray(site.arrangement.apply(np.asarray(site.kernel)))
        if not np.isfinite(arranged).all():
            raise ValueError(f"The weights of {site.name} hold NaN or infinity.")
        return arranged.reshape(-1, *site.arrangement.product_shape)

    def set(self, arranged: np.ndarray, grid: dict[str, np.ndarray]) -> None:
        first = self.sites[0]
        old, latent = first.kernel, first.arrangement.undo(arranged)
        is_placed = isinstance(old, jax.Array) and old.committed
        latent = jax.device_put(latent, old.sharding if is_placed else None)
        placed = {
            name: jax.device_put(x, self._like_columns(old, x.shape)) for name, x in grid.items()
        }
        for site in self.sites:
            site.set_kernel(latent)
            site.set_chosen(KERNEL, placed)

    def _like_columns(self, latent: Any, shape: tuple[int, ...]) -> Any:
        """On a mesh, the sharding of a grid: the arranged kernel's, except on the summed axis."""
        if not isinstance(sharding := getattr(latent, "sharding", None), jax.NamedSharding):
            return None
        names = enumerate(self.sites[0].arrangement.names(tuple(sharding.spec), latent.ndim))
        kept = (name if shape[i] > 1 and i != len(shape) - 2 else None for i, name in names)
        return sharding.update(spec=jax.P(*kept))


def kernels_in(copy: Copy) -> list[Kernel]:
    by_tie: dict[Any, list[Site]] = {}
    for site in copy.sites:
        if not site.is_frozen and math.prod(site.kernel.shape):
            by_tie.setdefault(site.tie(), []).append(site)
    users = Counter(id(value) for _, module in copy.modules for value in vars(module).values())

    def has_work(site: Site) -> bool:
        of_kernel, of_inputs = site.quantizer(KERNEL), site.quantizer(INPUT)
        return isinstance(of_kernel, Uniform) or isinstance(of_inputs, Uniform | Lsq)

    def may_move(sites: list[Site]) -> bool:
        is_shared = users[id(sites[0].holder)] > len(sites)
        return not is_shared and all(site.weight == "kernel" and site.may_move for site in sites)

    return [
        Kernel(sites, may_move(sites)) for sites in by_tie.values() if any(map(has_work, sites))
    ]
