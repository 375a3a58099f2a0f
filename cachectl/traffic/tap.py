"""A connection on which a server pushes data, under the watchdog's eye."""

import contextlib
import socket
import ssl
from collections import deque
from collections.abc import Sequence

from cachectl.errors import CannotFinish
from cachectl.protocol.faults import HungUp, Refusal
from cachectl.servers.link import pack
from cachectl.servers.topology import Node
from cachectl.traffic.watchdog.flags import Flags
from cachectl.traffic.watchdog.handle import Watchdog
from cachectl.traffic.watchdog.process import Order

MOST_BACKLOG_BYTES = 24 << 20
_READ_BYTES = 1 << 17
_BUFFER_SHARE = 0.005  # of maxmemory, so that overshoot stays near 1%
_MOST_BUFFER_BYTES = 8 << 20
DEAF = (
    "MONITOR is safe only together with SUBSCRIBE, and here a MONITOR connection takes no more "
    "commands"
)


class NotAllowed(CannotFinish):
    """The server does not allow this method."""


class NoNotifications(NotAllowed):
    pass


class Tap:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.link = node.open_link()
        self.socket = self.link.socket
        self._backlog: deque[bytes] = deque()
        self.backlog_bytes = 0
        self.open = False
        self.last_words: bytes | None = None  # it closes once these have come
        self._tail = b""

    def start(
        self,
        watchdog: Watchdog,
        channels: Sequence[str],
        flags: Flags,
        *,
        consent: bool,
        monitor: bool,
    ) -> None:
        node, link = self.node, self.link
        client_id = link.attempt("CLIENT", "ID")
        limit = int((node.info.number("maxmemory") or 0) * _BUFFER_SHARE) or _MOST_BUFFER_BYTES
        order = Order(
            node.endpoint,
            node.address,
            node.timeout_s,
            client_id if isinstance(client_id, int) else None,
            min(limit, _MOST_BUFFER_BYTES),
            flags,
            consent,
            monitor,
        )
        # Subscribing puts the connection under the server's own limit for subscribers, the last
        # defence. So find out first that it is allowed; MONITOR must come before it.
        for channel in channels:
            if isinstance(reply := link.attempt("SUBSCRIBE", channel), Refusal):
                denied = f"the ACL denies its channel (grant &{channel})"
                why = denied if "channel" in str(reply) else reply.reason("SUBSCRIBE")
                raise NotAllowed(
                    f"MONITOR is safe only together with SUBSCRIBE, and {why}" if monitor else why
                )
            link.send(pack("UNSUBSCRIBE"))
            while isinstance(reply := link.read(1)[0], list) and reply[0] == b"message":
                pass
        if problem := watchdog.watch(link, order):
            raise NoNotifications(problem) if flags else CannotFinish(problem)
        try:
            link.send(pack("MONITOR") * monitor + pack("SUBSCRIBE", *channels))
            answer = link.read_line() if monitor else b""
        except HungUp:  # the watchdog can cut it before its first reply is read, as at any time
            self.close()
            return
        if answer.startswith(b"-"):
            raise NotAllowed(Refusal(answer[1:].decode(errors="replace")).reason("MONITOR"))
        self.socket.setblocking(False)
        self.open = True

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
            if not data or (self.last_words and self.last_words in self._tail + data):
                self.close()
                return
            self._tail = (self._tail + data[-64:])[-64:]

    def take(self) -> bytes:
        """A bounded piece of the backlog."""
        taken: list[bytes] = []
        size = 0
        while self._backlog and size < _READ_BYTES:
            taken.append(self._backlog.popleft())
            size += len(taken[-1])
        self.backlog_bytes -= size
        return b"".join(taken)

    def close(self) -> None:
        self.open = False
        with contextlib.suppress(OSError):  # closing alone would leave the watchdog's copy open
            self.socket.shutdown(socket.SHUT_RDWR)
        self.node.close_link(self.link)
