"""The linen layers whose kernels Flax keeps in another shape than a product takes."""

from collections.abc import Sequence

import jax
from flax import linen as nn
from flax.typing import Initializer

from bnnjax._core import _inputs
from bnnjax._core._window import Padding
from bnnjax.layers import _embedding, _functional, _general, _transposed
from bnnjax.layers._arrangement import Arrangement
from bnnjax.layers._linen import QuantizedLayer
from bnnjax.layers._nnx_shaped import EMBEDDING_INIT
from bnnjax.layers._product import Parameters
from bnnjax.layers._quantizers import AnyQuantizer


class DenseGeneral(QuantizedLayer):
    """`layers.LinearGeneral` for linen, with the arguments of `nn.DenseGeneral`."""

    features: int | Sequence[int]
    axis: int | Sequence[int] = -1
    batch_dims: Sequence[int] = ()

    @nn.nowrap
    def _axes(self, x: jax.Array) -> tuple[range, list[int]]:
        batch = _general.as_tuple(self.batch_dims, "batch_dims")
        _general.check_batch_axes(batch, "batch_dims")
        return range(len(batch)), _general.input_axes(_general.as_tuple(self.axis, "axis"), x.ndim)

    @nn.nowrap
    def _arrangement(self, x: jax.Array) -> Arrangement:
        batch, summed = ([x.shape[axis] for axis in axes] for axes in self._axes(x))
        features = _general.as_tuple(self.features, "features", minimum=0)
        return _general.general_arrangement(batch, summed, features)

    @nn.compact
    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        arrangement = self._arrangement(x)
        bias_shape = *arrangement.arranged[:-2], *arrangement.lengths(-1)
        inits = (
            _general.flat_init(self.kernel_init, arrangement),
            _general.flat_init(self.bias_init),
        )
        parameters = self._parameters(x, arrangement, bias_shape, inits)
        return _general.general(self, x, *self._axes(x), arrangement, parameters)


class Einsum(QuantizedLayer):
    """`layers.Einsum` for linen, with the arguments of `nn.Einsum`."""

    shape: Sequence[int]
    einsum_str: str | None = None

    @nn.nowrap
    def _subscripts(self, einsum_str: str | None) -> _general.Subscripts:
        text = nn.merge_param("einsum_str", self.einsum_str, einsum_str)
        return _general.Subscripts.of(text, self.shape)

    @nn.nowrap
    def _arrangement(self, x: jax.Array, einsum_str: str | None = None) -> Arrangement:
        return self._subscripts(einsum_str).arrangement(self.shape)

    @nn.compact
    def __call__(self, inputs: _inputs.ArrayLike, einsum_str: str | None = None) -> jax.Array:
        x, subscripts = _functional.as_input(inputs, 0), self._subscripts(einsum_str)
        arrangement = subscripts.arrangement(self.shape)
        parameters = self._parameters(x, arrangement, subscripts.bias_shape(self.shape))
        return _general.einsum(self, x, subscripts, self.shape, parameters)


class ConvTranspose(QuantizedLayer):
    """`layers.ConvTranspose` for linen, with the arguments of `nn.ConvTranspose`."""

    features: int
    kernel_size: int | Sequence[int]
    strides: int | Sequence[int] | None = None
    padding: Padding = "SAME"
    kernel_dilation: int | Sequence[int] | None = None
    transpose_kernel: bool = False

    feature_group_count, pad_value = 1, 0.0

    @nn.nowrap
    def _arrangement(self, x: jax.Array) -> Arrangement:
        features = _inputs.as_int(self.features, "features", minimum=0)
        shape = _functional.kernel_shape(self.kernel_size, x.shape[-1], features, 1)
        return _transposed.arrangement_of(shape, self.transpose_kernel)

    @nn.compact
    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        arrangement = self._arrangement(x)
        parameters = self._parameters(x, arrangement)
        return _functional.conv_transpose(self, len(arrangement.shape) - 2, x, parameters)


class _Table(QuantizedLayer, kw_only=True):  # type: ignore[call-arg]
    """The defaults in which `Embed` differs from the other layers."""

    input_quantizer: AnyQuantizer = None
    use_bias: bool = False
    embedding_init: Initializer = EMBEDDING_INIT


class Embed(_Table):
    """`layers.Embed` for linen, with the arguments of `nn.Embed`."""

    num_embeddings: int
    features: int

    _weight = "embedding"

    @nn.nowrap
    def _arrangement(self, x: object = None) -> Arrangement:
        return _embedding.table_arrangement(self.num_embeddings, self.features)

    @nn.compact
    def _table(self, query: jax.Array | None) -> Parameters:
        """Both methods read the table here, since a module may have only one that is compact."""
        inits = self.embedding_init, self.bias_init
        return self._parameters(query, self._arrangement(), inits=inits)

    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        return _embedding.look_up(inputs, self._table(None))

    def attend(self, query: _inputs.ArrayLike) -> jax.Array:
        """The product of `query` [..., features] with every entry."""
        x = _functional.as_input(query, 1)
        return _functional.dense(self, x, self._table(x))
