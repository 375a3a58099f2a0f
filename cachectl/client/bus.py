"""The pub/sub channel on which processes hear of evictions and of finished loads."""

import secrets
from collections.abc import Sequence
from time import perf_counter
from typing import Literal

import msgspec

from cachectl.client.local import LocalState
from cachectl.client.runtime import Runtime, Signal
from cachectl.client.settings import Settings
from cachectl.client.telemetry import Telemetry
from cachectl.client.transport.links import Link
from cachectl.client.transport.node import Node, describe
from cachectl.client.transport.router import Router

Operation = Literal["evict", "loaded", "clear"]

_POLL_S = 0.05
_RECONNECT_S = 0.2


class _Message(msgspec.Struct):
    v: Literal[1]
    op: Operation
    keys: Sequence[str] = ()
    origin: str = ""


_decode = msgspec.json.Decoder(_Message).decode


def channel(db: int) -> bytes:
    """Channels are shared by all databases, so the name says which."""
    return b"cachectl:bus:%d" % db


def message(op: Operation, keys: Sequence[str] = (), origin: str = "") -> bytes:
    return msgspec.json.encode(_Message(1, op, keys, origin))


class Bus:
    """Copies are kept only while the subscription is known to be alive."""

    def __init__(
        self, db: int, settings: Settings, runtime: Runtime, local: LocalState, telemetry: Telemetry
    ) -> None:
        self.channel = channel(db)
        self.origin = secrets.token_hex(8)
        self.connected = False
        self.tried = runtime.signal()
        self._settings = settings
        self._local = local
        self._telemetry = telemetry

    async def listen(self, router: Router, stop: Signal) -> None:
        while True:
            if node := await router.any_node():
                link = node.link()
                try:
                    await self._subscribe(node, link, stop)
                except Exception as fault:
                    self._telemetry.warn(
                        f"The in-process tier is off until it can subscribe: {describe(fault)}"
                    )
                finally:
                    self.connected = False
                    self._local.reset(trusted=False)
                    await link.close()
            self.tried.set()
            if await stop.wait(_RECONNECT_S):
                return

    async def _subscribe(self, node: Node, link: Link, stop: Signal) -> None:
        (reply,) = await link.exchange([(b"SUBSCRIBE", self.channel)])
        if isinstance(reply, Exception):
            raise reply
        self._local.reset(trusted=True)
        self.connected = True
        self.tried.set()
        interval_s = self._settings.health_check_interval
        heard_at, pinged_at = perf_counter(), None
        while not node.closed and not await stop.wait(0):
            # Read before the clock is judged: after a pause of ours the answer is already there.
            now = perf_counter()
            if (reply := await link.receive(_POLL_S)) is not None:
                heard_at, pinged_at = now, None
                if reply[0] == b"message":
                    self._apply(reply[2])
            elif pinged_at is not None:
                if now - pinged_at > self._settings.redis_timeout:
                    raise TimeoutError
            elif interval_s and now - heard_at > interval_s:
                await link.send([(b"PING",)])
                pinged_at = perf_counter()

    def _apply(self, raw: bytes) -> None:
        try:
            heard = _decode(raw)
        except (msgspec.DecodeError, UnicodeDecodeError):
            heard = _Message(1, "clear")  # it may be an eviction in a newer format
        if heard.op == "clear":
            self._local.reset(trusted=True)
        elif heard.op == "loaded":
            self._local.wake(heard.keys)
        elif heard.origin != self.origin:
            self._local.evict(heard.keys)
