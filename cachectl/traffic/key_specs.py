"""Which arguments of a command are keys, and what it does to them, as the server describes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from cachectl.protocol.faults import Refusal
from cachectl.servers.topology import Node

Use = Literal["read", "add", "change", "delete"]


@dataclass(frozen=True)
class KeySpec:
    """Places count from the command's name, which is 0."""

    use: Use = "read"
    first: int = 1
    last: int = 0  # from the first, or if negative from the end
    step: int = 1
    after: bytes | None = None  # a keyword; `first` is then where the search for it starts
    parts: int = 1  # the keys are the first of so many equal parts, as before XREAD's ids
    counted: bool = False  # the argument at `first` says how many follow it

    def keys(self, words: Sequence[bytes]) -> Sequence[bytes]:
        start = self.first
        if self.after:
            places = (n for n in range(max(start, 1), len(words)) if words[n].upper() == self.after)
            start = next(places, len(words)) + 1
        if start >= len(words):
            return ()
        if self.counted:
            count = int(words[start]) if words[start].isdigit() and len(words[start]) < 10 else 0
            return words[start + 1 : start + 1 + count * self.step : self.step]
        if self.last >= 0:
            return words[start : start + self.last + 1 : self.step]
        end = start + (len(words) - start) // self.parts + self.last + 1
        return words[start : end : self.step]


Specs = dict[bytes, tuple[KeySpec, ...]]  # by name in lower case, as in get and xinfo|stream


def ask(node: Node) -> Specs | str:
    """Of the commands whose keys it can place, or why it will not say."""
    rows = node.link.attempt("COMMAND", "INFO")
    if rows == []:  # before Redis 7
        rows = node.link.attempt("COMMAND")
    if isinstance(rows, Refusal):
        return rows.reason("COMMAND INFO")
    try:
        found = {row[0].lower(): tuple(_specs(row)) for row in _with_subcommands(rows)}
    except (TypeError, ValueError, LookupError, AttributeError):
        return "its answer to COMMAND is not laid out as Redis's"
    return {name: specs for name, specs in found.items() if specs}


def _with_subcommands(rows: list[Any]) -> Iterator[list[Any]]:
    for row in rows:
        yield row
        yield from row[9] if len(row) > 9 else ()


def _specs(row: list[Any]) -> Iterator[KeySpec]:
    _, _, flags, first, last, step = row[:6]
    only_reads = b"readonly" in flags
    if len(row) < 9:  # before Redis 7, which does not say which keys of a write are read
        if only_reads and first:
            yield KeySpec("read", first, last - first if last > 0 else last, step)
        return
    for described in map(_pairs, row[8]):
        use = "read" if only_reads else _use(described[b"flags"])
        if use and (spec := _placed(described)):
            yield replace(spec, use=use)


def _pairs(items: list[Any]) -> dict[bytes, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _use(flags: list[bytes]) -> Use | None:
    """None for a channel, or for what only watches a key, trims it or sets its fields' TTLs."""
    if b"access" in flags:
        return "read" if b"RO" in flags else "change"
    if b"RM" in flags:
        return "delete"
    return "add" if b"OW" in flags or b"insert" in flags else None


def _placed(described: dict[bytes, Any]) -> KeySpec | None:
    begin, find = (_pairs(_pairs(described[n])[b"spec"]) for n in (b"begin_search", b"find_keys"))
    if not (begin and find) or b"not_key" in described[b"flags"]:
        return None
    first, keyword = begin.get(b"index") or begin[b"startfrom"], begin.get(b"keyword")
    spec = KeySpec(first=first, step=find[b"keystep"], after=keyword and keyword.upper())
    if b"keynumidx" not in find:
        return replace(spec, last=find[b"lastkey"], parts=find[b"limit"] or 1)
    if find[b"firstkey"] != find[b"keynumidx"] + 1 or (keyword and find[b"keynumidx"]):
        return None
    return replace(spec, first=first + find[b"keynumidx"], counted=True)
