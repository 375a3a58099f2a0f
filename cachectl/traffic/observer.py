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
from cachectl.traffic.guard import Guard
from cachectl.traffic.result import Check
from cachectl.traffic.tally import TrafficTally
from cachectl.traffic.tap import Tap

_MOST_BACKLOG_BYTES = 24 << 20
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
        thread = "_main_thread" if "used_cpu_sys_main_thread" in info else ""
        cpu_s = info.number(f"used_cpu_sys{thread}") + info.number(f"used_cpu_user{thread}")
        counts = map(info.number, ("total_commands_processed", "evicted_keys"))
        return time.monotonic(), cpu_s, *counts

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
    exact: bool
    consent: bool
    max_load: float
    stopped: Callable[[], bool]

    def observe(self, duration_s: float) -> Observation:
        result = Observation()
        with Guard() as guard:
            loads = [_Load(node) for node in self.nodes]
            rest_s, end_at = _LOAD_EVERY_S, None
            while True:
                rested_at = min(time.monotonic() + rest_s, end_at or float("inf"))
                while time.monotonic() < rested_at and not self.stopped():
                    guard.beat()
                    time.sleep(0.02)
                if self.stopped() or (end_at and time.monotonic() >= end_at):
                    return result
                for load in loads:
                    load.set_baseline()
                began = time.monotonic()
                left_s = end_at - began if end_at else duration_s
                reason, opened_at = self._window(guard, loads, left_s, result)
                end_at = end_at or opened_at + duration_s
                if reason is None:
                    return result
                result.early_ends[reason] += 1
                for load in loads:
                    load.since_last()
                took_s = min(time.monotonic() - began, 1)
                rest_s = max(took_s * (1 / self.max_load - 1), _SHORTEST_REST_S)

    def _window(
        self, guard: Guard, loads: list[_Load], length_s: float, result: Observation
    ) -> tuple[str | None, float]:
        """Why it ended early, if it did, and when it opened."""
        taps: list[Tap] = []
        with ExitStack() as closing:
            closing.callback(guard.cut)
            for node in self.nodes:
                taps.append(Tap(node, self.tally, exact=self.exact))
                closing.callback(taps[-1].close)
                taps[-1].start(guard, consent=self.consent)
                _pump(taps, guard, 0)
            opened_at = time.monotonic()
            reason = self._listen(taps, guard, loads, opened_at + length_s)
            for tap in taps:
                tap.ask_to_end()
            give_up_at = time.monotonic() + 1
            while any(tap.open for tap in taps) and time.monotonic() < give_up_at:
                _pump(taps, guard, 0.01)
        for tap in taps:
            while tap.backlog_bytes:
                tap.count()
                guard.beat()
            if check := tap.finish():
                sums = zip(astuple(result.check or Check()), astuple(check), strict=True)
                result.check = Check(*map(sum, sums))
            else:
                result.all_checked = False
        result.seconds += max(tap.stream.seconds for tap in taps)
        return reason, opened_at

    def _listen(
        self, taps: list[Tap], guard: Guard, loads: list[_Load], end_at: float
    ) -> str | None:
        load_at = time.monotonic() + _LOAD_EVERY_S
        while time.monotonic() < end_at and not self.stopped():
            _pump(taps, guard, 0 if any(tap.backlog_bytes for tap in taps) else 0.01)
            if not all(tap.open for tap in taps):
                return _CUT
            if sum(tap.backlog_bytes for tap in taps) > _MOST_BACKLOG_BYTES:
                return "commands came faster than they could be counted"
            for tap, load in zip(taps, loads, strict=True):
                if tap.stream.guesser:
                    tap.stream.guesser.evicting = load.evicting
                if tap.backlog_bytes:
                    tap.count()
                tap.probe()
            if time.monotonic() >= load_at:
                load_at = time.monotonic() + _LOAD_EVERY_S
                if any([load.exceeds(self.max_load) for load in loads]):  # noqa: C419
                    return "the server's load rose past --max-load"
        return None


def _pump(taps: list[Tap], guard: Guard, wait_s: float) -> None:
    guard.beat()
    listening = [tap for tap in taps if tap.open]
    if wait_s:
        select.select([tap.socket for tap in listening], [], [], wait_s)
    for tap in listening:
        tap.drain()
