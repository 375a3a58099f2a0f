"""Runs a follower until it is told to stop, through outages of either server."""

import logging
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable

from cachectl.bloom.draft import Publishing
from cachectl.errors import CachectlError, UsageError
from cachectl.follow import state
from cachectl.follow.applier import Applier, FollowOptions
from cachectl.follow.confirmations import Questions
from cachectl.follow.follower import Follower
from cachectl.follow.mending import let_go_of_unwritable_tables
from cachectl.follow.metrics import FollowerMetrics
from cachectl.follow.outbox import Outbox
from cachectl.follow.rebuilds import Rebuilder
from cachectl.follow.wal.source import Wal
from cachectl.servers import postgres
from cachectl.servers.patience import DEFAULT_GIVE_UP_S, Patience
from cachectl.servers.topology import Deployment
from cachectl.text import printable

log = logging.getLogger("cachectl.follow")

_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 1.0
_REPEAT_ERROR_S = 60
_POLLS_OF_A_RECOVERY = 10  # a refusal that persists still lets the first few through
_STOPPING_S = 3
_NOTICES_A_STOP_S = 0.1
_BETWEEN_KEEPALIVES_S = 0.001  # a busy server sends one for each commit, of any table
_BILLED = "%s bills each command, and a follower sends over 150,000 a day even while idle"
_SYSLOG_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class Service:
    def __init__(
        self,
        dsn: str,
        connect: Callable[[], Deployment],
        options: FollowOptions,
        give_up_s: float = DEFAULT_GIVE_UP_S,
    ) -> None:
        self._patience = Patience(give_up_s)
        self._dsn, self._connect, self._options = dsn, connect, options
        self._name = secrets.token_hex(8)
        self.metrics = FollowerMetrics()
        how = Publishing(options.max_load, options.allow_eviction)
        self._rebuilder = Rebuilder(dsn, connect, how, self.metrics)
        self.stop = threading.Event()
        self._polls = 0

    def run(self) -> None:
        """Raises before the first poll, as the address is likely wrong, and once it is stuck."""
        retry_s, said, said_at = _FIRST_RETRY_S, "", 0.0
        try:
            while not self.stop.is_set():
                polls = self._polls
                try:
                    self._follow()
                except CachectlError as error:
                    if not self._polls:
                        raise
                    self.metrics.errors.inc()
                    self.metrics.leader.set(0)
                    if self._polls > polls + _POLLS_OF_A_RECOVERY:
                        retry_s, said = _FIRST_RETRY_S, ""
                        self._patience.progressed()
                    self._patience.failed(error)
                    if str(error) != said or time.monotonic() - said_at > _REPEAT_ERROR_S:
                        said, said_at = str(error), time.monotonic()
                        log.error("Trying again: %s", error)
                    self.stop.wait(retry_s)
                    retry_s = min(retry_s * 2, _LAST_RETRY_S)
        finally:
            self._rebuilder.stop(_STOPPING_S)

    def _follow(self) -> None:
        with postgres.connect(self._dsn) as db:
            if state.find(db) is None:
                raise UsageError(
                    f"no table is followed in the database {db.info.dbname}",
                    "Run 'cachectl follow install' first.",
                )
            let_go_of_unwritable_tables(db)
            with self._connect() as deployment:
                deployment.require_writable()
                if (
                    not self._polls
                    and (provider := deployment.provider)
                    and provider.bills_commands
                ):
                    log.warning(_BILLED, provider.name)
                options, metrics = self._options, self.metrics
                applier = Applier(db, deployment, options, self._rebuilder, metrics)
                wal = Wal(self._dsn, db, metrics)
                sources = (Outbox(db, metrics), wal)
                follower = Follower(self._name, db, sources, applier, options.lease_s, metrics)
                questions, asked = Questions(deployment), False
                try:
                    while not self.stop.is_set():
                        asked = self._step(follower, applier, wal, questions, asked)
                finally:
                    follower.resign()

    def _step(
        self, follower: Follower, applier: Applier, wal: Wal, questions: Questions, asked: bool
    ) -> bool:
        """Returns whether a guard waits for the next poll."""
        next_at = time.monotonic() + self._options.poll_s
        more = follower.poll_and_confirm() if asked else follower.poll()
        self._polls += 1
        while applier.sweeper.step() and time.monotonic() < next_at:
            if questions.wait(0):
                return True
            if more := more or bool(wal.has_changes(exact=False)):
                break
        while not more and not self.stop.is_set() and (left_s := next_at - time.monotonic()) > 0:
            streams, nap_s = wal.watch()
            if questions.wait(min(left_s, nap_s, _NOTICES_A_STOP_S), streams):
                return True
            if not (more := bool(wal.has_changes(exact=False))) and streams:
                time.sleep(_BETWEEN_KEEPALIVES_S)
        return questions.wait(0)


class _Lines(logging.Formatter):
    """One line a record. journald adds the time, and reads the level from the prefix."""

    def format(self, record: logging.LogRecord) -> str:
        line = printable(record.getMessage().strip())
        if "JOURNAL_STREAM" in os.environ:
            return f"<{_SYSLOG_PRIORITIES[record.levelno]}>{line}"
        return f"{self.formatTime(record, '%Y-%m-%dT%H:%M:%S%z')} {record.levelname:<7} {line}"


def run_in_foreground(service: Service) -> signal.Signals:
    """Log to stderr, and run until SIGTERM or Ctrl-C. Returns which it was."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Lines())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    outcome: list[BaseException] = []
    received: list[int] = []

    def work() -> None:
        try:
            service.run()
        except BaseException as error:
            outcome.append(error)

    # In a thread, so that a frozen server cannot hold up the exit. A batch cut short is repeated.
    worker = threading.Thread(target=work, daemon=True)
    stoppers = (signal.SIGTERM, signal.SIGINT)
    previous = {each: signal.signal(each, lambda got, _: received.append(got)) for each in stoppers}
    try:
        worker.start()
        while worker.is_alive() and not received:
            worker.join(0.05)
        service.stop.set()
        worker.join(_STOPPING_S + 1)
        if outcome:
            raise outcome[0]
        log.info("Stopped")
        return signal.Signals(received[0])
    finally:
        log.removeHandler(handler)
        for each, handling in previous.items():
            signal.signal(each, handling)
