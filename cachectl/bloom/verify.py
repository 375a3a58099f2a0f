"""Checks that every row of a source is in its filter."""

import hmac
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import compress

import numpy as np

from cachectl.bloom import scan, source
from cachectl.bloom.bitmap import Bitmap, as_text
from cachectl.bloom.build import Progress
from cachectl.bloom.health import health_of
from cachectl.bloom.source import Source
from cachectl.bloom.store import FilterStore
from cachectl.errors import CannotFinish, UsageError
from cachectl.keynames.ids import describe_kinds
from cachectl.protocol.filters.hashing import Scheme
from cachectl.protocol.filters.layout import Filter
from cachectl.servers.postgres import Connection
from cachectl.servers.throttle import Throttle

_MOST_SUSPECTS = 1_000_000
_APPLICATION_GRACE_S = 1
_RETRY_S = 0.1


@dataclass(frozen=True)
class Verification:
    rows: int
    missing: int
    examples: Sequence[str]  # only of integers: other keys can be addresses or tokens


def recorded_source(db: Connection, live: Filter) -> Source:
    """What the filter was built from. Whoever can write to Redis must not get to run SQL."""
    origin = live.origin
    if not origin.columns:
        raise UsageError(f"this filter came from {origin}", "Name its rows: --table or --query.")
    text = origin.where or origin.query
    if text and not hmac.compare_digest(
        source.signature(db, text).encode(), origin.signature.encode()
    ):
        raise UsageError(
            "the SQL that is stored with this filter was not recorded on this Postgres",
            "Read it in 'cachectl bloom info', and give it with --table and --where, or --query.",
        )
    if origin.query:
        return source.from_query(db, origin.query, origin.columns)
    return source.from_table(db, origin.table, origin.columns, origin.where)


def verify(
    store: FilterStore,
    live: Filter,
    db: Connection,
    rows_of: Source,
    max_load: float,
    progress: Progress,
) -> Verification:
    from_a_text_file = live.shape.scheme == Scheme.PYBLOOM and live.kinds == "t"
    if rows_of.kinds != live.kinds and not (from_a_text_file and rows_of.kinds in ("i", "u")):
        raise UsageError(
            f"the filter holds ({describe_kinds(live.kinds)}) keys, "
            f"but these rows have ({describe_kinds(rows_of.kinds)})",
            "Name the right --column, or build the filter again.",
        )
    bitmap = Bitmap(live.shape)
    throttle = Throttle(max_load, store.node.round_trips_s[0])
    for start, piece in store.pieces("GETRANGE", live, throttle):
        bitmap.data[start : start + len(piece)] = np.frombuffer(piece, np.uint8)
    live = store.require_still(live)

    rows = beyond = 0
    suspects: list[bytes] = []
    with closing(scan.batches(db, rows_of)) as batches:
        for batch in batches:
            if not (found := bitmap.contains(batch)).all():
                suspects += compress(as_text(batch), (~found).tolist())
            beyond += len(suspects[_MOST_SUSPECTS:])
            del suspects[_MOST_SUSPECTS:]
            rows += len(batch)
            progress(rows, live.entries)
    store.reconnect()
    missing = _still_missing(store, live, suspects) if suspects else []
    examples = [value.decode() for value in missing[:5]] if rows_of.kinds == "i" else []
    return Verification(rows, len(missing) + beyond, examples)


def _still_missing(store: FilterStore, live: Filter, suspects: list[bytes]) -> list[bytes]:
    """A row that was committed a moment ago may be on its way, so its keeper is given time."""
    health = health_of(store)
    grace_s = health.lease_left_s or (_APPLICATION_GRACE_S if health.keeper == "application" else 0)
    deadline = time.monotonic() + grace_s
    while True:
        last_try = time.monotonic() >= deadline
        found = store.look_up(live, suspects)
        if found is None:
            raise CannotFinish("the filter was replaced or invalidated meanwhile", "Try again.")
        suspects = [value for value, there in zip(suspects, found, strict=True) if not there]
        if last_try or not suspects:
            return suspects
        time.sleep(_RETRY_S)
