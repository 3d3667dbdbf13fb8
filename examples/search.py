"""Searches sentences by their embeddings at a few bits, and compares that with a float search.

The embeddings are all-MiniLM-L6-v2's, a download of 91 MB from the Hugging Face Hub. Some of the
sentences are held out as queries. By default they come from the docstrings of Python's own library.
"""

import argparse
import ast
import re
import sysconfig
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import minilm
import numpy as np
import training
from rich import box
from rich.console import Console
from rich.table import Table

import bnnjax as bnn

K, QUERIES, FEWEST = 10, 200, 300


def docstring_sentences() -> list[str]:
    library, sentences = Path(sysconfig.get_path("stdlib")), []
    documented = ast.Module, ast.ClassDef, ast.FunctionDef
    for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if path.parent.name not in ("test", "site-packages"):
            nodes = (n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, documented))
            for text in filter(None, map(ast.get_docstring, nodes)):
                sentences += re.split(r"(?<=\.) ", " ".join(text.split()))
    return [s for s in sentences if re.fullmatch(r"[A-Z][\w ,'()-]{25,150}\.", s)]


def read_lines(path: Path) -> list[str]:
    return list(filter(None, map(str.strip, path.read_text("utf-8", "replace").splitlines())))


@jax.jit
def by_floats(queries: jax.Array, embeddings: jax.Array) -> jax.Array:
    return jax.lax.top_k(queries @ embeddings.T, K)[1]


def by_index(index: bnn.Index, queries: jax.Array, **options: Any) -> jax.Array:
    return index.search(queries, K, **options)[1]


def main(sentences: list[str], model: Path) -> None:
    queries, embeddings = jnp.split(minilm.embed(model, sentences), [QUERIES])
    searches = {"Floats": partial(by_floats, embeddings=embeddings)}
    sizes = [embeddings.nbytes]
    for bits, rescore in ((1, None), (2, None), (1, embeddings)):
        index = bnn.Index(embeddings, bits)
        name = f"{bits}-bit index" + ", rescored" * (rescore is not None)
        searches[name] = partial(by_index, index, rescore=rescore)
        sizes.append(index.nbytes)
    found = {name: np.asarray(search(queries)) for name, search in searches.items()}
    times = training.milliseconds(list(searches.values()), queries)

    table = Table(
        "Search", f"Recall of the top {K}", "Milliseconds", "KiB searched", box=box.SIMPLE
    )
    for (name, indices), time, size in zip(found.items(), times, sizes, strict=True):
        recall = (found["Floats"][..., None] == indices[:, None]).any(-1).mean()
        table.add_row(name, f"{recall:.1%}", f"{time:.2f}", f"{size / 1024:,.0f}")
    Console().print(f"{QUERIES} queries in {len(embeddings):,} sentences", table)
    print(f"Nearest to: {sentences[0]}")
    for row in indices[0, :3]:
        print(f"    {sentences[QUERIES + row]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a file with a sentence on each line")
    parser.add_argument("--sentences", type=int, default=10_000, help="the most to embed")
    options = parser.parse_args()
    if options.sentences < FEWEST:
        parser.error(f"--sentences must be at least {FEWEST}, got {options.sentences}")
    if options.text and not options.text.is_file():
        parser.error(f"there is no file {options.text}")
    lines = read_lines(options.text) if options.text else docstring_sentences()
    distinct = sorted(set(lines))
    if len(distinct) < FEWEST:
        parser.error(f"{options.text} needs {FEWEST} different lines, got {len(distinct)}")
    np.random.default_rng(0).shuffle(distinct)
    main(distinct[: options.sentences], minilm.pretrained())
