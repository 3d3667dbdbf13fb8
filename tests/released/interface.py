"""The public names, with their parameters."""

import importlib
import inspect

MODULES = (
    *("bnnjax", "bnnjax.quant", "bnnjax.layers", "bnnjax.layers.linen", "bnnjax.optim"),
    *("bnnjax.models", "bnnjax.compat", "bnnjax.arrays", "bnnjax.ops"),
    *(f"bnnjax.compat.{name}" for name in ("tvm", "xnor", "larq", "bitnet", "gguf", "huggingface")),
)


def interface():
    """Maps each dotted name to its parameters, or to None if it cannot be called."""
    found = {}
    for module in MODULES:
        for name in importlib.import_module(module).__all__:
            value = getattr(importlib.import_module(module), name)
            found[f"{module}.{name}"] = _parameters(value)
            for member, attribute in _members(value):
                found[f"{module}.{name}.{member}"] = _parameters(attribute)
    return found


def _members(value):
    """The public methods and properties that we define on a class."""
    ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("bnnjax")]
    for name in sorted({name for base in ours for name in vars(base)}):
        attribute = inspect.getattr_static(value, name)
        is_ours = getattr(attribute, "__module__", "").startswith("bnnjax")
        if (name == "__call__" or name[0] != "_") and (is_ours or isinstance(attribute, property)):
            yield name, getattr(value, name) if inspect.isfunction(attribute) else None


def _parameters(value):
    """Each as "kind name" or "kind name=default"."""
    if not callable(value):
        return None
    has_init = inspect.isclass(value) and inspect.isfunction(value.__init__)
    parameters = inspect.signature(value.__init__ if has_init else value).parameters.values()
    return [
        f"{p.kind.name.lower()} {p.name}" + ("" if p.default is p.empty else f"={_text(p.default)}")
        for p in parameters
        if p.name not in ("self", "parent")  # linen adds `parent`
    ]


def _text(default):
    """Initializers and dtypes go by name, since their repr holds an address or a private path."""
    return getattr(default, "__name__", None) or repr(default)
