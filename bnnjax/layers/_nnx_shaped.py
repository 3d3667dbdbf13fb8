"""The NNX layers whose kernels Flax keeps in another shape than a product takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import FrozenDict
from flax.typing import Dtype, Initializer, PrecisionLike

from bnnjax._core import _inputs
from bnnjax._core._window import Padding
from bnnjax._dispatch._backends import Implementation
from bnnjax.layers import _embedding, _functional, _general, _transposed
from bnnjax.layers._nnx import LECUN_NORMAL, SIGN, QuantizedLayer, part_of_kernel
from bnnjax.layers._packed_kernel import PARTS
from bnnjax.layers._quantizers import AnyQuantizer

EMBEDDING_INIT = nnx.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


class LinearGeneral(QuantizedLayer):
    """`Linear` over several axes, with the arguments of `nnx.LinearGeneral` and of `Linear`.

    >>> LinearGeneral(8, (2, 4), rngs=nnx.Rngs(0))(jnp.ones((5, 8))).shape
    (5, 2, 4)

    Quantizers see the input as [..., K] and the kernel as [K, N].
    """

    def __init__(
        self,
        in_features: int | Sequence[int],
        out_features: int | Sequence[int],
        *,
        axis: int | Sequence[int] = -1,
        batch_axis: Mapping[int, int] | None = None,
        input_quantizer: AnyQuantizer = SIGN,
        kernel_quantizer: AnyQuantizer = SIGN,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = nnx.initializers.zeros,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
        precision: PrecisionLike = None,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.in_features = _general.as_tuple(in_features, "in_features", minimum=0)
        self.out_features = _general.as_tuple(out_features, "out_features", minimum=0)
        self.axis = _general.as_tuple(axis, "axis")
        self.batch_axis: Mapping[int, int] = FrozenDict(batch_axis or {})
        if len(self.axis) != len(self.in_features):
            raise ValueError(f"in_features={in_features} needs one entry for each of axis={axis}.")
        _general.check_batch_axes(list(self.batch_axis), "batch_axis")
        batch = tuple(self.batch_axis.values())
        arrangement = _general.general_arrangement(batch, self.in_features, self.out_features)
        super().__init__(
            arrangement,
            input_quantizer=input_quantizer,
            kernel_quantizer=kernel_quantizer,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=_general.flat_init(kernel_init, arrangement),
            bias_init=_general.flat_init(bias_init),
            implementation=implementation,
            rngs=rngs,
            precision=precision,
            kernel_metadata=kernel_metadata,
            bias_metadata=bias_metadata,
            bias_shape=(*batch, *self.out_features),
        )

    def __call__(self, inputs: _inputs.ArrayLike, out_sharding: Any = None) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        axes = range(len(self.batch_axis)), _general.input_axes(self.axis, x.ndim)
        parameters = self._parameters(x)
        return _general.general(self, x, *axes, self._arrangement, parameters, out_sharding)


class Einsum(QuantizedLayer):
    """A product of an input and a kernel, with the arguments of `nnx.Einsum` and of `Linear`.

    >>> Einsum("bhk,hkd->bd", (2, 4, 3), rngs=nnx.Rngs(0))(jnp.ones((5, 2, 4))).shape
    (5, 3)

    Quantizers see the input as [..., K] and the kernel as [K, N]. Along an axis that both operands
    share with the result, each index is a product of its own, with its own scales.
    """

    def __init__(
        self,
        einsum_str: str,
        kernel_shape: Sequence[int],
        bias_shape: Sequence[int] | None = None,
        *,
        input_quantizer: AnyQuantizer = SIGN,
        kernel_quantizer: AnyQuantizer = SIGN,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = nnx.initializers.zeros,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
        precision: PrecisionLike = None,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        shape = _general.as_tuple(kernel_shape, "kernel_shape", minimum=0)
        self.einsum_str, use_bias = einsum_str, bias_shape is not None
        self.bias_shape = _general.as_tuple(bias_shape, "bias_shape") if use_bias else None
        super().__init__(
            _general.Subscripts.of(einsum_str, shape).arrangement(shape),
            input_quantizer=input_quantizer,
            kernel_quantizer=kernel_quantizer,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            implementation=implementation,
            rngs=rngs,
            precision=precision,
            kernel_metadata=kernel_metadata,
            bias_metadata=bias_metadata,
            bias_shape=self.bias_shape,
        )

    def __call__(
        self, inputs: _inputs.ArrayLike, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        x, shape = _functional.as_input(inputs, 0), self.kernel_shape
        subscripts = _general.Subscripts.of(einsum_str or self.einsum_str, shape)
        if subscripts.arrangement(shape) != self._arrangement:
            raise ValueError(
                f"This layer's kernel is quantized for {self.einsum_str!r}. Another einsum_str "
                f"must sum the same axes of it, got {einsum_str!r}."
            )
        return _general.einsum(self, x, subscripts, shape, self._parameters(x), out_sharding)


class ConvTranspose(QuantizedLayer):
    """A transposed convolution, with the arguments of `nnx.ConvTranspose` and of `Linear`.

    >>> ConvTranspose(8, 4, (3, 3), strides=2, rngs=nnx.Rngs(0))(jnp.ones((1, 5, 5, 8))).shape
    (1, 10, 10, 4)

    The zeros between the input's pixels are true zeros, and are never multiplied.
    """

    feature_group_count, pad_value = 1, 0.0

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = None,
        *,
        padding: Padding = "SAME",
        kernel_dilation: int | Sequence[int] | None = None,
        transpose_kernel: bool = False,
        input_quantizer: AnyQuantizer = SIGN,
        kernel_quantizer: AnyQuantizer = SIGN,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = nnx.initializers.zeros,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
        precision: PrecisionLike = None,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.in_features = _inputs.as_int(in_features, "in_features", minimum=0)
        self.out_features = _inputs.as_int(out_features, "out_features", minimum=0)
        shape = _functional.kernel_shape(kernel_size, self.in_features, self.out_features, 1)
        self.kernel_size, self.transpose_kernel = shape[:-2], bool(transpose_kernel)
        window = _transposed.window_of(self.kernel_size, strides, padding, kernel_dilation)
        self.strides, self.kernel_dilation = window.strides, window.dilation
        self.padding: Padding = padding.upper() if isinstance(padding, str) else window.padding
        super().__init__(
            _transposed.arrangement_of(shape, self.transpose_kernel),
            input_quantizer=input_quantizer,
            kernel_quantizer=kernel_quantizer,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            implementation=implementation,
            rngs=rngs,
            precision=precision,
            kernel_metadata=kernel_metadata,
            bias_metadata=bias_metadata,
        )

    def __call__(self, inputs: _inputs.ArrayLike) -> jax.Array:
        x = _functional.as_input(inputs, 1)
        return _functional.conv_transpose(self, len(self.kernel_size), x, self._parameters(x))


class Embed(QuantizedLayer):
    """A quantized table, with the arguments of `nnx.Embed`. Frozen, it unpacks only what it reads.

    >>> embed = Embed(10, 4, rngs=nnx.Rngs(0))
    >>> embed([1, 2]).shape, embed.attend(jnp.ones(4)).shape
    ((2, 4), (10,))

    Args:
        kernel_quantizer: For the table, which it sees as [features, num_embeddings].
        input_quantizer: For the query of `attend`.
        implementation: The back end of `attend`, as in `matmul`.
    """

    _weight = "embedding"
    embedding_scale, embedding_zero_point, embedding_offset = map(part_of_kernel, PARTS)

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        input_quantizer: AnyQuantizer = None,
        kernel_quantizer: AnyQuantizer = SIGN,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        embedding_init: Initializer = EMBEDDING_INIT,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
        embedding_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        arrangement = _embedding.table_arrangement(num_embeddings, features)
        self.num_embeddings, self.features = arrangement.shape
        super().__init__(
            arrangement,
            input_quantizer=input_quantizer,
            kernel_quantizer=kernel_quantizer,
            use_bias=False,
            dtype=dtype or param_dtype,
            param_dtype=param_dtype,
            kernel_init=embedding_init,
            bias_init=embedding_init,
            implementation=implementation,
            rngs=rngs,
            precision=None,
            kernel_metadata=embedding_metadata,
            bias_metadata=None,
        )

    def __call__(self, inputs: _inputs.ArrayLike, out_sharding: Any = None) -> jax.Array:
        return _embedding.look_up(inputs, self._parameters(None), out_sharding)

    def attend(self, query: _inputs.ArrayLike, out_sharding: Any = None) -> jax.Array:
        """The product of `query` [..., features] with every entry."""
        x = _functional.as_input(query, 1)
        return _functional.dense(self, x, self._parameters(x), out_sharding)
