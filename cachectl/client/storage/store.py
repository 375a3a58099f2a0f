"""The entry protocol as calls to Redis: read, take a lock, renew it, commit or release."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal

from cachectl.client.runtime import STATE_LOCK
from cachectl.client.storage.local import Flight, LocalState
from cachectl.client.storage.policy import EvictionPolicy
from cachectl.client.storage.tags import Tags
from cachectl.client.telemetry import Telemetry
from cachectl.client.transport.connections import Command
from cachectl.client.transport.pool import has_code
from cachectl.client.transport.router import Router
from cachectl.client.transport.script import Script
from cachectl.protocol import bus, names
from cachectl.protocol.entries import (
    FREE,
    HEADER_BYTES,
    MAGIC,
    OUTDATED,
    VALUE,
    Entry,
    Step,
    pack,
    parse,
    parse_header,
)
from cachectl.protocol.reasons import Reason
from cachectl.protocol.settings import Settings

SCRIPT = Script(
    names.script("cachectl.client.storage", "entries.lua", MAGIC=MAGIC, HEADER_BYTES=HEADER_BYTES)
)
_CLOCKS_S = 0.05  # how far two readings of one deadline may differ
Status = Literal["granted", "fresh", "busy", "failed", "marked", "foreign", "unavailable"]


@dataclass(frozen=True)
class LockAnswer:
    """To a request for a lock. `entry` comes with "fresh", and `token` is the lock holder's."""

    status: Status
    token: bytes = b""
    entry: Entry | None = None


def _ms(duration_s: float) -> int:
    return math.ceil(duration_s * 1000)


def _entry_in(raw: bytes, pttl_ms: int, flight: Flight) -> Entry | None:
    if not raw.startswith(MAGIC) and flight.spec.form.bare:
        return Entry(VALUE, FREE, 0, b"bare", raw, math.inf)
    return parse(raw, pttl_ms)


class Store:
    def __init__(
        self, router: Router, db: int, settings: Settings, local: LocalState, telemetry: Telemetry
    ) -> None:
        self._router = router
        self._channel = names.bus_channel(db)
        self._settings = settings
        self._local = local
        self._telemetry = telemetry
        self.tags = Tags(router, SCRIPT, local)
        self.policy = EvictionPolicy(router)
        self._held: dict[Flight, tuple[bytes, float]] = {}  # the token, and when to renew it

    async def read(self, flights: Sequence[Flight]) -> list[Entry | Exception | None]:
        """None where there is nothing, or nothing readable; an exception where Redis failed."""
        commands: list[Command] = []
        tags: dict[str, None] = {}
        prefix = self._settings.prefix
        for flight in flights:
            name = (prefix + flight.key).encode()
            commands += (b"GET", name), (b"PTTL", name)
            if flight.spec.tags:
                tags |= dict.fromkeys(flight.spec.tags)
        if tags:
            commands += ((b"GET", key.encode()) for key in tags)
        began, tagged = perf_counter(), bool(tags)
        replies = await self._router.execute(commands)
        took_s = perf_counter() - began
        found: list[Entry | Exception | None] = []
        for index, flight in enumerate(flights):
            raw, pttl_ms = replies[2 * index], replies[2 * index + 1]
            if type(raw) is bytes and type(pttl_ms) is int:
                entry = (
                    _entry_in(raw, pttl_ms, flight)
                    if flight.spec.form.bare
                    else parse(raw, pttl_ms)
                )
            else:
                entry, fault = None, raw if isinstance(raw, Exception) else pttl_ms
                if isinstance(fault, Exception) and not has_code(raw, "WRONGTYPE"):
                    self._telemetry.redis_failed(flight.family, fault)
                    found.append(fault)
                    continue
            flight.family.redis_latency.add(took_s)
            if entry is None and raw is not None:
                flight.family.unreadable += 1
                if isinstance(raw, bytes):
                    self._telemetry.not_stored(flight.family, Reason.UNREADABLE)
            elif entry and entry.tags:
                tagged = True
            found.append(entry)
        if not tagged:
            return found
        versions = dict(zip(tags, replies[2 * len(flights) :], strict=True))
        return await self.tags.judged(found, [flight.spec.tags for flight in flights], versions)

    async def read_stale(self, flights: Sequence[Flight]) -> dict[Flight, Entry]:
        """Values within `stale_if_error`. Read afresh, so that an evicted one is never served."""
        bound_s = self._settings.stale_if_error
        if not bound_s or not flights:
            return {}
        found = zip(flights, await self.read(flights), strict=True)
        return {f: e for f, e in found if isinstance(e, Entry) and e.fresh_s > -bound_s}

    async def acquire(
        self, step: Step, flights: Sequence[Flight], replacing: dict[str, bytes]
    ) -> list[LockAnswer]:
        """`replacing` holds the tokens of values to load again although they are fresh."""
        settings, token = self._settings, os.urandom(8)
        if not settings.lock and not settings.refuse_stale_sets:
            return [LockAnswer("granted", token)] * len(flights)
        lock_ms, exclusive = _ms(settings.lease), int(settings.lock)
        if flights:
            await self.policy.current()
        calls = []
        for flight in flights:
            old, bare = replacing.get(flight.key, b""), int(flight.spec.form.bare)
            calls.append((flight, (token, lock_ms, old, exclusive, bare)))
        answers = []
        for flight, reply in zip(flights, await self._run(step, calls), strict=True):
            if reply is None or (reply[0] == b"fresh" and flight.key in self._local.distrusted):
                answers.append(LockAnswer("unavailable"))
            elif reply[0] == b"fresh":
                found = _entry_in(reply[1], reply[2], flight)
                (entry,) = await self.tags.judged([found], [flight.spec.tags], {})
                if not isinstance(entry, Entry):
                    answers.append(LockAnswer("unavailable"))
                elif entry.fresh_s == OUTDATED:
                    replacing[flight.key] = entry.token
                    answers.append(LockAnswer("busy"))
                else:
                    answers.append(LockAnswer("fresh", entry=entry))
            else:
                answers.append(LockAnswer(reply[0].decode(), *reply[1:]))
                if reply[0] == b"granted":
                    with STATE_LOCK:
                        self._held[flight] = (reply[1], perf_counter() + settings.lease / 3)
        return answers

    async def renew_due(self) -> None:
        now, due, outdated = perf_counter(), [], {}
        lease_ms = _ms(self._settings.lease)
        with STATE_LOCK:
            for flight, (token, renew_at) in list(self._held.items()):
                if any(flag.evicted for flag in flight.flags):  # nobody should wait for it
                    outdated[flight] = token
                elif now >= renew_at:
                    self._held[flight] = (token, now + self._settings.lease / 3)
                    # An overdue load holds nobody back, but its value may still be stored.
                    lock_ms = lease_ms if now <= flight.give_up_at else 0
                    due.append((flight, (token, lock_ms, lease_ms)))
        await self.release(outdated)
        for (flight, _), reply in zip(due, await self._run(Step.RENEW, due), strict=True):
            if reply == 0 and self._let_go(flight):
                self._local.evict([flight.key])  # someone's DEL, which the bus does not carry

    def stored(self, entry: Entry, bare: bool = False) -> tuple[int | bytes, bytes]:
        """Its key's TTL in milliseconds, and its bytes."""
        if bare:
            return b"" if entry.fresh_s == math.inf else _ms(entry.fresh_s), entry.payload
        grace_s = self._settings.stale_if_error
        return _ms(entry.fresh_s) + round(grace_s * 1000), pack(
            entry, grace_s, self._settings.compress_over
        )

    async def claim_tags(self, keys: Sequence[str], ttl_s: float) -> dict[str, bytes] | None:
        """A record outlives the entry that is about to be made."""
        settings = self._settings
        life_s = ttl_s * (1 + settings.jitter) + settings.stale_if_error + settings.load_timeout
        return await self.tags.claim(keys, _ms(life_s)) if keys else {}

    async def commit(self, entries: dict[Flight, Entry]) -> None:
        """Each entry carries the token of its lock. A flight is told if it was not stored."""
        calls = []
        for flight, entry in entries.items():
            stored = self.stored(entry, flight.spec.form.bare)
            calls.append((flight, (entry.token, *self._wake_up(flight), *stored)))
        step = Step.COMMIT if self._settings.refuse_stale_sets else Step.OVERWRITE
        try:
            replies = await self._run(step, calls)
        finally:  # not sooner: the commit may have to queue for a connection
            for flight in entries:
                self._let_go(flight)
        unstored = {}
        for (flight, entry), reply in zip(entries.items(), replies, strict=True):
            if reply == 0:
                flight.family.stale_sets_refused += 1
                flight.not_stored = Reason.EVICTED_MEANWHILE
            elif reply is None:
                unstored[flight], flight.not_stored = entry.token, Reason.REDIS_FAILED
        # A full server refuses the value but can still free the waiters.
        await self.release(unstored)

    async def release(
        self, tokens: dict[Flight, bytes], *, pause_s: float = 0, discard: bool = False
    ) -> None:
        """Give locks back, marking a failure for `pause_s`. Only `discard` drops a value."""
        if not tokens:
            return
        calls = []
        for flight, token in tokens.items():
            self._let_go(flight)
            calls.append((flight, (token, *self._wake_up(flight), _ms(pause_s))))
        await self._run(Step.DISCARD if discard else Step.RELEASE, calls)

    async def check_copies(self, keys: Collection[str]) -> set[str]:
        """Drops those whose entry has changed. Returns the keys to check again, being in flight."""
        copies, later = self._local.copies_of(keys)
        calls = [(self._name(key), names.step(Step.PEEK), b"") for key in copies]
        asked_at = perf_counter()
        replies = await SCRIPT.run(self._router, calls)
        for (key, copy), reply in zip(copies.items(), replies, strict=True):
            found = parse_header(*reply) if isinstance(reply, list) else None
            same = found and found.token == copy.entry.token
            if not (found and same and asked_at + found.fresh_s >= copy.usable_until - _CLOCKS_S):
                self._local.drop_copy(key)
        return later

    def _name(self, key: str) -> bytes:
        return self._local.namespace.name(key).encode()

    def _let_go(self, flight: Flight) -> bool:
        with STATE_LOCK:
            return self._held.pop(flight, None) is not None

    def _wake_up(self, flight: Flight) -> tuple[bytes, bytes]:
        return self._channel, bus.message("loaded", [self._local.namespace.name(flight.key)])

    async def _run(self, step: Step, calls: Sequence[tuple[Flight, Command]]) -> list[Any]:
        """The replies, with None where Redis failed."""
        label, policy = names.step(step), self.policy.known
        commands = [(self._name(flight.key), label, *rest, policy) for flight, rest in calls]
        replies = await SCRIPT.run(
            self._router, commands, "renewal" if step is Step.RENEW else "normal"
        )
        for index, (flight, _) in enumerate(calls):
            if isinstance(replies[index], Exception):
                self._telemetry.redis_failed(flight.family, replies[index])
                replies[index] = None
        return replies
