"""Rebuilds filters in a thread, one at a time, while the follower goes on."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

from cachectl.bloom import build, source
from cachectl.bloom.draft import Publishing
from cachectl.bloom.sizing import DEFAULT_ERROR_RATE, shape_for
from cachectl.bloom.store import FilterStore
from cachectl.errors import CachectlError
from cachectl.follow.handover import handover
from cachectl.follow.metrics import FollowerMetrics
from cachectl.follow.state import KeptFilter
from cachectl.protocol.filters.layout import FilterKeys
from cachectl.servers import postgres
from cachectl.servers.postgres_catalog import Relation
from cachectl.servers.topology import Deployment
from cachectl.units import format_duration, plural

log = logging.getLogger("cachectl.follow")

# Each rebuild reads a whole table, so one that soon follows another waits longer and longer.
_FIRST_REST_S, _LONGEST_REST_S, _FORGIVEN_AFTER_S = 0.25, 300, 600
_REST_PER_SECOND_OF_WORK = 3
_REST_WORTH_A_WORD_S = 1


def describe_rest(left_s: float) -> str:
    until = datetime.now(UTC) + timedelta(seconds=left_s)
    return (
        f"the follower waits {format_duration(math.ceil(left_s))} before it builds the filter "
        f"again, until {until:%H:%M:%S} UTC; to build it now, run cachectl bloom build"
    )


class _Stopped(Exception):
    pass


class Rebuilder:
    def __init__(
        self, dsn: str, connect: Callable[[], Deployment], how: Publishing, metrics: FollowerMetrics
    ) -> None:
        self._dsn, self._connect, self._how, self._metrics = dsn, connect, how, metrics
        self._thread: threading.Thread | None = None
        self._rests: dict[str, tuple[float, float]] = {}  # by filter: how long, and until when
        self._told: dict[str, float] = {}  # by filter: the end of the rest that was logged
        self._stopping = False

    def request(self, table: Relation, kept: KeptFilter, because: str) -> float | None:
        """Does nothing while busy or resting: the follower asks again at its next check.

        Returns the seconds that are left of a rest, if it is long enough to tell of.
        """
        _, until = self._rests.get(kept.name, (0, 0))
        left_s = until - time.monotonic()
        if left_s > _REST_WORTH_A_WORD_S:
            if self._told.get(kept.name) != until:
                self._told[kept.name] = until
                log.warning("The filter '%s': %s; %s", kept.name, because, describe_rest(left_s))
            return left_s
        if left_s <= 0 and not (self._thread and self._thread.is_alive()):
            log.info("Building the filter '%s': %s", kept.name, because)
            self._thread = threading.Thread(target=self._run, args=(table, kept), daemon=True)
            self._thread.start()
        return None

    def stop(self, patience_s: float) -> None:
        self._stopping = True
        if self._thread:
            self._thread.join(patience_s)

    def _run(self, table: Relation, kept: KeptFilter) -> None:
        began = time.monotonic()
        try:
            rows = self._build(table, kept)
            self._metrics.rebuilds.inc()
            took_s = time.monotonic() - began
            log.info("Built the filter '%s': %s in %.1f s", kept.name, plural(rows, "row"), took_s)
        except CachectlError as error:
            self._metrics.errors.inc()
            log.error("Cannot build the filter '%s': %s. %s", kept.name, error, error.hint)
        except _Stopped:
            pass
        finally:
            now = time.monotonic()
            rest_s, until = self._rests.get(kept.name, (0, 0))
            rest_s = 0 if began - until > _FORGIVEN_AFTER_S else rest_s * 2
            rest_s = max(rest_s, _FIRST_REST_S)
            owed_s = min(max(rest_s, (now - began) * _REST_PER_SECOND_OF_WORK), _LONGEST_REST_S)
            self._rests[kept.name] = min(rest_s, _LONGEST_REST_S), now + owed_s

    def _build(self, table: Relation, kept: KeptFilter) -> int:
        with postgres.connect(self._dsn) as db, self._connect() as deployment:
            rows = replace(source.from_table(db, table.label, kept.columns), unattended=True)
            shape_of = partial(shape_for, counting=kept.counting)
            planned = build.plan(db, rows, kept.error_rate or DEFAULT_ERROR_RATE, None, shape_of)
            if kept.capacity and kept.capacity > planned.capacity:
                shape = shape_of(kept.capacity, planned.error_rate, rows.kinds)
                planned = replace(planned, capacity=kept.capacity, shape=shape)
            how = replace(
                self._how, handover=lambda: handover(db, kept.name, rows), waiting=self._go_on
            )
            store = FilterStore(deployment, FilterKeys(kept.name))
            return build.build(store, db, rows, planned, how, self._go_on).filter.rows

    def _go_on(self, *_: int) -> None:
        if self._stopping:
            raise _Stopped
