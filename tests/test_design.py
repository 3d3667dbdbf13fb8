"""Imports point as docs/architecture.md says, and every export is documented."""

import ast
import importlib
import importlib.metadata
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import bnnjax
from bnnjax._dispatch import _internals

ROOT = Path(__file__).parent.parent
BACK_ENDS = {"_xla", "cpu", "pallas.gpu", "pallas.tpu"}


def levels():
    """Each module's row in the table of modules, from the top."""
    table = (ROOT / "docs/architecture.md").read_text().split("## Modules")[1].split("##")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    names = {name: row for row, cell in enumerate(cells) for name in re.findall("`(.*?)`", cell)}
    return names | dict.fromkeys(["__init__", "__main__", "pallas.__init__"], -1)


def part_of(dotted):
    names = dotted.split(".")[1:]
    has_own_row = names[0] == "pallas" or names[1:2] == ["_internals"]
    return ".".join(names[:2]) if has_own_row else names[0]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (part_of(name) for name in names if name.startswith("bnnjax."))


def test_imports_point_one_way():
    level = levels()
    for path in (ROOT / "bnnjax").rglob("*.py"):
        own = part_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for other in imported_parts(path):
            if (own, other) in [("arrays", "ops"), ("_dispatch", "_check")]:  # inside a function
                continue
            assert level[other] >= level[own], f"{path} imports {other}"
            assert other == own or not {own, other} <= BACK_ENDS, f"{path} imports {other}"


@pytest.mark.parametrize(
    "module",
    ["", ".quant", ".layers", ".layers.linen", ".optim", ".models", ".compat"]
    + [f".compat.{name}" for name in ("tvm", "xnor", "larq", "bitnet", "gguf", "huggingface")],
)
def test_every_public_name_is_in_the_reference(module):
    reference = (ROOT / "docs/api.md").read_text()
    for name in importlib.import_module(f"bnnjax{module}").__all__:
        assert re.search(rf"[`.]{name}[`(.]", reference), name


def test_one_module_touches_the_internals():
    private = r"\bjax\._src|\bflax\.\w*\._|module_context|get_bind_params|source_info|\.ctx\b"
    users = [p.name for p in (ROOT / "bnnjax").rglob("*.py") if re.search(private, p.read_text())]
    assert users == ["_internals.py"]


def test_a_missing_internal_is_not_taken_for_one_device():
    ctx = SimpleNamespace(module_context=SimpleNamespace(axis_context=SimpleNamespace(devices=4)))
    with pytest.raises(RuntimeError, match=r"an internal that jax .* does not have.*num_devices"):
        _internals.devices_sharing(ctx)


def test_the_version_is_the_installed_one():
    assert bnnjax.__version__ == importlib.metadata.version("bnnjax")
