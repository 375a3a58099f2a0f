"""Asks Bloom filters about misses, and adds new ids to them. Any doubt lets the load through."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from cachectl.client.guard.bloom_guard import BloomGuard, GuardedId
from cachectl.client.guard.confirmation import Confirmation
from cachectl.client.guard.filter_copy import REFRESH_S, FilterCopy
from cachectl.client.runtime import STATE_LOCK, Runtime
from cachectl.client.telemetry import describe
from cachectl.client.transport.connections import Command
from cachectl.client.transport.pool import Lane
from cachectl.client.transport.router import Router
from cachectl.client.transport.script import Script
from cachectl.keynames.ids import describe_kinds
from cachectl.protocol import names
from cachectl.protocol.filters import commands
from cachectl.protocol.filters.commands import Generations, Lookup
from cachectl.protocol.filters.layout import Filter, FilterKeys, Spoiled
from cachectl.protocol.names import confirm_channel
from cachectl.protocol.settings import Settings

log = logging.getLogger("cachectl.client")

_SCRIPT = Script(commands.SCRIPT, keys=3)
_ATTEMPTS = 5
_DECLARE_EVERY_MS = 3_600_000
_REPLAY_BATCH = 500
_UNUSABLE = {
    "missing": "it does not exist; run cachectl bloom build",
    "damaged": "it is damaged; run cachectl bloom build",
    "unknown-version": "it is in a newer format; upgrade cachectl",
}
_UNKEPT = "nothing keeps it current; run cachectl follow, or declare adds_every_id=True"

Repeat = Callable[[float, Callable[[], Awaitable[None]]], None]  # in the background, this often


class _Doubt(Exception):
    """Why a filter gives no answer."""


@dataclass(eq=False)
class _Known:
    """What this process knows of one filter."""

    keys: FilterKeys
    seen: Generations | None = None
    # When it was built, and its adds since. These only grow, unless Redis loses writes.
    high_water: tuple[int, int] = (0, 0)
    declared: tuple[int, int] = (0, 0)  # the generation and the hour of the last declaration
    unconfirmed: deque[GuardedId] = field(default_factory=deque)
    lost_adds: bool = False
    logged: set[str] = field(default_factory=set)


class Guards:
    def __init__(
        self, router: Router, settings: Settings, runtime: Runtime, db: int, repeat: Repeat
    ) -> None:
        self._repeat = repeat
        self.copies: dict[str, FilterCopy] = {}
        self._router, self._runtime, self._channel = router, runtime, confirm_channel(db)
        self._confirmations: dict[bytes, Confirmation] = {}
        self._settings = settings
        self.known: dict[bytes, _Known] = {}

    async def absent(self, ids: Sequence[GuardedId]) -> list[bool]:
        """Which of the ids certainly have no row. One round trip for each guard among them."""
        answers: dict[GuardedId, bool] = {}
        for guard, share in _by_guard(ids).items():
            known = self._known(guard)
            if guard.local:
                copy = self._running_copy(guard)
                answers |= {
                    each: lacks for each in share if (lacks := copy.lacks(each)) is not None
                }
                share = [each for each in share if each not in answers]
            try:
                answers |= await self._look_up(guard, known, share) if share else {}
            except _Doubt as fault:
                known.seen = None
                self._doubt(known, str(fault))
        return [answers.get(each, False) for each in ids]

    def _copy(self, guard: BloomGuard) -> FilterCopy:
        """Guards that are made anew for each call share one."""

        async def step(name: str, arguments: Sequence[Any]) -> Any:
            return _confirmed(await self._step(self._known(guard), name, arguments, "normal"))

        key = guard.copy_key
        return self.copies.get(key) or self.copies.setdefault(
            key, FilterCopy(guard, self._router, step)
        )

    def _running_copy(self, guard: BloomGuard) -> FilterCopy:
        copy, known = self._copy(guard), self._known(guard)

        async def is_declared() -> bool:
            high_water, live = known.high_water, (await self._read(known, "normal")).live
            if not isinstance(live, Filter) or not (answer := await self._ask(known, live, [])):
                return False
            return await self._trusted(guard, known, live, *answer, high_water)

        async def refresh() -> None:
            try:
                await copy.refresh(is_declared)
            except _Doubt as fault:
                self._doubt(known, str(fault), "has no current copy in this process")

        with STATE_LOCK:
            first, copy.started = not copy.started, True
        if first:
            self._repeat(REFRESH_S, refresh)
        return copy

    def copy_lacks(self, asked: GuardedId) -> bool:
        guard = asked.guard
        copy = self.copies.get(guard.copy_key) if guard.local else None
        return bool(copy and copy.lacks(asked))

    def is_odd(self, asked: GuardedId) -> bool:
        """After `absent`, which finds out the types of the filter's columns."""
        seen = self._known(asked.guard).seen
        return asked.is_odd_in(seen.live if seen and isinstance(seen.live, Filter) else None)

    async def add(self, ids: Sequence[GuardedId]) -> str | None:
        """The problem, if Redis did not confirm every add. Those ids are tried again later."""
        problem, unsent = None, _by_guard(ids)
        for copy in {*list(self.copies.values()), *(self._copy(g) for g in unsent if g.local)}:
            copy.expect(ids)
        try:
            for guard, share in list(unsent.items()):
                try:
                    await self._add(self._known(guard), share, "eviction")
                    del unsent[guard]
                except _Doubt as fault:
                    problem = f"could not add to the filter '{guard.name}': {fault}"
        finally:  # also on cancellation
            for guard, share in unsent.items():
                known = self._known(guard)
                if len(known.unconfirmed) < self._settings.max_pending_invalidations:
                    known.unconfirmed.extend(share)
                else:
                    known.lost_adds = True
        return problem

    async def catch_up(self, lane: Lane = "normal") -> None:
        for known in list(self.known.values()):
            try:
                while known.unconfirmed:
                    with STATE_LOCK:
                        count = min(len(known.unconfirmed), _REPLAY_BATCH)
                        share = [known.unconfirmed[index] for index in range(count)]
                    await self._add(known, share, lane)
                    for _ in share:
                        known.unconfirmed.popleft()
                if known.lost_adds:
                    await self._spoil(known, Spoiled.OUTDATED, lane)
                    known.lost_adds = False
            except _Doubt:
                continue

    async def finish(self) -> None:
        await self.catch_up("eviction")
        for known in self.known.values():
            if known.unconfirmed or known.lost_adds:
                log.error(
                    "The cache closed with ids that never reached the filter '%s'; unless cachectl "
                    "follow keeps that filter current, build it again",
                    known.keys.name,
                )

    def _known(self, guard: BloomGuard) -> _Known:
        key = guard.keys.live
        return self.known.get(key) or self.known.setdefault(key, _Known(guard.keys))

    def _confirmation(self, known: _Known) -> Confirmation:
        key = known.keys.live
        return self._confirmations.get(key) or self._confirmations.setdefault(
            key, Confirmation(known.keys, self._channel, self._router, self._runtime)
        )

    def _doubt(self, known: _Known, why: str, outcome: str = "lets requests through") -> None:
        if why not in known.logged:
            known.logged.add(why)
            log.warning("The filter '%s' %s: %s", known.keys.name, outcome, why)

    async def _look_up(
        self, guard: BloomGuard, known: _Known, ids: list[GuardedId], *, confirmed: bool = False
    ) -> dict[GuardedId, bool]:
        began = perf_counter()
        if known.unconfirmed or known.lost_adds:
            raise _Doubt("Redis has yet to confirm some new ids")
        high_water = known.high_water  # from before the question, since replies can overtake
        live = known.seen.live if known.seen else None
        for _ in range(_ATTEMPTS):
            fresh = not isinstance(live, Filter)
            if not isinstance(live, Filter):
                live = (await self._read(known, "normal")).live
            if not isinstance(live, Filter):
                raise _Doubt(_UNUSABLE[live])
            spelled = {each: text for each in ids if (text := each.spelled_for(live)) is not None}
            if len(spelled) < len(ids):
                self._doubt(known, f"an id is not {_expected(live)}")
                if not spelled and fresh:
                    return {}
            # With nothing to ask, still find out whether a filter of another type took its place.
            if answer := await self._ask(known, live, [*spelled.values()]):
                lookups, now_ms = answer
                if not await self._trusted(guard, known, live, lookups, now_ms, high_water):
                    return {}
                found = (there for lookup in lookups for there in lookup.found)
                absent = [each for each, there in zip(spelled, found, strict=True) if not there]
                if confirmed or not absent or lookups[0].lease_until_ms <= now_ms:
                    return dict.fromkeys(absent, True)
                # Their rows may have been committed since the follower last looked.
                if await self._confirmation(known).after(now_ms, began):
                    return await self._look_up(guard, known, absent, confirmed=True)
                self._doubt(known, "its follower did not confirm in time that an id is absent")
                return {}
            live = None
        raise _Doubt("it keeps being replaced")

    async def _ask(
        self, known: _Known, live: Filter, spelled: list[bytes]
    ) -> tuple[list[Lookup], int] | None:
        """The lookups and the server's time; None if `live` is no longer what the key holds."""
        lookups_asked = [
            commands.lookup_command(known.keys.live, live, spelled[share])
            for share in commands.chunks(len(spelled) or 1, [live])
        ]
        *replies, time = map(_confirmed, await self._router.execute([*lookups_asked, (b"TIME",)]))
        lookups = [each for reply in replies if (each := commands.parse_lookup(live, reply))]
        now_ms = commands.milliseconds(time)
        return (lookups, now_ms) if len(lookups) == len(replies) else None

    async def _trusted(
        self,
        guard: BloomGuard,
        known: _Known,
        live: Filter,
        lookups: list[Lookup],
        now_ms: int,
        high_water: tuple[int, int],
    ) -> bool:
        first, last = lookups[0], lookups[-1]
        if last.spoiled:
            reason = Spoiled(min(last.spoiled, Spoiled.OUTDATED)).reason
            self._doubt(known, f"{reason}; it must be built again")
            return False
        if first.lease_until_ms > now_ms:
            return True
        if not guard.adds_every_id:
            self._doubt(known, "its follower is down or behind" if last.lease_until_ms else _UNKEPT)
            return False
        if (live.built_at_ms, first.added) < high_water:
            await self._spoil(known, Spoiled.ROLLED_BACK, "normal")
            raise _Doubt(f"{Spoiled.ROLLED_BACK.reason}; it must be built again")
        known.high_water = max(known.high_water, (live.built_at_ms, last.added))
        occasion = (live.generation, now_ms // _DECLARE_EVERY_MS)
        if now_ms - last.declared_at_ms > _DECLARE_EVERY_MS and known.declared != occasion:
            # Only so that `bloom info` can tell, so a refusal is neither repeated nor a fault.
            known.declared = occasion
            await self._step(known, "declare", [], "normal")
        return True

    async def _add(self, known: _Known, ids: list[GuardedId], lane: Lane) -> None:
        seen = known.seen or await self._read(known, lane)
        for _ in range(_ATTEMPTS):
            for share in commands.chunks(len(ids), seen.usable):
                offsets = {
                    each.generation: commands.offsets_of(
                        each.shape, self._spell_adds(known, each, ids[share])
                    )
                    for each in seen.usable
                }
                arguments = commands.add_arguments(seen, offsets)
                reply = _confirmed(await self._step(known, "add", arguments, lane))
                if not reply:
                    break
                if isinstance(seen.live, Filter):
                    known.high_water = max(known.high_water, (seen.live.built_at_ms, reply[0]))
            else:
                return
            seen = await self._read(known, lane)
        raise _Doubt("it keeps being replaced")

    def _spell_adds(self, known: _Known, generation: Filter, ids: list[GuardedId]) -> list[bytes]:
        spelled = []
        for each in ids:
            # Its follower counts the row. A second count would keep it there after its delete.
            if generation.shape.counting and not each.guard.adds_every_id:
                continue
            if (text := each.spelled_for(generation)) is not None:
                spelled.append(text)
            elif each.guard.adds_every_id and not each.is_impossible_in(generation):
                # The row may exist, and nobody else will add it.
                self._doubt(known, f"a new id was not {_expected(generation)}; build it again")
                known.lost_adds = True
        return spelled

    async def _spoil(self, known: _Known, reason: Spoiled, lane: Lane) -> None:
        _confirmed(await self._step(known, "spoil", [int(reason)], lane))
        known.high_water = (0, 0)

    async def _read(self, known: _Known, lane: Lane) -> Generations:
        seen = known.seen = Generations.parse(_confirmed(await self._step(known, "read", [], lane)))
        return seen

    async def _step(self, known: _Known, name: str, arguments: Sequence[Any], lane: Lane) -> Any:
        call: Command = (*known.keys.for_script, names.step(name), *arguments)
        return (await _SCRIPT.run(self._router, [call], lane))[0]


def _by_guard(ids: Sequence[GuardedId]) -> dict[BloomGuard, list[GuardedId]]:
    shares: dict[BloomGuard, list[GuardedId]] = {}
    for each in ids:
        shares.setdefault(each.guard, []).append(each)
    return shares


def _confirmed(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise _Doubt(describe(reply))
    return reply


def _expected(generation: Filter) -> str:
    columns = generation.origin.columns
    named = f" for ({', '.join(columns)}); see by=" if columns else ""
    return f"({describe_kinds(generation.kinds)}){named}"
