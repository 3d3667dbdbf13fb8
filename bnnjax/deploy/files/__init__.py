"""Saves and loads frozen models, and any other tree of arrays. See docs/file-format.md.

_container    tensors and metadata in a safetensors file
_arrays       the fields and the tensors of each kind of array
_layers       the fields of each layer
_contents     a file's table of contents, and how `save` makes it
_loading      how `load` fills a model
_version2     files of the earlier formats
_checkpoints  Flax's and Orbax's checkpoints
_separate     what `_version2` and `_checkpoints` have in common
"""

from typing import Any, TypeVar, overload

from bnnjax.deploy._models import code_and_tree, is_pair
from bnnjax.deploy.files import _checkpoints, _container, _contents, _loading, _version2
from bnnjax.deploy.rewrite import Converted

Saved = TypeVar("Saved")


def save(model: Any, path: _container.PathLike) -> None:
    """Writes weights to one safetensors file, atomically. A file that is replaced keeps its mode.

    Args:
        model: What `freeze` returned; of a pair, the variables alone will do. Or any pytree of
            arrays, `PackedArray`s, `QuantizedArray`s and frozen models.
        path: The file to write or replace.
    """
    tensors, metadata = _contents.tensors_and_metadata(model[1] if is_pair(model) else model)
    _container.write(_container.as_path(path), tensors, metadata)


@overload
def load(path: _container.PathLike) -> Any: ...
@overload
def load(path: _container.PathLike, like: Saved) -> Saved: ...


def load(path: _container.PathLike, like: Any = None) -> Any:
    """What `save` wrote. The file holds weights and settings, and no code.

    A file that is truncated, damaged, from a newer version or for other weights or layer settings
    raises a `ValueError` that says which. 64-bit values that JAX would narrow come back in NumPy.

    Args:
        path: The file.
        like: Supplies a model's code, and is left as it is. It may be the plain float model if the
            file's quantizers are all from `quant`; or trainable, frozen, or abstract from
            `nnx.eval_shape`. For linen or a function, the pair; or its variables alone, if the
            code is converted already. Without it, a `Decoder` comes back whole, and so does a tree
            of arrays. Any other model comes back as nested dicts of its arrays.
    """
    module, tree = code_and_tree("load", like, None) if is_pair(like) else (None, like)
    with _container.opened(_container.as_path(path)) as file:
        if file.version < _container.VERSION:
            loaded = _version2.without_like(file) if like is None else _version2.into(file, tree)
        elif like is None:
            loaded = _loading.without_like(file)
        else:
            module, loaded = _loading.into(file, module, tree)
    return loaded if module is None else (module, loaded)


def restore(checkpoint: Any, like: Saved) -> Saved:
    """A copy of `like` with the state in a Flax or Orbax checkpoint, of any release.

    The checkpoint may be calibrated, or have packed kernels, though `like` is only converted.

    >>> from flax import nnx, serialization
    >>> from bnnjax import freeze, layers
    >>> layer = layers.Linear(8, 2, rngs=nnx.Rngs(0))
    >>> data = serialization.to_bytes(nnx.to_pure_dict(nnx.state(freeze(layer))))
    >>> restore(serialization.msgpack_restore(data), like=layer).kernel.nbytes
    8

    Args:
        checkpoint: Nested dicts, as `flax.serialization.msgpack_restore` gives them, or Orbax when
            it restores without a target.
        like: A model with the same layers and quantizers, as for `load`; or any other tree, such as
            an optimizer's state.
    """
    if not is_pair(like):
        return _checkpoints.restored(checkpoint, like)
    code, tree = code_and_tree("restore", like, None)
    if isinstance(code, Converted):
        return _checkpoints.restored_function(checkpoint, code, tree)  # type: ignore[return-value]
    return code, _checkpoints.restored(checkpoint, tree)  # type: ignore[return-value]
