"""Hands changes from their sources to the applier, a batch and a transaction at a time.

Of several followers one leads. A batch leaves its source only when its transaction commits, after
Redis has confirmed it. So a crash repeats work, all of which is safe to repeat.
"""

import contextlib
import logging
import time
from collections.abc import Sequence

import psycopg

from cachectl.errors import CannotFinish
from cachectl.follow import state, table_health
from cachectl.follow.applier import Applier
from cachectl.follow.changes import ChangeSource
from cachectl.follow.filter_keeper import Upkeep
from cachectl.follow.lookout import Look, Lookout
from cachectl.follow.mending import Mender, let_go_of_unwritable_tables
from cachectl.follow.metrics import FollowerMetrics
from cachectl.follow.state import SQL, Installation
from cachectl.servers.postgres import FROZEN_AFTER_S, Connection, scalar, transaction

log = logging.getLogger("cachectl.follow")

_CHECK_EVERY_S = 0.5
_BATCH_SETTINGS: dict[str, str | int] = {
    # The outbox's statistics are always wrong, and most of its pages are dead.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    "synchronous_commit": "off",  # a commit that is lost only repeats its batch
    "lock_timeout": "5s",
    "statement_timeout": "30s",
    "tcp_user_timeout": f"{FROZEN_AFTER_S}s",  # if we freeze while a batch is being sent
}


class Follower:
    """Lasts as long as its connections do. After any error, make a new one."""

    def __init__(
        self,
        name: str,
        db: Connection,
        sources: Sequence[ChangeSource],
        applier: Applier,
        lease_s: float,
        metrics: FollowerMetrics,
    ) -> None:
        self._name, self._db, self._sources, self._applier = name, db, sources, applier
        self._lease_s, self._metrics = lease_s, metrics
        self._lookout, self._mender = Lookout(db), Mender(db)
        self._new_look: Look | None = None  # that the last turn took
        self._leading: bool | None = None
        self._check_at = 0.0
        self._caught_up = False
        self._announced: list[str] = []
        self._problems: set[str] = set()

    def poll(self, *, exact: bool = False) -> bool:
        """Apply a batch, if there is one. Whether more is waiting.

        If it is `exact` and catches up, every commit from before it is applied, DDL included.
        """
        checking = time.monotonic() >= self._check_at
        if not checking:
            looks = [each.has_changes(exact=exact) for each in self._sources if self._leading]
            if not any(looks):
                self._caught_up = bool(looks) and None not in looks
                checking = exact and self._caught_up and self._lookout.has_moved()
                if not checking:
                    return self._applier.filters.lower_counters()
        self._caught_up = False
        try:
            more = self._take_a_turn(checking)
            if self._mend():
                # At once, so that one walk serves the sweeps for the break and for its end.
                more = self._take_a_turn(checking=True)
        except BaseException:
            self._let_go()
            raise
        return self._applier.filters.lower_counters() or more

    def _mend(self) -> bool:
        look, self._new_look = self._new_look, None
        if look and look.found.publication_oid and let_go_of_unwritable_tables(self._db):
            return True  # that has outdated the look
        return bool(look and self._mender.mend(look.to_mend))

    def _take_a_turn(self, checking: bool) -> bool:
        db = self._db
        with transaction(db, "READ COMMITTED", **_BATCH_SETTINGS):
            if not scalar(db, "SELECT pg_try_advisory_xact_lock(%s)", state.LOCK):
                return False
            found = state.read(db)
            if found.version_problem:
                raise CannotFinish(found.version_problem)
            checking |= bool(self._leading) and not self._lookout.knows(found)
            if checking:
                self._check_at = time.monotonic() + min(_CHECK_EVERY_S, self._lease_s / 4)
            if self._leading and found.leader == self._name:
                return self._pass_on(found, checking)
            if found.led and found.leader != self._name:
                self._stand_by(found)
                return False
            self._let_go()
            self._applier.start(found)
            self._heartbeat(caught_up=False)
            self._metrics.leader.set(1)
        self._leading, self._check_at = True, 0
        return True

    def poll_and_confirm(self) -> bool:
        """`poll`, and if that leaves nothing, tell the guards that wait."""
        moments_ms, self._caught_up = self._applier.filters.moments(), False
        more = self.poll(exact=True)
        if self._caught_up:
            self._applier.filters.confirm(moments_ms)
        return more

    def resign(self) -> None:
        """Lets a standby take over at once."""
        self._let_go()
        with contextlib.suppress(psycopg.Error):  # then it does so after a silence
            self._db.execute(SQL["resign"], [self._name])

    def _stand_by(self, found: Installation) -> None:
        if self._leading is not False:
            log.info("Standing by: another follower is at work")
        self._leading, self._announced = False, []
        self._let_go()
        self._metrics.leader.set(0)
        self._metrics.keep_up_with(found.behind_s)

    def _let_go(self) -> None:
        self._applier.stop()
        self._lookout.forget()
        self._new_look = None
        for source in self._sources:
            source.release()

    def _pass_on(self, found: Installation, checking: bool) -> bool:
        filters = {}
        if checking:
            self._applier.evictor.look_at_servers()
            filters = self._applier.filters.read(found)
        batches = [source.take(found, checking=checking) for source in self._sources]
        caught_up = all(batch.caught_up for batch in batches)
        more = any(batch.more for batch in batches)
        self._metrics.changes.inc(sum(batch.rows for batch in batches))
        # Before any eviction, so that no key is filled again from a table that was never seen.
        if checking or any(batch.tells_of_ddl for batch in batches) or self._lookout.has_moved():
            self._new_look = look = self._lookout.look(batches)
            upkeep = Upkeep(filters, look.tables, caught_up)
            self._report(look, self._applier.apply_and_check(look.found, batches, upkeep))
            if found.wal_position and not look.found.wal_position:  # a check makes the new slot
                self._check_at, more = 0, True
        else:
            self._applier.apply(found, batches)
        self._heartbeat(caught_up)
        self._caught_up = caught_up
        return more

    def _report(self, look: Look, of_filters: set[str]) -> None:
        found, tables = look.found, look.tables
        problems = of_filters.union(*(source.review(found, tables) for source in self._sources))
        about_to_be_mended = {t.id for t in look.to_mend if not self._mender.has_failed(t)}
        for followed in found.tables:
            if followed.id in about_to_be_mended:
                continue
            broken = table_health.problems(followed, tables.get(followed.key), found)
            problems.update(f"{followed.label}: {problem}" for problem in broken)
        if (labels := [followed.label for followed in found.tables]) != self._announced:
            log.info("Following %s", ", ".join(labels))
            self._announced = labels
        for problem in sorted(problems - self._problems):
            log.error("%s", problem)
        if self._problems and not problems:
            log.info("Every table is followed in full again")
        self._problems = problems
        self._metrics.problems.set(len(problems))

    def _heartbeat(self, caught_up: bool) -> None:
        beat = {"leader": self._name, "lease_s": self._lease_s, "caught_up": caught_up}
        marks = {"batches": self._applier.evictor.batches, "servers": self._applier.evictor.servers}
        self._db.execute(SQL["heartbeat"], beat | marks)
        if caught_up:
            self._metrics.keep_up_with(0)
