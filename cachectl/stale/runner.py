"""Runs a check as the config or the command line describes it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from cachectl.config import StaleCheck
from cachectl.errors import CachectlError
from cachectl.servers import postgres
from cachectl.servers.topology import Deployment
from cachectl.stale.following import is_followed
from cachectl.stale.function import FunctionTruth
from cachectl.stale.inspection import Access, CheckOptions, Inspection, run_together
from cachectl.stale.query import QueryTruth

DEFAULT_OPTIONS = CheckOptions(sample=10_000, settle_s=2, max_rate=10_000, max_load=0.25)
DEFAULT_TIMEOUT_S = 2.0
_STANDBY = "Postgres is a standby. If it lags by more than --settle, fresh entries look stale."


def standby_notes(db: postgres.Connection) -> list[str]:
    return [_STANDBY] if postgres.scalar(db, "SELECT pg_is_in_recovery()") else []


@dataclass
class Runner:
    dsn: str
    options: CheckOptions
    timeout_s: float = DEFAULT_TIMEOUT_S
    _functions: dict[StaleCheck, FunctionTruth] = field(default_factory=dict)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for truth in self._functions.values():
            with contextlib.suppress(Exception):  # the application's tasks may fail as they end
                truth.close()

    def function(self, wanted: StaleCheck) -> FunctionTruth:
        if wanted not in self._functions:
            self._functions[wanted] = FunctionTruth(
                wanted.app or "", wanted.ignore_fields, self.timeout_s
            )
        return self._functions[wanted]

    def run(
        self, deployment: Deployment, wanted: StaleCheck, progress: Callable[[int, int], None]
    ) -> Inspection:
        options = replace(self.options, settle_s=wanted.settle or self.options.settle_s)
        if wanted.app:
            function = self.function(wanted)
            check = Inspection(Access(deployment, options.max_load), function, options)
            run_together([check], progress)
            if self.dsn and check.outcome.stale:
                with contextlib.suppress(CachectlError), postgres.connect(self.dsn) as db:
                    check.outcome.followed = is_followed(db, check.outcome.family)
            return check
        with postgres.connect(self.dsn) as db:
            truth = QueryTruth(
                db, wanted.key or "", wanted.query or "", wanted.ignore_fields, self.timeout_s
            )
            notes, following = standby_notes(db), truth.following()
            access = Access(deployment, options.max_load, postgres.waiting_of_a_batch_s(db))
            check = Inspection(access, truth, options)
            check.outcome.followed = is_followed(db, check.outcome.family)
            run_together([check], progress)
        check.outcome.notes += notes
        check.outcome.following = following
        return check
