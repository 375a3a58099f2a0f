"""Lets a build replace a followed filter without losing a row.

Under the followers' lock no batch is half done. So a change is either in the snapshot that comes
after, or in a later batch, which finds the draft.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from cachectl.bloom.draft import Capture
from cachectl.bloom.source import Source
from cachectl.bloom.store import FilterStore
from cachectl.errors import UsageError
from cachectl.follow import state, table_health
from cachectl.follow.state import Followed, Installation, KeptFilter
from cachectl.protocol.filters.layout import Filter
from cachectl.servers.postgres import Connection, transaction
from cachectl.servers.postgres_catalog import describe

_RENEWALS = 2  # of the lease: the first may come from a check that began before the swap
_TAKEOVER_S, _LOOK_EVERY_S = 1.5, 0.02


def keeper_of(
    found: Installation | None, name: str, source: Source | None
) -> tuple[Followed, KeptFilter] | None:
    """Who follows the filter `name`. Refuses rows other than those that are followed."""
    keeper = found.keeper_of(name) if found else None
    if keeper is None:
        return None
    followed, kept = keeper
    table = source.table if source and not source.origin.where else None
    if not (
        source and table and (table.key, source.origin.columns) == (followed.key, kept.columns)
    ):
        raise UsageError(
            f"the filter '{name}' follows all rows of {followed.label} ({', '.join(kept.columns)})",
            "Build the filter from that whole table and those columns, or choose another --name.",
        )
    return keeper


def visible_setup(db: Connection) -> Installation | None:
    """A role that may not read it builds a filter with no lease, which the follower replaces."""
    return state.find(db) if state.is_readable(db) else None


@contextmanager
def handover(db: Connection, name: str, source: Source) -> Iterator[Capture]:
    if not keeper_of(visible_setup(db), name, source):
        yield Capture()
        return
    with transaction(db, lock_timeout="30s"):
        db.execute("SELECT pg_advisory_xact_lock(%s)", [state.LOCK])
        found = visible_setup(db)
        if found and (keeper := keeper_of(found, name, source)):
            followed, kept = keeper
            table = describe(db, [followed.key]).get(followed.key)
            yield Capture(table_health.capture(followed, kept, table, found), kept.batches)
        else:
            yield Capture()


def await_takeover(store: FilterStore) -> None:
    """Until a running follower has caught up with the swap, from when it takes deletes off."""
    leases, deadline = set[int](), time.monotonic() + _TAKEOVER_S
    while len(leases) <= _RENEWALS and time.monotonic() < deadline:
        live = store.read().live
        if not (isinstance(live, Filter) and live.lease_until_ms):
            return
        leases.add(live.lease_until_ms)
        time.sleep(_LOOK_EVERY_S)
