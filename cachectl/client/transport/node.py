"""One Redis server: a bounded pool of connections behind a circuit breaker."""

import logging
from collections.abc import Sequence
from time import perf_counter
from typing import Any, Literal

import redis

from cachectl.client.runtime import STATE_LOCK, Runtime, Slots
from cachectl.client.settings import Settings
from cachectl.client.transport.links import Command, Link
from cachectl.client.transport.target import Dialer
from cachectl.servers.address import Endpoint

log = logging.getLogger("cachectl.client")


# An eviction may try an open breaker, one at a time, since skipping it costs more than a wait.
# Renewals have a connection to themselves, or a queue for the pool would make every lease lapse.
Lane = Literal["normal", "eviction", "renewal"]


class Unavailable(Exception):
    """Stands in for the reply to a command that was not sent."""


def describe(fault: Exception) -> str:
    """A cause that is safe to log. An error reply can quote keys and values, so only its code."""
    if isinstance(fault, redis.ResponseError):
        return f"Redis answered {fault.status_code or 'with an error'}"
    return str(fault) or "Redis did not answer in time"


class Node:
    def __init__(
        self, endpoint: Endpoint, dialer: Dialer, settings: Settings, runtime: Runtime
    ) -> None:
        self.endpoint = endpoint
        self.breaker_open = False
        self._dialer = dialer
        self._settings = settings
        self._slots = runtime.slots(settings.max_connections)
        self._renewal_slot = runtime.slots(1)
        self._idle: list[Link] = []
        self._failures = 0
        self._last_call_at = perf_counter()
        self._eviction_trying = False
        self.closed = False

    def link(self) -> Link:
        return self._dialer.link(self.endpoint, self._settings.redis_timeout)

    async def execute(self, commands: Sequence[Command], lane: Lane = "normal") -> list[Any]:
        """A reply or an exception for each command."""
        trial = False
        if self.breaker_open and lane == "eviction":
            with STATE_LOCK:
                trial, self._eviction_trying = not self._eviction_trying, True
        try:
            return await self._pooled(
                commands, self._renewal_slot if lane == "renewal" else self._slots, trial
            )
        finally:
            if trial:
                self._eviction_trying = False

    async def check(self) -> None:
        """The health check, and the half-open probe, which therefore delays no reader."""
        settings = self._settings
        rest_s = settings.breaker_cooldown if self.breaker_open else settings.health_check_interval
        if rest_s and perf_counter() - self._last_call_at >= rest_s:
            await self._pooled([(b"PING",)], self._slots, trial=True)

    async def close(self) -> None:
        self.closed = True
        await self._drop_idle()

    async def _pooled(self, commands: Sequence[Command], slots: Slots, trial: bool) -> list[Any]:
        fault: Exception
        if self.closed:
            fault = Unavailable("the connection pool is closed")
        elif self.breaker_open and not trial:
            fault = Unavailable(f"the circuit breaker for {self.endpoint} is open")
        # A busy pool is no outage: holders end within the timeout, or else open the breaker.
        elif await slots.take(self._settings.load_timeout):
            try:
                if trial or not self.breaker_open:
                    return await self._exchange(commands)
            finally:
                slots.give()
            fault = Unavailable(f"the circuit breaker for {self.endpoint} is open")
        else:
            fault = Unavailable(f"every connection to {self.endpoint} is busy")
        return [fault] * len(commands)

    async def _exchange(self, commands: Sequence[Command]) -> list[Any]:
        try:
            link, reused = self._idle.pop(), True
        except IndexError:
            link, reused = self.link(), False
        try:
            replies = await link.exchange(commands)
        except BaseException as fault:
            # Unread replies must never reach the next caller.
            await link.close()
            if not isinstance(fault, Exception):
                raise
            await self._drop_idle()
            if reused and isinstance(fault, redis.ConnectionError):
                # The server closed it while idle. Every command of ours is safe to repeat.
                return await self._exchange(commands)
            self._failed(fault)
            return [fault] * len(commands)
        self._idle.append(link)
        self._last_call_at = perf_counter()
        self._failures = 0
        if self.closed:
            await self._drop_idle()
        if self.breaker_open:
            self.breaker_open = False
            log.warning("Redis at %s answers again", self.endpoint)
        return replies

    def _failed(self, fault: Exception) -> None:
        self._last_call_at = perf_counter()
        self._failures += 1
        if 0 < self._settings.breaker_failures <= self._failures and not self.breaker_open:
            self.breaker_open = True
            log.warning("Reading without Redis at %s: %s", self.endpoint, describe(fault))

    async def _drop_idle(self) -> None:
        while True:
            try:
                link = self._idle.pop()
            except IndexError:
                return
            await link.close()
