"""Checks and adds values as people type them."""

import codecs
import csv
from collections.abc import Sequence
from dataclasses import dataclass

from cachectl.bloom.health import FilterHealth, health_of
from cachectl.bloom.store import FilterStore
from cachectl.errors import UsageError
from cachectl.keynames.ids import describe_kinds, spell
from cachectl.protocol.filters.layout import Filter

_ATTEMPTS = 3


@dataclass(frozen=True)
class Answers:
    health: FilterHealth
    absent: Sequence[bool]
    unreadable: int = 0  # values that are not of the filter's type


def lines_of(raw: bytes) -> list[str]:
    """A value a line. Spaces stay, since they are part of a text key."""
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {line} of the input is not UTF-8") from error
    # Files that were joined end to end have a BOM each.
    lines = (line.removeprefix("\ufeff") for line in text.replace("\r", "\n").split("\n"))
    return [line for line in lines if line.strip()]


def _spell_typed(kinds: str, typed: str) -> bytes | None:
    """The parts of a composite key are typed as a line of CSV."""
    try:
        return spell(kinds, next(csv.reader([typed])) if len(kinds) > 1 else [typed])
    except csv.Error:
        return None


def check(store: FilterStore, typed: Sequence[str]) -> Answers:
    """With no keeper, "absent" is as of the build. A follower that fell silent is a doubt."""
    for _ in range(_ATTEMPTS):
        health = health_of(store)
        live = health.filter
        if live is None or live.spoiled or (health.lease_lapsed and health.keeper == "nobody"):
            break
        spelled = [_spell_typed(live.kinds, value) for value in typed]
        found = store.look_up(live, [value for value in spelled if value is not None])
        if found is not None:
            answers = iter(found)
            absent = [value is not None and not next(answers) for value in spelled]
            return Answers(health, absent, spelled.count(None))
    return Answers(health, [False] * len(typed))


def add(store: FilterStore, typed: Sequence[str]) -> None:
    def spell_for(generation: Filter) -> list[bytes]:
        spelled = [_spell_typed(generation.kinds, value) for value in typed]
        if None in spelled:
            raise UsageError(
                f"'{typed[spelled.index(None)]}' is not a key of this filter, "
                f"which holds ({describe_kinds(generation.kinds)})",
                "Nothing was added.",
            )
        return [value for value in spelled if value is not None]

    store.deployment.require_writable()
    store.read()
    if not store.add(spell_for).usable:
        store.require()
        store.add(spell_for)  # a first build ended just now
