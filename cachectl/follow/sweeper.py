"""Carries out the waiting sweeps between batches, so that they delay no other eviction.

Whole tables have a walk of their own. It is paced, since each key that it takes can become a query,
and a changed row's keys must not wait for that.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import takewhile

from cachectl.follow import keys, seen, state, sweeps
from cachectl.follow.colon_values import ColonValues
from cachectl.follow.evictor import Evictor
from cachectl.follow.metrics import FollowerMetrics
from cachectl.follow.seen import Seen
from cachectl.follow.state import SQL
from cachectl.follow.sweeps import Sweep
from cachectl.keynames import globs
from cachectl.servers.link import Link
from cachectl.servers.postgres import Connection
from cachectl.servers.resharding import nodes_to_walk
from cachectl.servers.scan import scan
from cachectl.servers.throttle import Throttle
from cachectl.servers.topology import Deployment
from cachectl.units import plural

log = logging.getLogger("cachectl.follow")

_MOST_IN_ONE_WALK = 200_000
_BURST_S = 0.5  # the longest poll, so that the pace is kept with any

Matcher = Callable[[bytes], object]
Walk = Iterator[bool]  # takes a step each time, and says whether it could take another at once


class _Pace:
    def __init__(self, keys_per_s: int) -> None:
        self._keys_per_s = keys_per_s
        self._spent_until = -float("inf")

    def allow(self, wanted: int) -> int:
        """How many of them may go now."""
        now = time.monotonic()
        start = max(self._spent_until, now - max(_BURST_S, 2 / self._keys_per_s))
        count = min(wanted, int((now - start) * self._keys_per_s))
        self._spent_until = start + count / self._keys_per_s
        return count


class Sweeper:
    def __init__(
        self,
        db: Connection,
        deployment: Deployment,
        evictor: Evictor,
        max_load: float,
        keys_per_s: int,
        metrics: FollowerMetrics,
    ) -> None:
        self._db, self._deployment, self._evictor = db, deployment, evictor
        self._max_load, self._pace, self._metrics = max_load, _Pace(keys_per_s), metrics
        self._walks: dict[Callable[[], Walk], Walk] = {}
        self._to_start: set[Callable[[], Walk]] = set()

    def wake(self) -> None:
        """Sweeps may be waiting."""
        self._to_start = {self._sweep_rows, self._sweep_tables}

    def stop(self) -> None:
        self._walks, self._to_start = {}, set()

    def step(self) -> bool:
        """Whether another can be taken at once."""
        for kind in self._to_start - self._walks.keys():
            self._to_start.remove(kind)
            self._walks[kind] = kind()
        more = False
        for kind, walk in list(self._walks.items()):
            if (goes_on := next(walk, None)) is None:
                del self._walks[kind]
                goes_on = kind in self._to_start
            more |= goes_on
        return more

    def _sweep_rows(self) -> Walk:
        ids, due = self._waiting(of_tables=False)
        if due:
            for names in self._stale_names(due, _row_matcher(due)):
                self._evict(names)
                yield True
            self._db.execute(SQL["end_sweeps"], [ids, self._evictor.count_batch()])

    def _sweep_tables(self) -> Walk:
        ids, due = self._waiting(of_tables=True)
        if not due:
            return
        began, evicted = time.monotonic(), 0
        for names in self._stale_names(due, _table_matcher(self._db, due)):
            while (count := self._pace.allow(len(names))) < len(names):
                evicted += self._evict(names[:count])
                names = names[count:]
                yield False
            evicted += self._evict(names)
            yield True
        self._db.execute(SQL["end_sweeps"], [ids, self._evictor.count_batch()])
        swept = [t.id for t in state.read(self._db).tables if sweeps.of_every_row(t) <= due]
        self._db.execute(SQL["forget_swept"], [swept])
        log.info("Swept %s in %.1f s", plural(evicted, "key"), time.monotonic() - began)

    def _evict(self, names: list[bytes]) -> int:
        evicted = self._evictor.evict_found(names)
        self._metrics.evicted.inc(evicted)
        return evicted

    def _waiting(self, *, of_tables: bool) -> tuple[list[int], set[Sweep]]:
        rows = self._db.execute(SQL["sweeps"], [of_tables, _MOST_IN_ONE_WALK]).fetchall()
        return [row[0] for row in rows], {Sweep(*row[1:]) for row in rows}

    def _stale_names(self, due: set[Sweep], is_stale: Matcher) -> Iterator[list[bytes]]:
        starts = [keys.parse(sweep.template).start(sweep.head) for sweep in due]
        pairs = zip(min(starts), max(starts), strict=False)
        common = bytes(byte for byte, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        for node in nodes_to_walk(self._deployment):
            with closing(Link(node.endpoint, node.address, node.timeout_s)) as link:
                throttle = Throttle(self._max_load, node.round_trips_s[0])
                for names in scan(link, throttle, globs.quote(common) + b"*"):
                    yield [name for name in names if is_stale(name)]


def _table_matcher(db: Connection, due: set[Sweep]) -> Matcher:
    matchers, last_seen = [], seen.read(db)
    for followed in state.read(db).tables:
        if not (templates := [each.template for each in due if each.table_id == followed.id]):
            continue
        known = last_seen.get(followed.id, Seen())
        colons = ColonValues.read(db, followed.id).with_present(db, followed, known.kinds)
        is_a_value = colons.has if colons.digests else None
        matchers += [
            keys.parse(text).any_row_matcher(kinds, is_a_value)
            for text in templates
            for kinds in (known.kinds, *known.former_kinds)  # after a change of type, both
        ]
    return lambda name: any(fits(name) for fits in matchers)


def _row_matcher(due: set[Sweep]) -> Matcher:
    heads: dict[str, list[str]] = {}
    for _, template, head in due:
        heads.setdefault(template, []).append(head or "")
    matchers = [keys.parse(template).rows_matcher(each) for template, each in heads.items()]
    return lambda name: any(fits(name) for fits in matchers)
