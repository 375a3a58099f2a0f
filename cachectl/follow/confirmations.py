"""Hears guards ask whether the filters are up to date, which they do before they say "absent"."""

import logging
import select
import socket
from collections.abc import Sequence
from time import monotonic, sleep

from cachectl.follow.wal.stream import WalStream
from cachectl.protocol.faults import Refusal
from cachectl.protocol.names import BUS_GRANT, confirm_channel
from cachectl.servers.link import pack
from cachectl.servers.topology import Deployment

log = logging.getLogger("cachectl.follow")

_LEAST_INTERVAL_S = 0.004  # so that a flood costs Postgres 250 looks at the outbox a second


class Questions:
    def __init__(self, deployment: Deployment) -> None:
        self._link = deployment.nodes[0].open_link()
        self._next_at = 0.0
        reply = self._link.attempt("SUBSCRIBE", confirm_channel(deployment.address.db))
        if isinstance(reply, Refusal):
            log.warning("Guards will let every request through: %s", BUS_GRANT)

    def wait(self, timeout_s: float, streams: Sequence[WalStream] = ()) -> bool:
        """Whether any has come. One answer serves all that came before it.

        It also returns when one of `streams` has something to read.
        """
        watched: list[socket.socket | WalStream] = [self._link.socket, *streams]
        if self._link.socket not in select.select(watched, [], [], max(timeout_s, 0))[0]:
            return False
        sleep(max(self._next_at - monotonic(), 0))
        self._next_at = monotonic() + _LEAST_INTERVAL_S
        self._link.send(pack("PING"))
        while self._link.expect("PING", self._link.read(1)[0])[0] == b"message":
            pass
        return True
