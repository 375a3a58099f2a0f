"""A separate process that protects the servers from a frozen or killed observer.

It holds a copy of each listening socket, and shuts it down when replies pile up on the server or
the observer falls silent. It alone changes the notification flags, and puts them back when its
channel to the observer closes, however that happens. `handle.Watchdog` is the other end.
"""

import contextlib
import fcntl
import pickle
import select
import signal
import socket
import sys
import termios
import time
from dataclasses import dataclass

from cachectl.errors import CachectlError, CannotFinish
from cachectl.protocol.address import Endpoint, RedisAddress
from cachectl.servers.info import pairs
from cachectl.servers.link import Link
from cachectl.traffic.watchdog.flags import SETTING, FlagHold, Flags

MESSAGE_BYTES = 16_384
_POLL_S = {True: 0.002, False: 0.02}  # by whether it is a MONITOR
_SILENCE_S = 2.0
_STALL_S = 0.1
_RESTORE_ATTEMPTS = 10


@dataclass(frozen=True)
class Order:
    """Watch a connection, whose descriptor comes with the message, before it subscribes."""

    endpoint: Endpoint
    address: RedisAddress
    timeout_s: float
    client_id: int | None
    buffer_limit_bytes: int
    flags: Flags  # the notifications that it needs
    consent: bool
    monitor: bool  # notifications alone fill a buffer far more slowly


class _Ward:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.link = self._connect()
        self.hold: FlagHold | None = None
        self.monitor: socket.socket | None = None
        self._unread, self._unread_since = 0, 0.0

    def _connect(self) -> Link:
        return Link(self.order.endpoint, self.order.address, self.order.timeout_s)

    def hold_flags(self, order: Order) -> None:
        if order.flags:
            self.hold = self.hold or FlagHold(self.link, self._connect())
            self.hold.take(order.flags, consent=order.consent)

    def overfull(self) -> bool:
        if self.order.client_id is not None:
            reply = self.link.attempt("CLIENT", "LIST", "ID", self.order.client_id)
            if isinstance(reply, bytes):
                held = int(pairs(reply.decode(errors="replace"), " ").get("omem", 0))
                return held >= self.order.buffer_limit_bytes
        return self._stalled()

    def _stalled(self) -> bool:
        """Where the server does not show its buffer: data waits here, and nobody takes it."""
        raw = fcntl.ioctl(self.monitor or -1, termios.FIONREAD, bytes(4))
        unread = int.from_bytes(raw, sys.byteorder)
        if unread < max(self._unread, 32_768):
            self._unread_since = time.monotonic()
        self._unread = unread
        return time.monotonic() - self._unread_since > _STALL_S

    def cut(self) -> None:
        if self.monitor:
            with self.monitor, contextlib.suppress(OSError):
                self.monitor.shutdown(socket.SHUT_RDWR)
            self.monitor = None

    def restore(self) -> None:
        for attempt in range(_RESTORE_ATTEMPTS if self.hold else 0):
            assert self.hold
            with contextlib.suppress(CachectlError):
                if attempt:
                    time.sleep(1)
                    self.link = self.hold.link = self._connect()
                if left := self.hold.release():
                    sys.stderr.write(
                        f"cachectl: someone changed {SETTING} on {self.order.endpoint} meanwhile, "
                        "and may rely on what cachectl added. So the setting keeps the flags "
                        f"{''.join(sorted(left))}.\n"
                    )
                return
        if self.hold:
            sys.stderr.write(
                f"cachectl: could not restore {SETTING} on {self.order.endpoint}. Remove the flags "
                f"{''.join(sorted(self.order.flags))} from it, except any that it had before.\n"
            )


def _obey(order: Order, descriptor: int, wards: dict[Endpoint, _Ward]) -> str:
    """An empty answer, or what went wrong."""
    monitor = socket.socket(fileno=descriptor)
    try:
        ward = wards.get(order.endpoint) or wards.setdefault(order.endpoint, _Ward(order))
        ward.cut()
        ward.hold_flags(order)
    except CachectlError as error:
        monitor.close()
        return str(error)
    ward.order, ward.monitor = order, monitor
    return ""


def _watch(channel: socket.socket, lifeline: int, wards: dict[Endpoint, _Ward]) -> None:
    heard_at, resting = time.monotonic(), False
    while True:
        watching = [ward for ward in wards.values() if ward.monitor]
        poll_s = min((_POLL_S[ward.order.monitor] for ward in watching), default=0.2)
        ready = select.select([channel.fileno(), lifeline], [], [], poll_s)[0]
        if lifeline in ready:
            return
        if ready:
            message, descriptors, _, _ = socket.recv_fds(channel, MESSAGE_BYTES, 1)
            heard_at, resting = time.monotonic(), False
            if descriptors:
                channel.send(b"." + _obey(pickle.loads(message), descriptors[0], wards).encode())
            elif message == b"cut":
                for ward in watching:
                    ward.cut()
        elif not resting and time.monotonic() - heard_at > _SILENCE_S:
            _stand_down(wards)
            resting = True
        for ward in watching:
            try:
                if ward.monitor and ward.overfull():
                    ward.cut()
            except CannotFinish:
                _stand_down(wards)


def _stand_down(wards: dict[Endpoint, _Ward]) -> None:
    for ward in wards.values():
        ward.cut()
    while wards:
        ward = next(iter(wards.values()))
        ward.restore()
        del wards[ward.order.endpoint]


def main() -> None:
    # A service manager signals every process. This one ends when the observer has.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    wards: dict[Endpoint, _Ward] = {}
    try:
        with contextlib.suppress(OSError):
            _watch(socket.socket(fileno=int(sys.argv[1])), sys.stdin.fileno(), wards)
    finally:
        _stand_down(wards)
