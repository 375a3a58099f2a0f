"""Holds writes back while a replica is behind."""

import time
from collections import deque
from collections.abc import Callable

from cachectl.servers.info import Info, to_number
from cachectl.servers.topology import Node
from cachectl.units import format_duration

_CHECK_EVERY_S = 0.25


def pause_reason(info: Info, old_offset: float, max_lag_s: float) -> str | None:
    """`old_offset` is where the primary stood `max_lag_s` ago.

    Replicas report once a second, so a count of bytes behind would blame them for our speed.
    """
    for replica in info.replicas():
        behind = to_number(replica.get("offset")) < old_offset
        silent = to_number(replica.get("lag")) > max_lag_s
        if replica.get("state") == "online" and (behind or silent):
            where = f"{replica.get('ip')}:{replica.get('port')}"
            return f"the replica at {where} is more than {format_duration(max_lag_s)} behind"
    return None


class LagWatch:
    def __init__(self, node: Node, max_lag_s: float, notice: Callable[[str], None]) -> None:
        self._node, self._max_lag_s, self._notice = node, max_lag_s, notice
        self._offsets: deque[tuple[float, float]] = deque()  # when, and the primary's offset
        self._old_offset = 0.0

    def wait(self, stopped: Callable[[], bool]) -> None:
        recent = self._offsets and time.monotonic() - self._offsets[-1][0] < _CHECK_EVERY_S
        if recent or self._node.info_problem or not (reason := self._check()):
            return
        self._notice(f"Pausing: {reason}.")
        while not stopped() and self._check():
            time.sleep(_CHECK_EVERY_S)

    def _check(self) -> str | None:
        info, now = Info.parse(self._node.link.call("INFO", "replication")), time.monotonic()
        while self._offsets and now - self._offsets[0][0] >= self._max_lag_s:
            self._old_offset = self._offsets.popleft()[1]
        self._offsets.append((now, info.number("master_repl_offset") or 0))
        return pause_reason(info, self._old_offset, self._max_lag_s)
