"""Hears guards ask whether the filters are up to date, which they do before they say "absent"."""

import logging
import select
import socket
from collections.abc import Sequence
from time import monotonic, sleep

from cachectl.follow.wal.stream import WalStream
from cachectl.protocol.faults import LoginFault, Refusal
from cachectl.protocol.names import BUS_GRANT, confirm_channel
from cachectl.servers.link import pack
from cachectl.servers.topology import Deployment

log = logging.getLogger("cachectl.follow")

_LEAST_INTERVAL_S = 0.004  # so that a flood costs Postgres 250 looks at the outbox a second


class Questions:
    def __init__(self, deployment: Deployment) -> None:
        self._node = deployment.nodes[0]
        self._next_at = 0.0
        if isinstance(reply := self._subscribe(), Refusal):
            why = BUS_GRANT if reply.code == "NOPERM" else reply.reason("SUBSCRIBE")
            log.warning("Bloom guards will let every request through: %s", why)

    def _subscribe(self) -> object:
        self._link = self._node.open_link()
        return self._link.attempt("SUBSCRIBE", confirm_channel(self._node.address.db))

    def _log_in_again(self) -> None:
        """On a new connection, since a subscriber can send no AUTH."""
        old = self._link
        try:
            self._subscribe()
        except LoginFault as error:
            log.warning(
                "Could not log in to Redis again, and the current login may soon expire: %s", error
            )
            old.put_off_login()
        else:
            self._node.close_link(old)

    def wait(self, timeout_s: float, streams: Sequence[WalStream] = ()) -> bool:
        """Whether any has come. One answer serves all that came before it.

        It also returns when one of `streams` has something to read.
        """
        if self._link.login_is_due:
            self._log_in_again()
            return True  # a question may have been left on the old connection
        watched: list[socket.socket | WalStream] = [self._link.socket, *streams]
        if self._link.socket not in select.select(watched, [], [], max(timeout_s, 0))[0]:
            return False
        sleep(max(self._next_at - monotonic(), 0))
        self._next_at = monotonic() + _LEAST_INTERVAL_S
        self._link.send(pack("PING"))
        while self._link.expect("PING", self._link.read(1)[0])[0] == b"message":
            pass
        return True
