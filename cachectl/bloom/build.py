"""Builds a filter from Postgres and puts it in place."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

from cachectl.bloom import scan
from cachectl.bloom.bitmap import Batch, Bitmap
from cachectl.bloom.draft import Draft, Publishing
from cachectl.bloom.sizing import capacity_for, shape_for
from cachectl.bloom.source import Source
from cachectl.bloom.store import FilterStore
from cachectl.errors import UsageError
from cachectl.protocol.filters.hashing import Shape
from cachectl.protocol.filters.layout import Filter
from cachectl.servers.postgres import Connection

Progress = Callable[[int, int], None]

_SAMPLING_MARGIN = 1.25


@dataclass(frozen=True)
class Built:
    filter: Filter
    measured_error_rate: float


def plan(
    db: Connection,
    source: Source,
    error_rate: float,
    capacity: int | None = None,
    shape_of: Callable[[int, float, str], Shape] = shape_for,
) -> Filter:
    """Its `rows` may be an estimate, but never the planner's, which can be far too low."""
    rows = scan.sampled_count(db, source)
    if rows is None or (capacity is not None and capacity < rows * _SAMPLING_MARGIN):
        rows = scan.count(db, source)
    if capacity is not None and capacity < rows:
        raise UsageError(
            f"--capacity {capacity:,} is less than the {rows:,} rows that there are",
            "Raise it, or leave it out.",
        )
    capacity = capacity or capacity_for(rows)
    shape = shape_of(capacity, error_rate, source.kinds)
    return Filter(shape, source.kinds, capacity, error_rate, source.origin, 0, rows=rows)


def fill(db: Connection, source: Source, planned: Filter, progress: Progress) -> tuple[Bitmap, int]:
    """The bits of every row, and how many rows there were."""
    rows = 0

    def counted(batch: Batch) -> Batch:
        nonlocal rows
        rows += len(batch)
        progress(rows, planned.rows)
        return batch

    with closing(scan.batches(db, source)) as batches:
        return Bitmap.of(planned.shape, map(counted, batches)), rows


def build(
    store: FilterStore,
    db: Connection,
    source: Source,
    planned: Filter,
    how: Publishing,
    progress: Progress,
) -> Built:
    draft = Draft(store, planned, how)
    store.reconnect()
    # Only now the snapshot: a row is in it, or else its add comes later and reaches the draft.
    with draft.registered():
        bitmap, rows = fill(db, source, planned, progress)
        store.reconnect()
        draft.publish(bitmap, rows)
    return Built(replace(draft.filter, rows=rows), bitmap.measure_error_rate())
