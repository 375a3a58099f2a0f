"""The follower's dealings with one filter: adds, the lease, and when to rebuild it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cachectl.bloom.bitmap import many_offsets
from cachectl.bloom.draft import is_vacant
from cachectl.bloom.store import FilterStore, Moving, OutOfMemory
from cachectl.follow.changes import TableChanges
from cachectl.follow.keys import Row
from cachectl.follow.state import KeptFilter
from cachectl.keynames.ids import spell
from cachectl.protocol.filters.commands import Generations
from cachectl.protocol.filters.layout import NO_CAPTURE, Filter, Origin
from cachectl.servers.postgres_catalog import Relation

Id = tuple[str | None, ...]  # a part for each of the filter's columns


@dataclass(frozen=True)
class Review:
    kept: KeptFilter
    lease_left_s: float = 0
    rebuild_because: str | None = None
    problem: str | None = None  # that no rebuild would solve
    is_current: bool = False  # it was built from the table as that is now
    is_vacant: bool = False  # no build is under way


def key_changes(kept: KeptFilter, changes: TableChanges) -> tuple[list[Id], list[Id]]:
    """The keys that came, and those that went."""
    moved = [
        (old, new)
        for old, new in changes.updated
        if any(old.get(column) != new.get(column) for column in kept.columns)
    ]
    came, went = (
        [*changes.inserted, *(new for _, new in moved)],
        [*changes.deleted, *(old for old, _ in moved)],
    )
    return _ids(kept, came), _ids(kept, went) if kept.counting else []


def _ids(kept: KeptFilter, rows: Sequence[Row]) -> list[Id]:
    # A row that lacks a column dates from a change to it, which `capture` accounts for.
    columns = ([row.get(column) for row in rows] for column in kept.columns)
    return [parts for parts in zip(*columns, strict=True) if None not in parts]


def spelled(generation: Filter, ids: Sequence[Id]) -> list[bytes]:
    if generation.kinds == "i" and all(len(parts) == 1 for parts in ids[:1]):
        # Postgres prints an integer as a filter spells it.
        with contextlib.suppress(ValueError):
            return [b"%d" % int(text or "") for (text,) in ids]
    # A key has no spelling only after a change of type, which `capture` accounts for too.
    return [text for parts in ids if (text := spell(generation.kinds, parts)) is not None]


def start_applying(
    store: FilterStore,
    kept: KeptFilter,
    ids: Sequence[Id],
    capture: bytes | None = None,
    lease_until_ms: int = 0,
) -> Callable[[], KeptFilter]:
    """Add the keys. With a fresh `capture`, also spoil what does not match, or lease it.

    Returns what finishes that.
    """
    owner = bytes.fromhex(kept.owner)
    if capture == NO_CAPTURE:
        capture, lease_until_ms = owner.ljust(len(NO_CAPTURE), b"\0"), 0
    # Evictions go on whatever becomes of the filter. If it lacks an id, it gets no lease again.
    skipped = replace(kept, epoch=kept.epoch + bool(ids))

    def spell_for(generation: Filter) -> list[bytes]:
        return spelled(generation, ids) if generation.owner == owner else []

    try:
        finish_adding = store.start_adding(spell_for, many_offsets) if ids else None
    except (OutOfMemory, Moving):
        return lambda: skipped

    def finish() -> KeptFilter:
        try:
            if finish_adding:
                finish_adding()
            counts = int(bool(ids))
            batches = store.step("advance", capture or owner, kept.batches, counts, lease_until_ms)
        except (OutOfMemory, Moving):
            return skipped
        return replace(kept, batches=batches)

    return finish


def conflict(seen: Generations, kept: KeptFilter, table: Relation) -> str | None:
    """Why the filter under this name is not ours to replace."""
    live = seen.live
    if live == "unknown-version":
        return "it is in a newer format; upgrade cachectl"
    if not isinstance(live, Filter) or live.owner == bytes.fromhex(kept.owner):
        return None
    if not live.origin.same_columns(Origin(table.database, table.label, kept.columns)):
        where = f" in the database {live.origin.database}" if live.origin.database else ""
        return f"it was built from {live.origin}{where}; drop it, or follow under another name"
    if live.lease_until_ms > seen.now_ms:
        return "the follower of another database holds its lease; follow under another name"
    return None


def review(store: FilterStore, kept: KeptFilter, table: Relation | None, capture: bytes) -> Review:
    if table is None or capture == NO_CAPTURE:
        return Review(kept)
    seen = store.read()
    if problem := conflict(seen, kept, table):
        return Review(kept, problem=problem)
    live, lease_left_s, because = seen.live, 0.0, None
    if not isinstance(live, Filter):
        because = f"it is {live}"
    else:
        kept = replace(
            kept, error_rate=live.error_rate, capacity=live.capacity, counting=live.shape.counting
        )
        lease_left_s = max(live.lease_until_ms - seen.now_ms, 0) / 1000
        if live.spoiled:
            because = live.spoiled.reason
        elif live.capture != capture:
            because = "it was built before its table was followed"
        elif live.entries > live.capacity:
            because = "it is over its capacity"
    is_current = isinstance(live, Filter) and not live.spoiled and live.capture == capture
    vacant = is_vacant(store) if because else not isinstance(seen.draft, Filter)
    return Review(kept, lease_left_s, because if vacant else None, None, is_current, vacant)
