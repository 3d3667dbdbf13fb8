"""What has been found out about a device, kept in the user's cache folder.

Each fact is a file of its own that is replaced whole, so processes need no lock. A file that cannot
be read or written only means that the fact is found out again.
"""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path

import jax
import jaxlib

from bnnjax._core._problem import Target


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bnnjax")


def read(target: Target, question: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        match json.loads(_path(target, question).read_bytes()):
            case {"question": asked, "answer": str(answer)} if asked == question:
                return answer
    return None


def write(target: Target, question: str, answer: str | None) -> None:
    """None forgets the answer."""
    path = _path(target, question)
    with contextlib.suppress(OSError):
        if answer is None:
            path.unlink()
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            partial = Path(private, "fact")
            partial.write_text(json.dumps({"question": question, "answer": answer}))
            partial.replace(path)


def _path(target: Target, question: str) -> Path:
    """A fact holds for one kind of device, and one version of jax, its runtime and bnnjax."""
    versions = jax.__version__, jaxlib.__version__, target.device.client.platform_version
    key = repr((question, target.device_kind, target.gpu, versions, _source_digest()))
    return folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


@functools.cache
def _source_digest() -> str:
    """Stands in for the version number, which in a checkout does not change with the kernels."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
