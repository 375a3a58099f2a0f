"""One Redis server: a bounded pool of connections behind a circuit breaker."""

import logging
import os
import re
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, Literal

import redis

from cachectl.client.runtime import STATE_LOCK, Runtime, Slots
from cachectl.client.telemetry import Telemetry
from cachectl.client.transport.connections import Command, RedisConnection, is_fault
from cachectl.client.transport.dialer import Dialer
from cachectl.protocol.address import Endpoint
from cachectl.protocol.faults import ConnectionFault, HungUp, Refusal, SetupFault
from cachectl.protocol.settings import Settings

log = logging.getLogger("cachectl.client")

# An eviction may try an open breaker, one at a time, since skipping it costs more than a wait.
# Renewals have a connection to themselves, or a queue for the pool would make every lock lapse.
# The patient lane is for data that no loader can bring back. It sits out a stall, ignores the
# breaker, and never sends a command twice.
Lane = Literal["normal", "eviction", "renewal", "patient"]
_HISTORY = (b"INFO", b"replication")
NOT_PASSED_ON = Refusal("ERR unknown command")
_BEYOND_TWEMPROXY = frozenset(
    {b"BITFIELD_RO", b"CLUSTER", b"INFO", b"PUBLISH", b"SCAN", b"SUBSCRIBE", b"TIME"}
)


def has_code(reply: object, code: str) -> bool:
    return isinstance(reply, Refusal) and reply.code == code


def is_read_only(reply: object) -> bool:
    return has_code(reply, "READONLY")


class Pool:
    def __init__(
        self,
        endpoint: Endpoint,
        dialer: Dialer,
        settings: Settings,
        runtime: Runtime,
        telemetry: Telemetry,
        on_new_server: Callable[[], None] | None = None,
        *,
        is_patient: bool = False,
    ) -> None:
        self.endpoint = endpoint
        self.breaker_open = self.closed = False
        self.generation = 0  # rises when the address turns out to lead to another server
        self._dialer, self._settings, self._telemetry = dialer, settings, telemetry
        self._runtime, self._pid = runtime, os.getpid()
        self._is_patient = is_patient
        self._patient_pool: Pool | None = None
        self._slots = runtime.slots(settings.max_connections)
        self._renewal_slot = runtime.slots(1)
        self._idle: list[RedisConnection] = []
        self._failures = 0
        self._last_call_at = perf_counter()
        self._eviction_trying = False
        self._on_new_server = on_new_server
        self._history: bytes | None = None  # the server's replication id; empty if it will not say
        self.hangs_up = False  # on a command that it lacks, so those are not sent
        self._lost = False  # a connection, since that was read

    @property
    def has_a_history(self) -> bool:
        return bool(self._history)

    async def dial(self) -> RedisConnection:
        connection = await self._dialer.dial(self.endpoint, self._settings.redis_timeout)
        if self._on_new_server is None:
            return connection
        try:
            asks = self._history != b"" and not self.hangs_up
            (info,) = await connection.exchange([_HISTORY]) if asks else [None]
        except BaseException as error:
            await connection.close()
            if not is_fault(error):
                raise
            fault = self.explain(error, answered=False)
            if isinstance(fault, HungUp) and await self._hangs_up_only_on(_HISTORY):
                return await self.dial()
            raise fault from None
        # It changes with a restart or a promotion, either of which may have undone writes.
        found = isinstance(info, bytes) and re.search(rb"master_replid:(\w+)", info)
        history = found[1] if found else b""
        with STATE_LOCK:
            if self._history is not None and (history != self._history if history else self._lost):
                self._on_new_server()
            self._history, self._lost = history, False
        return connection

    async def _hangs_up_only_on(self, command: Command) -> bool:
        """twemproxy refuses a command by closing the connection, as a dying server would."""
        if self._history:
            return False
        connection, answers = None, False
        try:
            connection = await self._dialer.dial(self.endpoint, self._settings.redis_timeout)
            answers = await connection.exchange([(b"PING",)]) == [b"PONG"]
            await connection.exchange([command])
        except redis.ConnectionError:
            self.hangs_up = answers
        except (ConnectionFault, redis.RedisError, OSError):
            pass
        finally:
            if connection:
                await connection.close()
        return self.hangs_up

    def explain(self, error: Exception, *, answered: bool) -> ConnectionFault:
        self._lost = True
        timeout_s = self._settings.redis_timeout
        if not isinstance(error, ConnectionFault):
            error = self._dialer.explain(error, self.endpoint, timeout_s, answered=answered)
        if isinstance(error, SetupFault):
            self._telemetry.setup_failed(error, self.endpoint)
        return error

    def execute(
        self, commands: Sequence[Command], lane: Lane = "normal"
    ) -> Coroutine[Any, Any, list[Any]]:
        """A reply, a `Refusal` or a `ConnectionFault` for each command."""
        if lane == "normal" and not self.hangs_up:
            return self._pooled(commands, self._slots, trial=False)
        return self._in_a_lane(commands, lane)

    async def _in_a_lane(self, commands: Sequence[Command], lane: Lane) -> list[Any]:
        if lane == "patient":
            return await self._patient().execute(commands)
        if self.hangs_up and any(each[0] in _BEYOND_TWEMPROXY for each in commands):
            taken = [each for each in commands if each[0] not in _BEYOND_TWEMPROXY]
            answers = iter(await self.execute(taken, lane) if taken else ())
            return [NOT_PASSED_ON if c[0] in _BEYOND_TWEMPROXY else next(answers) for c in commands]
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

    async def probe(self) -> None:
        """The health check, and the half-open probe, which therefore delays no reader."""
        await self._renew_logins()
        settings = self._settings
        rest_s = settings.breaker_cooldown if self.breaker_open else settings.health_check_interval
        if rest_s and perf_counter() - self._last_call_at >= rest_s:
            await self._pooled([(b"PING",)], self._slots, trial=True)

    async def _renew_logins(self) -> None:
        """Of idle connections, so that no caller waits for a token."""
        if self._patient_pool:
            await self._patient_pool._renew_logins()
        for connection in [each for each in self._idle if each.renew_at <= perf_counter()]:
            try:
                self._idle.remove(connection)
            except ValueError:  # a caller has taken it
                continue
            generation = self.generation
            if await self._logs_in_again(connection):
                if generation == self.generation and not self.closed:
                    self._idle.insert(0, connection)
                else:
                    await connection.close()

    async def _logs_in_again(self, connection: RedisConnection) -> bool:
        """Whether it is still open."""
        try:
            await self._dialer.log_in_again(connection, self.endpoint)
        except BaseException as error:
            await connection.close()
            if not is_fault(error):
                raise
            self._lost = True
            return False
        return True

    async def close(self) -> None:
        self.closed = True
        await self._drop_idle()
        if self._patient_pool:
            await self._patient_pool.close()

    def _patient(self) -> "Pool":
        with STATE_LOCK:
            if self._patient_pool is None:
                wait_s = self._settings.patient_timeout
                settings = replace(
                    self._settings, redis_timeout=wait_s, load_timeout=wait_s, breaker_failures=0
                )
                parts = self._dialer, settings, self._runtime, self._telemetry
                self._patient_pool = Pool(self.endpoint, *parts, is_patient=True)
                self._patient_pool.closed, self._patient_pool._pid = self.closed, self._pid
            return self._patient_pool

    async def _pooled(self, commands: Sequence[Command], slots: Slots, trial: bool) -> list[Any]:
        why = "the circuit breaker for {} is open"
        # A child that was forked in the middle of a call still has its parent's pool.
        if self.closed or self._pid != os.getpid():
            why = "the connection pool for {} is closed"
        elif trial or not self.breaker_open:
            # A busy pool is no outage: holders end within the timeout, or else open the breaker.
            if await slots.take(self._settings.load_timeout):
                try:
                    if trial or not self.breaker_open:
                        return await self._exchange(commands)
                finally:
                    slots.give()
            else:
                why = "every connection to {} is busy"
        return [ConnectionFault(why.format(self.endpoint))] * len(commands)

    async def _exchange(self, commands: Sequence[Command]) -> list[Any]:
        """Outside the patient lane, every command of ours is safe to repeat."""
        generation = self.generation
        try:
            connection, reused = self._idle.pop(), True
        except IndexError:
            try:
                connection, reused = await self.dial(), False
            except ConnectionFault as fault:
                return [self._failed(fault, False)] * len(commands)
        is_due = reused and connection.renew_at < self._last_call_at  # it is never idle for long
        if is_due and not await self._logs_in_again(connection):
            return await self._exchange(commands)
        if reused and self._is_patient and connection.has_ended():
            await connection.close()
            return await self._exchange(commands)
        try:
            replies = await connection.exchange(commands)
        except BaseException as error:
            # Unread replies must never reach the next caller.
            await connection.close()
            if not is_fault(error):
                raise
            self._lost = True
            await self._drop_idle()
            closed_while_idle = reused and isinstance(error, redis.ConnectionError)
            if closed_while_idle and not self._is_patient:
                return await self._exchange(commands)
            unusual = next((each for each in commands if each[0] in _BEYOND_TWEMPROXY), None)
            is_hang_up = isinstance(error, redis.ConnectionError) and not self._is_patient
            if unusual and is_hang_up and await self._hangs_up_only_on(unusual):
                return [NOT_PASSED_ON] * len(commands)
            return [self._failed(error, reused)] * len(commands)
        # After a failover behind one address, old connections still lead to the old primary.
        demoted = connection.refused and any(map(is_read_only, replies))
        if demoted or generation != self.generation or self.closed:
            await connection.close()
        else:
            self._idle.append(connection)
        if demoted and reused:
            self._lost = True
            self.generation += generation == self.generation
            await self._drop_idle()
            return await self._exchange(commands)
        self._last_call_at = perf_counter()
        if self._failures:
            self._recovered()
        return replies

    def _failed(self, error: Exception, answered: bool) -> ConnectionFault:
        fault = self.explain(error, answered=answered)
        self._last_call_at = perf_counter()
        self._failures += 1
        if 0 < self._settings.breaker_failures <= self._failures and not self.breaker_open:
            self.breaker_open = True
            log.warning("Reading without Redis: %s", fault)
        return fault

    def _recovered(self) -> None:
        if self.breaker_open:
            log.warning("Redis at %s answers again", self.endpoint)
        self._failures, self.breaker_open = 0, False
        self._telemetry.setup_mended(self.endpoint)

    async def _drop_idle(self) -> None:
        while self._pid == os.getpid():
            try:
                connection = self._idle.pop()
            except IndexError:
                return
            await connection.close()
