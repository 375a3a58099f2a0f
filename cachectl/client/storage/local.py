"""What one process knows of a key: its copy of the value, and the reads under way."""

import re
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from cachectl.client.runtime import STATE_LOCK, Runtime, Signal
from cachectl.client.storage.namespace import Namespace
from cachectl.client.storage.replacement import Arc
from cachectl.client.telemetry import FamilyCounters
from cachectl.protocol.entries import VALUE, Entry
from cachectl.protocol.names import TAG_PREFIX
from cachectl.protocol.reasons import Reason
from cachectl.protocol.settings import Settings

if TYPE_CHECKING:
    from cachectl.client.reads.request import Spec

_OVERHEAD_BYTES = 500  # the Python objects around a copy
# XFetch fires this many β·δ before expiry on one read in 160,000.
_REFRESH_HORIZON = 12
# A key's first word, and the character after it.
_PREFIX = re.compile(r"\A([^A-Za-z]{0,8}[A-Za-z]{0,40}.?)", re.DOTALL)
_MOST_PREFIXES = 100
NOT_LOADED: Any = object()


class TagFlag:
    """Shared by the copies and flights that have a tag, so that one step outdates them all."""

    __slots__ = ("__weakref__", "evicted")

    def __init__(self) -> None:
        self.evicted = False


@dataclass(slots=True)
class Copy:
    """Holds bytes, so that no two callers share an object. Times are `perf_counter` readings."""

    entry: Entry
    family: FamilyCounters
    true_at: float  # as for a flight
    quiet_until: float  # until then a hit needs no thought about refreshing
    usable_until: float
    expires_at: float
    tags: tuple[str, ...]
    flags: tuple[TagFlag, ...]
    # For the commonest hit: the entry's stamp if its payload needs only decoding, and that payload.
    plain_stamp: bytes | None
    payload: bytes

    def serves(self, tags: tuple[str, ...]) -> bool:
        for flag in self.flags:
            if flag.evicted:
                return False
        return not tags or tags == self.tags or all(map(self.tags.__contains__, tags))


class Flight:
    """One caller's attempt to get a key, which others in the process may wait for.

    It ends with an entry, or else another caller takes over. An error is for its leader alone.
    """

    # Class attributes, since most flights are hits that set none of these.
    finished = hit = False
    waiters: Signal | None = None
    wake: Signal | None = None
    entry: Entry | None = None
    error: Exception | None = None
    # No eviction before this time missed the entry. A read that began later must not take it.
    true_at = 0.0
    may_keep = False
    author: object = None  # only the callers of one function share a flight
    not_stored: Reason | None = None
    value: Any = (
        NOT_LOADED  # for its leader: a copy of what was loaded, or failing that the thing itself
    )
    private = False  # its value is for its leader alone
    flags: tuple[TagFlag, ...] = ()  # of the tags that its caller named
    tag_evictions = -1  # how many its process had heard of when it began

    def __init__(self, key: str, spec: "Spec", family: FamilyCounters, give_up_at: float) -> None:
        self.key = key
        self.spec = spec
        self.family = family
        self.give_up_at = give_up_at


class LocalState:
    """A copy is kept only if no eviction arrived during the flight that fetched it."""

    def __init__(self, settings: Settings, runtime: Runtime, distrusted: dict[str, object]) -> None:
        self._settings = settings
        self._runtime = runtime
        self.namespace = Namespace(settings.prefix)
        # All copies live about equally long, so the oldest is also the next to expire.
        self.copies: OrderedDict[str, Copy] = OrderedDict()
        self.arc = Arc(settings.local_max_bytes)
        self._flags: WeakValueDictionary[str, TagFlag] = WeakValueDictionary()
        self._flights: dict[str, list[Flight]] = {}
        self._trusted = not settings.bus
        # Keys whose eviction Redis has yet to confirm. Each failure leaves a new object, so that
        # a replay which began earlier does not clear it.
        self.distrusted = distrusted
        self._tag_evictions = 0
        self.prefixes: list[str] = []  # of the keys that have had copies; none starts another
        self._prefixes_seen: set[str] = set()

    def join(
        self,
        key: str,
        spec: "Spec",
        author: object,
        family: FamilyCounters,
        now: float,
        give_up_at: float,
    ) -> tuple[Flight, bool]:
        """The flight to wait for, and whether the caller must lead it."""
        with STATE_LOCK:
            flights = self._flights.get(key)
            if flights and self._settings.singleflight:
                for flight in reversed(flights):
                    if flight.author == author and now < flight.give_up_at:
                        return flight, False
            flight = Flight(key, spec, family, give_up_at)
            flight.author, flight.may_keep = author, self._trusted
            flight.tag_evictions = self._tag_evictions
            if spec.tags:
                flight.flags = self.flags_of(spec.tags)
            self._flights.setdefault(key, []).append(flight)
            return flight, True

    def finish(self, flight: Flight, entry: Entry | None, true_at: float, keep: bool) -> None:
        """`entry.fresh_s` counts from `true_at`."""
        flight.entry, flight.true_at = entry, true_at
        with STATE_LOCK:
            flights = self._flights.get(flight.key)
            if flights and flight in flights:
                flights.remove(flight)
                if not flights:
                    del self._flights[flight.key]
            if keep and entry and flight.may_keep and self._settings.local_ttl:
                self._keep(flight, entry)
            flight.finished = True
        if flight.waiters:
            flight.waiters.set()

    async def wait(self, flight: Flight, timeout_s: float) -> None:
        with STATE_LOCK:
            if flight.finished:
                return
            flight.waiters = flight.waiters or self._runtime.signal()
        await flight.waiters.wait(timeout_s)

    def evict(self, keys: Iterable[str]) -> None:
        """Later reads neither find a copy nor join a flight that began before."""
        with STATE_LOCK:
            for key in keys:
                if key in self.copies:
                    self.drop_copy(key)
                if key.startswith(TAG_PREFIX):
                    self._evict_tag(key)
                for flight in self._flights.pop(key, ()):
                    flight.may_keep = False
                    if flight.wake:
                        flight.wake.set()

    def _evict_tag(self, key: str) -> None:
        self._tag_evictions += 1
        if flag := self._flags.pop(key, None):
            flag.evicted = True
            self.evict(
                [each for each, flights in self._flights.items() if flag in flights[-1].flags]
            )

    def flags_of(self, tags: Iterable[str]) -> tuple[TagFlag, ...]:
        flags = self._flags
        with STATE_LOCK:
            return tuple(flags.get(key) or flags.setdefault(key, TagFlag()) for key in tags)

    def wake(self, keys: Iterable[str]) -> None:
        with STATE_LOCK:
            for key in keys:
                for flight in self._flights.get(key, ()):
                    if flight.wake:
                        flight.wake.set()

    def reset(self, *, trusted: bool | None = None) -> None:
        """Drop every copy. Without trust, evictions may go unheard and none is kept."""
        with STATE_LOCK:
            self._trusted = self._trusted if trusted is None else trusted
            self.copies.clear()
            self.arc = Arc(self._settings.local_max_bytes)
            for flights in self._flights.values():
                for flight in flights:
                    flight.may_keep = False

    def keys_in_use(self) -> list[str]:
        with STATE_LOCK:
            return [*self.copies, *self._flights]

    def copies_of(self, keys: Collection[str]) -> tuple[dict[str, Copy], set[str]]:
        """And those of the keys that a flight may yet give a copy."""
        with STATE_LOCK:
            copies = {key: self.copies[key] for key in keys if key in self.copies}
            return copies, {key for key in keys if key in self._flights}

    def drop_copy(self, key: str) -> None:
        with STATE_LOCK:
            if self.copies.pop(key, None):
                self.arc.remove(key)

    def drop_expired(self) -> None:
        now = perf_counter()
        while True:
            with STATE_LOCK:
                key = next(iter(self.copies), None)
                if key is None or self.copies[key].usable_until > now:
                    return
                self.drop_copy(key)

    def _keep(self, flight: Flight, entry: Entry) -> None:
        settings, size = self._settings, _size(flight.key, entry)
        self.drop_copy(flight.key)
        if size > settings.local_max_bytes:
            return
        tags, flags = flight.spec.tags, flight.flags
        if entry.tags and not entry.tags.keys() <= set(tags):
            # The tags that the caller did not name had no flag, so any eviction may be theirs.
            if flight.tag_evictions != self._tag_evictions:
                return
            tags, flags = tuple(entry.tags), self.flags_of(entry.tags)
        for key in self.arc.admit(flight.key, size):
            del self.copies[key]
        expires_at = flight.true_at + entry.fresh_s
        usable_until = min(flight.true_at + settings.local_ttl, expires_at)
        quiet_until = expires_at - _REFRESH_HORIZON * settings.beta * entry.load_s
        times = flight.true_at, min(quiet_until, usable_until), usable_until, expires_at
        plain_stamp = entry.stamp if entry.kind == VALUE and not entry.repairs else None
        self.copies[flight.key] = Copy(
            entry, flight.family, *times, tags, flags, plain_stamp, entry.payload
        )
        prefix = _PREFIX.split(flight.key, 1)[1]
        if prefix not in self._prefixes_seen and len(self._prefixes_seen) < _MOST_PREFIXES:
            self._prefixes_seen.add(prefix)
            if not any(p.startswith(prefix) or prefix.startswith(p) for p in self.prefixes):
                self.prefixes.append(prefix)


def _size(key: str, entry: Entry) -> int:
    return (
        len(key) + len(entry.payload) + len(entry.repairs) + _OVERHEAD_BYTES * (1 + len(entry.tags))
    )
