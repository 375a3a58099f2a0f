"""Observes nodes in windows, which end early when the server or we ourselves are pressed."""

import operator
import select
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field

from cachectl.servers.info import Info
from cachectl.servers.topology import Node
from cachectl.traffic.commands import Commands
from cachectl.traffic.monitor_window import MonitorWindow
from cachectl.traffic.result import Check
from cachectl.traffic.tally import TrafficTally
from cachectl.traffic.tap import MOST_BACKLOG_BYTES
from cachectl.traffic.watchdog.flags import Flags
from cachectl.traffic.watchdog.handle import Watchdog

_LOAD_EVERY_S = 0.25
_SATURATED = 0.9
_SHORTEST_REST_S = 0.1
_CUT = "its output buffer filled, or the connection was lost"


@dataclass
class Observation:
    seconds: float = 0.0
    check: Check | None = None
    all_checked: bool = True
    early_ends: Counter[str] = field(default_factory=Counter)
    unannounced: set[str] = field(default_factory=set)


class _Load:
    """A node's use of its main core, and whether it evicts."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._last = self._read()
        self._idle_share = self._idle_rate = 0.0  # while it is not being observed
        self.evicting = False

    def _read(self) -> tuple[float, ...]:
        replies = self._node.link.pipeline([("INFO", "cpu"), ("INFO", "stats")])
        info = Info.parse(b"".join(reply for reply in replies if isinstance(reply, bytes)))
        counts = map(info.sum_of_shown, ("total_commands_processed", "evicted_keys"))
        return time.monotonic(), info.main_cpu_s, *counts

    def since_last(self) -> tuple[float, float]:
        """Its share of a core, and its commands a second."""
        before, self._last = self._last, self._read()
        seconds, cpu_s, commands, evicted = map(operator.sub, self._last, before)
        self.evicting |= evicted > 0
        return cpu_s / seconds, commands / seconds

    def set_baseline(self) -> None:
        self._idle_share, self._idle_rate = self.since_last()

    def exceeds(self, max_load: float) -> bool:
        share, rate = self.since_last()
        # A server with no time to spare shows our cost as fewer commands, not as more CPU.
        theirs = self._idle_share * min(rate / (self._idle_rate or 1), 1)
        saturated = max(share, self._idle_share) >= _SATURATED
        return max_load < 1 and (saturated or share - theirs > max_load)


@dataclass
class Observer:
    nodes: Sequence[Node]
    tally: TrafficTally
    commands: Commands
    flags: Flags
    consent: bool
    max_load: float
    stopped: Callable[[], bool]
    began: Callable[[], None]

    def observe(self, watchdog: Watchdog, duration_s: float) -> Observation:
        result = Observation()
        loads = [_Load(node) for node in self.nodes]
        rest_s, end_at = _LOAD_EVERY_S, None
        while True:
            rested_at = min(time.monotonic() + rest_s, end_at or float("inf"))
            while time.monotonic() < rested_at and not self.stopped():
                watchdog.beat()
                time.sleep(0.02)
            if self.stopped() or (end_at and time.monotonic() >= end_at):
                return result
            for load in loads:
                load.set_baseline()
            began = time.monotonic()
            left_s = end_at - began if end_at else duration_s
            reason, opened_at = self._window(watchdog, loads, left_s, result)
            end_at = end_at or opened_at + duration_s
            if reason is None:
                return result
            result.early_ends[reason] += 1
            for load in loads:
                load.since_last()
            took_s = min(time.monotonic() - began, 1)
            rest_s = max(took_s * (1 / self.max_load - 1), _SHORTEST_REST_S)

    def _window(
        self, watchdog: Watchdog, loads: list[_Load], length_s: float, result: Observation
    ) -> tuple[str | None, float]:
        """Why it ended early, if it did, and when it opened."""
        windows: list[MonitorWindow] = []
        if self.tally.history:
            self.tally.history.window_began_s = result.seconds
        with ExitStack() as closing:
            closing.callback(watchdog.cut)
            for node in self.nodes:
                windows.append(MonitorWindow(node, self.tally, self.flags, self.commands))
                closing.callback(windows[-1].close)
                windows[-1].begin(watchdog, consent=self.consent)
                _pump(windows, watchdog, 0)
            opened_at = time.monotonic()
            self.began()
            reason = self._listen(windows, watchdog, loads, opened_at + length_s)
            for window in windows:
                window.ask_to_end()
            give_up_at = time.monotonic() + 1
            while any(window.open for window in windows) and time.monotonic() < give_up_at:
                _pump(windows, watchdog, 0.01)
        for window in windows:
            while window.backlog_bytes:
                window.count()
                watchdog.beat()
            result.unannounced.update(name.decode() for name in window.stream.unannounced)
            if check := window.finish():
                sums = zip(astuple(result.check or Check()), astuple(check), strict=True)
                result.check = Check(*map(sum, sums))
            else:
                result.all_checked = False
        result.seconds += max(window.stream.seconds for window in windows)
        return reason, opened_at

    def _listen(
        self, windows: list[MonitorWindow], watchdog: Watchdog, loads: list[_Load], end_at: float
    ) -> str | None:
        load_at = time.monotonic() + _LOAD_EVERY_S
        while time.monotonic() < end_at and not self.stopped():
            _pump(windows, watchdog, 0 if any(window.backlog_bytes for window in windows) else 0.01)
            if not all(window.open for window in windows):
                return _CUT
            if sum(window.backlog_bytes for window in windows) > MOST_BACKLOG_BYTES:
                return "commands came faster than they could be counted"
            for window, load in zip(windows, loads, strict=True):
                if window.stream.estimator:
                    window.stream.estimator.evicting = load.evicting
                if window.backlog_bytes:
                    window.count()
                window.probe()
            if time.monotonic() >= load_at:
                load_at = time.monotonic() + _LOAD_EVERY_S
                for window in windows:
                    window.require_subscription()
                if any(window.link.login_is_due for window in windows):
                    return "it was time to log in again"
                if any([load.exceeds(self.max_load) for load in loads]):  # noqa: C419
                    return "the server's load rose past --max-load"
        return None


def _pump(windows: list[MonitorWindow], watchdog: Watchdog, wait_s: float) -> None:
    watchdog.beat()
    listening = [window for window in windows if window.open]
    if wait_s:
        select.select([window.socket for window in listening], [], [], wait_s)
    for window in listening:
        window.drain()
