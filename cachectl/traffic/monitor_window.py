"""One window of MONITOR on one node."""

import secrets
import time
from functools import partial

from cachectl.protocol.faults import Refusal
from cachectl.protocol.names import OWN_PREFIX
from cachectl.servers.clients import client_list
from cachectl.servers.info import Info
from cachectl.servers.link import CLIENT_NAME, Argument
from cachectl.servers.topology import Node
from cachectl.traffic.commands import Commands
from cachectl.traffic.miss_estimator import MissEstimator, Probe
from cachectl.traffic.result import Check
from cachectl.traffic.stream import Stream
from cachectl.traffic.tally import TrafficTally
from cachectl.traffic.tap import DEAF, NotAllowed, Tap
from cachectl.traffic.watchdog.flags import MISSES, Flags, channels
from cachectl.traffic.watchdog.handle import Watchdog

_PROBE_EVERY_S = 0.05
_LOOKUPS = ("keyspace_hits", "keyspace_misses")


class MonitorWindow(Tap):
    """With no `flags`, misses are estimated."""

    def __init__(self, node: Node, tally: TrafficTally, flags: Flags, commands: Commands) -> None:
        super().__init__(node)
        self._flags = flags
        self._name = OWN_PREFIX + secrets.token_hex(8).encode()
        self._start, self._end = self._name + b":start", self._name + b":end"
        self.stream = Stream(
            tally,
            node.address.db,
            self._start,
            self._end,
            exact=bool(flags),
            replica=node.is_replica,
            commands=commands,
        )
        self._edges: list[Info] = []
        self._probe_at, self._probing = 0.0, False
        self._probe_command: tuple[str, ...] = ("MEMORY", "USAGE")  # it counts as no lookup

    def begin(self, watchdog: Watchdog, *, consent: bool) -> None:
        names = channels(self._flags or MISSES, self.node.address.db)
        self.start(watchdog, names, self._flags, consent=consent, monitor=True)
        # Those that connect from now on name themselves in the stream.
        clients = client_list(self.node)
        for row in () if isinstance(clients, str) else clients:
            if row.get("name") == CLIENT_NAME:
                self.stream.note_client(row.get("addr", "").encode(), is_ours=True)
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
            self.last_words = self._end

    def count(self) -> None:
        self.stream.feed(self.take())

    def require_subscription(self) -> None:
        """Its confirmation comes before the first marker, unless the server ignored it."""
        if (self.stream.counting or self.stream.ended) and not self.stream.subscribed:
            raise NotAllowed(DEAF)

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
        self.require_subscription()
        if not self.stream.ended or any(edge.lacks(*_LOOKUPS) for edge in self._edges):
            return None
        hits, misses = (
            int(self._edges[1].need(name) - self._edges[0].need(name)) for name in _LOOKUPS
        )
        stream = self.stream
        kinds = stream.reads, stream.probes, stream.reads_elsewhere
        return Check(hits + misses, stream.lookups, misses, stream.miss_events, *kinds)
