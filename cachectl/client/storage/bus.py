"""The pub/sub channel on which processes hear of evictions and of finished loads."""

import secrets
from collections.abc import Callable
from time import perf_counter
from typing import Any, Self

from redis import ResponseError

from cachectl.client.runtime import Runtime, Signal
from cachectl.client.storage.local import LocalState
from cachectl.client.telemetry import Telemetry, describe
from cachectl.client.transport.connections import RedisConnection, refusal
from cachectl.client.transport.pool import NOT_PASSED_ON, Pool
from cachectl.client.transport.router import Router
from cachectl.protocol import bus, names
from cachectl.protocol.faults import ConnectionFault, Refusal, SetupFault
from cachectl.protocol.settings import Settings

_POLL_S = 0.05
_RECONNECT_S = 0.2
_AFTER_A_SETUP_FAULT_S = 2  # each try may ask for a token


def bus_denied(refusal: Refusal) -> SetupFault:
    if refusal.code != "NOPERM" and refusal.is_unknown_command:
        return SetupFault(
            "the server, or a proxy in front of it, has no pub/sub, which processes need to hear "
            "of evictions",
            "Set bus=False and local_ttl=0.",
        )
    return SetupFault("the ACL denies the bus", f"Set bus=False, or {names.BUS_GRANT}.")


class Subscription:
    """A connection that only listens, and is pinged when it has been quiet."""

    connection: RedisConnection

    def __init__(self, pool: Pool, settings: Settings, stop: Signal) -> None:
        self._pool, self._settings, self._stop = pool, settings, stop
        self._generation = pool.generation
        self._heard_at = perf_counter()
        self._pinged_at: float | None = None

    async def __aenter__(self) -> Self:
        self.connection = await self._pool.dial()
        if self._pool.hangs_up:
            await self.connection.close()
            raise bus_denied(NOT_PASSED_ON)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.connection.close()

    def is_live(self) -> bool:
        pool = self._pool
        if self.connection.renew_at <= perf_counter():  # a subscriber can send no AUTH
            return False
        return not (pool.closed or pool.generation != self._generation or self._stop.is_set)

    async def receive(self, timeout_s: float) -> Any:
        # Read before the clock is judged: after a pause of ours the answer is already there.
        now = perf_counter()
        try:
            reply = await self.connection.receive(timeout_s)
        except ResponseError as error:
            return refusal(error)
        if reply is not None:
            self._heard_at, self._pinged_at = now, None
        elif self._pinged_at is not None:
            if now - self._pinged_at > self._settings.redis_timeout:
                raise TimeoutError
        elif 0 < self._settings.health_check_interval < now - self._heard_at:
            await self.connection.send([(b"PING",)])
            self._pinged_at = perf_counter()
        return reply


def _nothing_unread() -> bool:
    return False


class Bus:
    """Copies are kept only while the subscription is known to be alive."""

    def __init__(
        self, db: int, settings: Settings, runtime: Runtime, local: LocalState, telemetry: Telemetry
    ) -> None:
        self.channel = names.bus_channel(db)
        self.origin = secrets.token_hex(8)
        self.connected = False
        # True from when a notice reaches this machine until it has been applied.
        self.has_unread: Callable[[], object] = _nothing_unread
        self.tried = runtime.signal()
        self._settings = settings
        self._local = local
        self._telemetry = telemetry

    async def listen(self, router: Router, stop: Signal) -> None:
        at_home = True
        while True:
            pause_s = _RECONNECT_S
            if pool := await router.pool_to_subscribe_on(self.channel, at_home=at_home):
                try:
                    async with Subscription(pool, self._settings, stop) as subscription:
                        await self._subscribe(subscription)
                except Exception as error:
                    fault = pool.explain(error, answered=self.connected)
                    if isinstance(fault, SetupFault):
                        pause_s = _AFTER_A_SETUP_FAULT_S
                    if self._settings.local_ttl:
                        self._telemetry.warn(f"In-process copies are off for now: {fault}")
                finally:
                    self._local.reset(trusted=False)
                    at_home = self.connected or not at_home
                    self.connected, self.has_unread = False, _nothing_unread
            self.tried.set()
            if await stop.wait(pause_s):
                return

    async def _subscribe(self, subscription: Subscription) -> None:
        (reply,) = await subscription.connection.exchange([(b"SUBSCRIBE", self.channel)])
        if isinstance(reply, Refusal):
            raise (
                bus_denied(reply) if reply.barred("SUBSCRIBE") else ConnectionFault(describe(reply))
            )
        self.has_unread = subscription.connection.unread_check()
        self._local.reset(trusted=True)
        self.connected = True
        self.tried.set()
        while subscription.is_live():
            reply = await subscription.receive(_POLL_S)
            if isinstance(reply, Refusal):
                raise ConnectionFault(describe(reply))
            if reply and reply[0] == b"message":
                self._apply(reply[2])

    def _apply(self, raw: bytes) -> None:
        heard = bus.parse(raw)
        keys = self._local.namespace.keys_among(heard.keys)
        if heard.op == "clear":
            self._local.reset(trusted=True)
        elif heard.op == "loaded":
            self._local.wake(keys)
        elif heard.origin != self.origin:
            self._local.evict(keys)
