"""Splits the text of a PTX kernel into statements."""

import re
from collections import ChainMap
from typing import NamedTuple

from emulator._fault import Fault, require

_TOKEN = re.compile(
    r"""\s*(?:
        (?P<open>\{) | (?P<close>\}) | \.loc\s[^\n]* | (?P<label>[\w$]+):(?!:) | (?P<text>[^;]*);
    )""",
    re.VERBOSE,
)
_STATEMENT = re.compile(r"(?:@(\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")


class Register(NamedTuple):
    scope: int  # inline assembly declares the same names again and again
    name: str
    bits: int


class Statement(NamedTuple):
    text: str
    guard: str | None
    opcode: str
    operands: list[str]
    # What the names in its scope stand for. A label is the index of a statement.
    names: ChainMap[str, Register | int]


class Source(NamedTuple):
    parameters: list[str]
    shared_symbols: list[str]
    statements: list[Statement]


def parse(ptx: str) -> Source:
    ptx = re.sub(r"(?s)//[^\n]*|/\*.*?\*/", "", ptx)
    entries = list(re.finditer(r"\.entry\s+[\w$]+\s*\(([^)]*)\)[^{]*", ptx))
    require(len(entries) == 1, f"expected one kernel, found {len(entries)}")
    shared = re.findall(r"\.shared\s+\.align \d+\s+\.b8 (__dynamic_shmem\w*)", ptx)
    source = Source(re.findall(r"[\w$]+_param_\d+", entries[0][1]), shared, [])
    names: ChainMap[str, Register | int] = ChainMap()
    scopes: list[int] = []
    for token in _TOKEN.finditer(ptx, entries[0].end()):
        text = " ".join((token["text"] or "").split())
        if token["open"]:
            scopes.append(token.start())
            names = names.new_child()
        elif token["close"]:
            scopes.pop()
            names = names.parents
            if not scopes:
                break
        elif token["label"]:
            names[token["label"]] = len(source.statements)
        elif text.startswith(".reg"):
            names.update(_declared(text, scopes[-1]))
        elif text and not re.match(r"\.pragma|\.shared .* __dynamic_shmem", text):
            if not (parts := _STATEMENT.fullmatch(text)):
                raise Fault(f"cannot parse: {text}")
            source.statements.append(Statement(text, parts[1], parts[2], split(parts[3]), names))
    return source


def split(operands: str) -> list[str]:
    return [operand.strip() for operand in _OPERAND.findall(operands)]


def _declared(text: str, scope: int) -> dict[str, Register]:
    declaration = re.fullmatch(r"\.reg ?\.(?:pred|(?:[bsuf]|bf)(8|16|32|64)(x2)?) (.*)", text)
    if not declaration:
        raise Fault(f"unknown declaration: {text}")
    bits = int(declaration[1] or 1) * (2 if declaration[2] else 1)
    names = []
    for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", declaration[3]):
        names += [f"{name}{index}" for index in range(int(count))] if count else [name]
    return {name: Register(scope, name, bits) for name in names}
