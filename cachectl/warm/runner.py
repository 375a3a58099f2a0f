"""Starts each load in turn. A key counts as warmed only once it is seen in Redis."""

import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field

from cachectl.coldstart.key_file import SavedKey
from cachectl.errors import CannotFinish
from cachectl.servers.topology import Deployment
from cachectl.warm.fillers import TOO_SLOW, Attempt, Callers
from cachectl.warm.pace import Pace
from cachectl.warm.plan import Errand, WarmingPlan

MOST_IN_A_ROW = 20
NOT_STORED = "the application answered, but the key did not appear in Redis"
GONE = "the service has no such page"
_LANDS_WITHIN_S = 1.0  # a service may store the value after it has answered
_TICK_S = 0.05
_GRACE_S = 1.0


@dataclass
class Warming:
    warmed: int = 0
    already_cached: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # by reason
    examples: dict[str, SavedKey] = field(default_factory=dict)  # the first key with each
    gone: int = 0
    not_reached: int = 0
    stopped: str | None = None  # why
    interrupted: bool = False
    seconds: float = 0
    slowdown: float = 1  # at its worst


class Warmer:
    def __init__(self, deployment: Deployment, callers: Callers, rate: float) -> None:
        self._deployment, self._callers = deployment, callers
        self._pace = Pace(rate, callers.concurrency)
        self._result = Warming()
        self._running: dict[futures.Future[Attempt], tuple[SavedKey, float]] = {}  # since when
        self._landing: deque[tuple[SavedKey, bool, float]] = deque()  # whether gone; until when
        self._in_vain = self._settled = 0  # the first are in a row

    def run(
        self,
        plan: WarmingPlan,
        interrupted: Callable[[], bool],
        progress: Callable[[int, int], None],
    ) -> Warming:
        result, waiting, began = self._result, deque(plan.missing), time.monotonic()
        result.already_cached, last_at = plan.already_cached, float("-inf")
        try:
            while self._running or self._landing or (waiting and not result.stopped):
                if interrupted():
                    result.interrupted, result.stopped = True, "it was interrupted"
                wait_s = last_at + self._pace.gap_s - time.monotonic()
                if not (waiting and self._has_room):
                    wait_s = _TICK_S
                elif wait_s <= 0:
                    # From now, not from when it was due: a stall must not be made up in a burst.
                    now = time.monotonic()
                    if self._begin(waiting.popleft(), now):
                        last_at = now
                self._collect(min(max(wait_s, 0), _TICK_S))
                progress(self._settled, len(plan.missing))
        except CannotFinish as error:
            result.stopped = str(error)
        result.not_reached = len(plan.missing) - self._settled
        result.seconds = time.monotonic() - began
        return result

    @property
    def _has_room(self) -> bool:
        # Answers that store nothing must not pile up faster than they are found out.
        is_doubtful = not self._result.warmed and len(self._landing) >= MOST_IN_A_ROW
        is_full = len(self._running) >= self._callers.concurrency
        return not (self._result.stopped or is_full or is_doubtful)

    def _is_cached(self, key: SavedKey) -> bool:
        return bool(self._deployment.node_for(key.name).link.call("EXISTS", key.name))

    def _begin(self, errand: Errand, now: float) -> bool:
        """False if a reader, or the load of another key, has filled it since the plan."""
        if self._is_cached(errand.key):
            self._result.already_cached += 1
            self._settled += 1
            return False
        self._running[errand.start(self._callers)] = errand.key, now
        return True

    def _collect(self, wait_s: float) -> None:
        if self._running:
            futures.wait(self._running, wait_s, futures.FIRST_COMPLETED)
        else:
            time.sleep(wait_s)
        now = time.monotonic()
        for future, (key, began) in list(self._running.items()):
            if future.done():
                del self._running[future]
                self._ended(key, future.result(), now)
            elif now - began > self._callers.timeout_s + _GRACE_S:
                del self._running[future]
                self._fail(key, TOO_SLOW)
                self._result.stopped = "a call does not return, and its thread cannot be ended"
        while self._landing:
            key, is_gone, until = self._landing[0]
            if self._is_cached(key):
                self._warmed()
            elif now < until:
                return
            elif is_gone:
                self._result.gone += 1
                self._settle_in_vain(GONE)
            else:
                self._fail(key, NOT_STORED)
            self._landing.popleft()

    def _ended(self, key: SavedKey, attempt: Attempt, now: float) -> None:
        self._pace.note(key, attempt)
        self._result.slowdown = max(self._result.slowdown, self._pace.slowdown)
        if attempt.problem:
            self._fail(key, attempt.problem)
        elif self._is_cached(key):
            self._warmed()
        else:
            self._landing.append((key, attempt.gone, now + _LANDS_WITHIN_S))

    def _warmed(self) -> None:
        self._result.warmed += 1
        self._settled += 1
        self._in_vain = 0

    def _fail(self, key: SavedKey, why: str) -> None:
        self._result.failures[why] += 1
        self._result.examples.setdefault(why, key)
        self._settle_in_vain(why)

    def _settle_in_vain(self, why: str) -> None:
        self._settled += 1
        self._in_vain += 1
        if self._in_vain >= MOST_IN_A_ROW and not self._result.stopped:
            self._result.stopped = f"{MOST_IN_A_ROW} keys in a row were not filled ({why})"
