"""The observer's end of the channel to its watchdog process."""

import contextlib
import pickle
import socket
import time
from typing import Self

from cachectl.errors import CannotFinish
from cachectl.servers.children import spawn_child
from cachectl.servers.link import Link
from cachectl.traffic.watchdog.process import MESSAGE_BYTES, Order

_HEARTBEAT_S = 0.1


class Watchdog:
    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        with theirs:
            self._process = spawn_child("cachectl.traffic.watchdog.process", theirs)
        self._beat_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Returns once the flags are back."""
        self._process.communicate()
        self._channel.close()

    def watch(self, link: Link, order: Order) -> str:
        """An empty answer, or why the notifications could not be turned on."""
        self._channel.settimeout(4 * order.timeout_s + 10)
        try:
            socket.send_fds(self._channel, [pickle.dumps(order)], [link.socket.fileno()])
            return self._channel.recv(MESSAGE_BYTES)[1:].decode(errors="replace")
        except OSError as error:
            raise CannotFinish("the process that guards the server has stopped") from error

    def beat(self) -> None:
        if time.monotonic() - self._beat_at >= _HEARTBEAT_S:
            if self._process.poll() is not None:
                raise CannotFinish("the process that guards the server has stopped")
            self._beat_at = time.monotonic()
            self._send(b"beat")

    def cut(self) -> None:
        self._send(b"cut")

    def _send(self, message: bytes) -> None:
        self._channel.setblocking(False)
        with contextlib.suppress(OSError):  # it is busy, and has earlier messages waiting
            self._channel.send(message)
