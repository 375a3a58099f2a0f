"""A table's fingerprint: every fact of the catalog that decides how its rows read, or whether
their changes are recorded. fingerprint.sql takes it, and this compares two of them.

A fact that differs makes keys stale unless it is known not to. So DDL that nobody thought of
costs a sweep, and never a wrong answer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from cachectl.follow.state import SourceName


class Fact(NamedTuple):
    kind: str
    id: int  # an oid, or a column's number
    owner: int  # the oid of its table or type
    name: str
    reads: str  # what a reader could notice
    settings: str  # what no reader could, such as a column's default
    version: str  # moves with every change, even with one that is undone


Fingerprint = Mapping[str, Fact]  # by kind and id


class Gap(Enum):
    """What can have happened unseen between two fingerprints."""

    NOTED = auto()  # nothing: the event trigger notes each command, and those are compared too
    ONE_COMMAND = auto()
    SHORT = auto()  # a follower was looking
    LONG = auto()


@dataclass(frozen=True)
class Disruption:
    """For a sweep."""

    text: str
    rows_came_or_went: bool = True  # then filters must be built again too


_OF_THE_SOURCE = ("trigger", "outbox", "publication")
_NEVER_GOES = ("table", "partition", *_OF_THE_SOURCE)  # a column may, and its type with it
_REASONS = {
    "table": "the table was renamed, dropped or replaced",
    "partition": "a partition was detached or dropped",
    "trigger": "its triggers were changed",
    "outbox": "the outbox was emptied or replaced",
    "publication": "its publication was changed",
    "column": "the column '{}' was renamed or rewritten",
    "label": "a value of the type {} was renamed",
    "type": "the type {} was changed",
    "policies": "its row security was changed",
}


def reasons(
    old: Fingerprint, new: Fingerprint, gap: Gap, source: SourceName
) -> Iterator[Disruption]:
    """Either may leave out the facts in which they agree."""
    rewritten = [was for key, was in old.items() if was.kind == "file" and new.get(key, was) != was]
    for key, was in old.items():
        if was.kind in _REASONS and _differs(was, new.get(key), gap, bool(rewritten)):
            text = _REASONS[was.kind].format(was.name)
            yield Disruption(text, rows_came_or_went=was.kind in _NEVER_GOES)
    # The WAL tells of a partition's TRUNCATE, but its parent's trigger does not.
    if source == "outbox" and any(file.settings == "partition" for file in rewritten):
        yield Disruption("a partition was truncated or rewritten")
    if added(old, new, "table"):
        yield Disruption("the table is back")
    if gap is not Gap.NOTED:
        unseen = [each for each in added(old, new, "dropped") if f"column {each.id}" not in old]
        if unseen or (gap is Gap.LONG and rewritten and added(old, new, "column")):
            yield Disruption(
                "a new column may have changed without the follower seeing it",
                rows_came_or_went=False,
            )


def _differs(was: Fact, now: Fact | None, gap: Gap, rewritten: bool) -> bool:
    if now is None:
        return was.kind in _NEVER_GOES
    if was.reads != now.reads:
        return True
    if was.version == now.version or gap is Gap.NOTED:
        return False
    if rewritten and was.kind == "column":  # ALTER TYPE ... USING can make anything of a value
        return True
    # It reads as before, but may not have all along. A new setting explains a new version, unless
    # there was time for both.
    return gap is Gap.LONG or (gap is Gap.SHORT and was.settings == now.settings)


def added(old: Fingerprint, new: Fingerprint, kind: str) -> list[Fact]:
    return [fact for key, fact in new.items() if fact.kind == kind and key not in old]


def of_its_source(fingerprint: Fingerprint) -> Fingerprint:
    return {key: fact for key, fact in fingerprint.items() if fact.kind in _OF_THE_SOURCE}


def table_oid(fingerprint: Fingerprint) -> int | None:
    return fact.owner if (fact := fingerprint.get("table 0")) else None


def watcher(fingerprint: Fingerprint) -> Fact | None:
    """The event trigger, if it works. It stays the same while none of its notes is lost."""
    return fingerprint.get("watcher 0")
