"""Finds the parts of a file that llama.cpp has split."""

import re
from pathlib import Path

from bnnjax._core._inputs import shown
from bnnjax.compat._checkpoint import Settings
from bnnjax.compat.gguf._container import Header


def opened(path: Path) -> tuple[Header, dict[str, Header]]:
    """The header that has the settings, and the one that has each tensor."""
    given = Header(path)
    split = Settings(given.values("split."), "split.")
    if (count := split.get("count", 0)) in (0, 1):
        return given, dict.fromkeys(given.tensors, given)
    name = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name, re.DOTALL)
    if not name or int(name[2]) != count:
        raise ValueError(
            f"it is one of {count!r:.20} parts, which need the names that llama.cpp gave them, "
            "such as model-00001-of-00003.gguf."
        )
    paths = [path.with_name(f"{name[1]}-{n + 1:05}-of-{count:05}.gguf") for n in range(count)]
    if missing := next((own for own in paths if not own.is_file()), None):
        raise FileNotFoundError(f"{path} is one of {count} parts, but there is no {missing}.")
    headers, files = [], {}  # type: ignore[var-annotated]
    for number, own in enumerate(paths):
        try:
            headers.append(header := given if own == path else Header(own))
            if header.values("split.") != given.values("split.") | {"split.no": number}:
                raise ValueError(f"it is not part {number + 1} of the same model.")
            if twice := header.tensors.keys() & files.keys():
                raise ValueError(f"it has {shown(min(twice))}, and so has an earlier part.")
        except ValueError as error:
            raise ValueError(f"of its part {own.name}, {error}") from None
        files |= dict.fromkeys(header.tensors, header)
    return headers[0], files
