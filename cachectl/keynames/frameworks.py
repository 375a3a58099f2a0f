"""Looks names up in frameworks.toml, the table of what frameworks call their keys."""

import re
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files

from cachectl.keynames.kinds import Role

# What each placeholder stands for in a shape, which has `*` for an id.
_IN_SHAPES = {
    "<any>": ".*",
    "<prefix>": "(?:.*[^A-Za-z0-9])?",
    "<number>": r"(?:\*|\d+)",
    # `module:function`, told from an id such as `user:auth0|7` by a verb or a dot.
    "<getter>": r"[\w.]+:(?:get|load|fetch|find|list|query|compute|render)_\w+",
    "<function>": r"(?:__main__:\w+|\w+(?:\.\w+)+:\w*_\w+)",
}
# A shape does not show how its ids are spelled, so these are checked on real keys.
_IDS = {
    "<digest>": "[0-9a-f]{32,64}",
    "<token>": r"[\w+/=.-]{20,}",
    "<base64>": "[A-Za-z0-9+/=]{22}",
}
_PLACEHOLDER = re.compile(r"(<[a-z0-9]+>)")
_WILDCARDS = bytes.maketrans(b"\xfd\xfe\xff", b"***")


@dataclass(frozen=True)
class Convention:
    framework: str
    role: Role
    pattern: str
    example: str
    source: str
    secret: str = ""
    type: str | None = None
    loose: bool = False

    def _compiled(self, ids: Mapping[str, str]) -> re.Pattern[bytes]:
        parts = _PLACEHOLDER.split(self.pattern)
        parts[::2] = map(re.escape, parts[::2])
        parts[1::2] = map({**_IN_SHAPES, **ids}.__getitem__, parts[1::2])
        return re.compile("".join(parts).encode(), re.DOTALL)

    @cached_property
    def shapes(self) -> re.Pattern[bytes]:
        return self._compiled(dict.fromkeys(_IDS, r"\*"))

    @cached_property
    def keys(self) -> re.Pattern[bytes]:
        return self._compiled(_IDS)

    @cached_property
    def needs_keys(self) -> bool:
        return bool(self.type) or any(name in self.pattern for name in _IDS)


@cache
def conventions() -> tuple[Convention, ...]:
    table = tomllib.loads(files(__package__).joinpath("frameworks.toml").read_text("utf-8"))
    return tuple(Convention(**row | {"role": Role(row["role"])}) for row in table["rows"])


@cache
def _by_longest_text() -> list[tuple[bytes, Convention]]:
    return [
        (max(_PLACEHOLDER.split(row.pattern)[::2], key=len).encode(), row) for row in conventions()
    ]


def candidates(shape: bytes) -> Iterator[Convention]:
    """The rows that a shape fits, whatever its keys' types and ids turn out to be."""
    name = shape.translate(_WILDCARDS)
    return (row for text, row in _by_longest_text() if text in name and row.shapes.fullmatch(name))


def convention_of(
    shape: bytes, examples: Sequence[bytes] = (), types: Collection[str] = ()
) -> Convention | None:
    for row in candidates(shape):
        if not row.needs_keys:
            return row
        typed = row.type is None or set(types) == {row.type}
        if typed and examples and all(map(row.keys.fullmatch, examples)):
            return row
    return None
