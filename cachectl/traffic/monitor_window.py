"""One window of MONITOR on one node."""

import contextlib
import secrets
import socket
import ssl
import time
from collections import deque
from functools import partial

from cachectl.errors import CannotFinish
from cachectl.protocol.faults import Refusal
from cachectl.protocol.names import OWN_PREFIX
from cachectl.servers.info import Info
from cachectl.servers.link import Argument, pack
from cachectl.servers.topology import Node
from cachectl.traffic.miss_estimator import MissEstimator, Probe
from cachectl.traffic.result import Check
from cachectl.traffic.stream import Stream
from cachectl.traffic.tally import TrafficTally
from cachectl.traffic.watchdog.handle import Watchdog
from cachectl.traffic.watchdog.process import Order

_READ_BYTES = 1 << 17
_BUFFER_SHARE = 0.005  # of maxmemory, so that overshoot stays near 1%
_MOST_BUFFER_BYTES = 8 << 20
_PROBE_EVERY_S = 0.05


class NotAllowed(CannotFinish):
    """The server does not allow this method."""


class NoNotifications(NotAllowed):
    pass


class MonitorWindow:
    def __init__(self, node: Node, tally: TrafficTally, *, exact: bool) -> None:
        self.node = node
        self._name = OWN_PREFIX + secrets.token_hex(8).encode()
        self._start, self._end = self._name + b":start", self._name + b":end"
        self.stream = Stream(
            tally, node.address.db, self._start, self._end, exact=exact, replica=node.is_replica
        )
        self._link = node.open_link()
        self.socket = self._link.socket
        self._backlog: deque[bytes] = deque()
        self.backlog_bytes = 0
        self.open = False
        self._tail = b""
        self._edges: list[Info] = []
        self._probe_at, self._probing = 0.0, False
        self._probe_command: tuple[str, ...] = ("MEMORY", "USAGE")  # it counts as no lookup

    def start(self, watchdog: Watchdog, *, consent: bool) -> None:
        node, link = self.node, self._link
        client_id = link.attempt("CLIENT", "ID")
        limit = int(node.info.number("maxmemory") * _BUFFER_SHARE) or _MOST_BUFFER_BYTES
        order = Order(
            node.endpoint,
            node.address,
            node.timeout_s,
            client_id if isinstance(client_id, int) else None,
            min(limit, _MOST_BUFFER_BYTES),
            notifications=self.stream.estimator is None,
            consent=consent,
        )
        # Subscribing puts the connection under the server's own limit for subscribers, the last
        # defence. So find out first that it is allowed; MONITOR must come before it.
        channel = f"__keyevent@{node.address.db}__:keymiss"
        if isinstance(reply := link.attempt("SUBSCRIBE", channel), Refusal):
            denied = f"the ACL denies its channel (grant &{channel})"
            why = denied if "channel" in str(reply) else reply.reason("SUBSCRIBE")
            raise NotAllowed(f"it is safe only with SUBSCRIBE, and {why}")
        link.send(pack("UNSUBSCRIBE"))
        while isinstance(reply := link.read(1)[0], list) and reply[0] == b"message":
            pass
        if problem := watchdog.watch(link, order):
            raise NoNotifications(problem) if order.notifications else CannotFinish(problem)
        link.send(pack("MONITOR") + pack("SUBSCRIBE", channel))
        answer = link.read_line()
        if answer.startswith(b"-"):
            raise NotAllowed(Refusal(answer[1:].decode(errors="replace")).reason("MONITOR"))
        self.socket.setblocking(False)
        self.open = True
        self._mark(self._start)

    def _mark(self, marker: bytes) -> None:
        """Sent together, the two run with no other client's command between them."""
        echo, stats = self.node.link.pipeline([("ECHO", marker), ("INFO", "stats")])
        if isinstance(echo, Refusal):
            raise NotAllowed(echo.reason("ECHO"))
        self._edges.append(Info.parse(stats) if isinstance(stats, bytes) else Info())

    def ask_to_end(self) -> None:
        if self.open:
            self._mark(self._end)

    def drain(self) -> None:
        """Take what the kernel holds, so that nothing waits on the server while we count."""
        for _ in range(64):
            try:
                data = self.socket.recv(_READ_BYTES) if self.open else b""
            except (BlockingIOError, ssl.SSLWantReadError):
                return
            except OSError:
                data = b""
            self._backlog.append(data)
            self.backlog_bytes += len(data)
            if not data or (len(self._edges) == 2 and self._end in self._tail + data):
                self.close()
                return
            self._tail = (self._tail + data[-64:])[-64:]

    def count(self) -> None:
        """A bounded piece of the backlog."""
        taken: list[bytes] = []
        size = 0
        while self._backlog and size < _READ_BYTES:
            taken.append(self._backlog.popleft())
            size += len(taken[-1])
        self.backlog_bytes -= size
        self.stream.feed(b"".join(taken))

    def probe(self) -> None:
        estimator = self.stream.estimator
        if not estimator or self._probing or time.monotonic() < self._probe_at:
            return
        probe, marker = estimator.plan_probe(), self._name + secrets.token_hex(4).encode()
        self._probe_at = time.monotonic() + _PROBE_EVERY_S
        if probe.covered:
            self._probing = True
            self.stream.markers[marker] = partial(
                self._apply, estimator, probe, self._absent(probe, marker)
            )

    def _apply(self, estimator: MissEstimator, probe: Probe, absent: list[bytes]) -> None:
        estimator.apply(probe, absent)
        self._probing = False

    def _absent(self, probe: Probe, marker: bytes) -> list[bytes]:
        link, keys = self.node.link, list(probe.weights)
        commands: list[tuple[Argument, ...]] = [(*self._probe_command, key) for key in keys]
        *replies, _ = link.pipeline([*commands, ("ECHO", marker)])
        if replies and all(isinstance(reply, Refusal) for reply in replies):
            self._probe_command = ("TYPE",)
        return [key for key, reply in zip(keys, replies, strict=True) if reply in (None, b"none")]

    def finish(self) -> Check | None:
        """Call it once the backlog is counted. None if the window was cut off."""
        if estimator := self.stream.estimator:
            probe = estimator.plan_probe()
            estimator.apply(probe, self._absent(probe, self._name))
        self.stream.finish()
        if not self.stream.ended or "keyspace_hits" not in self._edges[0]:
            return None
        hits, misses = (
            int(self._edges[1].number(name) - self._edges[0].number(name))
            for name in ("keyspace_hits", "keyspace_misses")
        )
        return Check(hits + misses, self.stream.lookups, misses, self.stream.miss_events)

    def close(self) -> None:
        self.open = False
        with contextlib.suppress(OSError):  # closing alone would leave the watchdog's copy open
            self.socket.shutdown(socket.SHUT_RDWR)
        self.node.close_link(self._link)
