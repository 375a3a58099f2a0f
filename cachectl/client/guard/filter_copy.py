"""Copies of Bloom filters in the process, which follow the log of each filter's changes."""

from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import Any

from cachectl.client.guard.bloom_guard import BloomGuard, GuardedId
from cachectl.client.runtime import STATE_LOCK
from cachectl.client.transport.router import Router
from cachectl.keynames.ids import spell
from cachectl.protocol.filters import commands
from cachectl.protocol.filters.commands import FIRST_BIT
from cachectl.protocol.filters.hashing import bit_tester
from cachectl.protocol.filters.layout import HEADER_BYTES, Filter, parse

REFRESH_S = 0.25
_DECLARED_TRUST_S = 5  # with adds_every_id there is no lease to go by
_PIECE_BYTES = 256 * 1024
_ENTRIES_PER_CALL, _MOST_CALLS = 50, 40
_LOG_TTL_MS = 60_000
_REST_PER_SECOND_OF_WORK, _LEAST_REST_S = 4, 1
_MOST_OWN_IDS = 10_000
_NONZERO = str.maketrans("23456789abcdef", "1" * 14)

Step = Callable[[str, Sequence[Any]], Awaitable[Any]]


class _Bits:
    """One generation, at one bit for each bit or counter."""

    def __init__(self, live: Filter, version: int, data: bytearray) -> None:
        self.live, self.version, self._data = live, version, data
        self.lacks = bit_tester(live.shape, data)
        self.plain_type = {"i": int, "t": str}.get(live.kinds)

    def replay(self, entries: Sequence[bytes]) -> bool:
        """False at a gap. An entry that the bits already show does no harm."""
        data, width = self._data, self.live.shape.width
        for entry, version in zip(entries[::2], entries[1::2], strict=True):
            before, sign, *offsets = entry.split()
            if int(before) != self.version:
                return False
            for offset in offsets:
                place, bit = divmod((int(offset) - FIRST_BIT) // width, 8)
                if sign == b"+":
                    data[place] |= 0x80 >> bit
                else:
                    data[place] &= ~(0x80 >> bit)
            self.version = int(float(version))
        return True


class FilterCopy:
    """Where it cannot answer it says None, and the filter in Redis is asked."""

    def __init__(self, guard: BloomGuard, router: Router, step: Step) -> None:
        self._guard, self._router, self._step = guard, router, step
        self._bits: _Bits | None = None
        self._trusted_until = self._rest_until = 0.0
        self._own: OrderedDict[bytes | None, None] = OrderedDict()
        self._unspelled: deque[GuardedId] = deque(maxlen=_MOST_OWN_IDS)  # until there are bits
        self.started = False

    def lacks_value(self, value: object) -> bool | None:
        """`lacks`, faster, for a key of one column."""
        until, bits = self._trusted_until, self._bits  # in this order, as `refresh` sets the other
        if bits is None or type(value) is not bits.plain_type or perf_counter() >= until:
            return None
        try:
            if not bits.lacks(value):
                return False
        except UnicodeEncodeError:
            return None
        return None if self._own and spell(bits.live.kinds, (value,)) in self._own else True

    def lacks(self, asked: GuardedId) -> bool | None:
        until, bits = self._trusted_until, self._bits
        if bits is None or perf_counter() >= until:
            return None
        spelled = asked.spelled_for(bits.live)
        return None if spelled is None or spelled in self._own else bits.lacks(spelled)

    def expect(self, ids: Sequence[GuardedId]) -> None:
        """This cache has added them, so it must not wait for the copy to show them."""
        self._unspelled.extend(each for each in ids if each.guard.keys == self._guard.keys)
        self._spell_own(self._bits)

    def _spell_own(self, bits: _Bits | None) -> None:
        if bits:
            with STATE_LOCK:
                while self._unspelled:
                    self._own[spelled := self._unspelled.popleft().spelled_for(bits.live)] = None
                    self._own.move_to_end(spelled)
                while len(self._own) > _MOST_OWN_IDS:
                    self._own.popitem(last=False)

    async def refresh(self, is_declared: Callable[[], Awaitable[bool]]) -> None:
        bits = self._bits
        for _ in range(_MOST_CALLS):
            asked_at = perf_counter()
            has = (commands.token(bits.live), bits.version) if bits else (b"", 0)
            reply = await self._step("watch", [*has, _ENTRIES_PER_CALL, _LOG_TTL_MS])
            now_ms, header, tail, version, entries = reply
            live = parse(header, tail)
            whole = isinstance(live, Filter) and not live.spoiled
            if not (isinstance(live, Filter) and whole and bits and _is_of(bits, live, version)):
                bits, self._trusted_until = None, 0
            elif not bits.replay(entries) or (not entries and bits.version < version):
                bits = None  # it answers on for as long as it was vouched for
            if not isinstance(live, Filter) or not whole:
                return
            leased = live.lease_until_ms > now_ms
            if not (leased or (self._guard.adds_every_id and await is_declared())):
                self._trusted_until = 0
                return
            if bits is None:
                if not (bits := await self._download(live, version)):
                    return
            elif bits.version == version:
                trust_s = (live.lease_until_ms - now_ms) / 1000 if leased else _DECLARED_TRUST_S
                self._bits = bits
                self._spell_own(bits)
                self._trusted_until = asked_at + trust_s
                return

    async def _download(self, live: Filter, version: int) -> _Bits | None:
        """The pieces are of different moments. Replaying the log from `version` mends that."""
        began, data = perf_counter(), bytearray()
        if began < self._rest_until:
            return None
        try:
            for start in range(HEADER_BYTES, live.end_offset, _PIECE_BYTES):
                end = min(start + _PIECE_BYTES, live.end_offset)
                command = (b"GETRANGE", self._guard.keys.live, start, end - 1)
                (piece,) = await self._router.execute([command])
                if not isinstance(piece, bytes) or len(piece) != end - start:
                    return None
                data += _as_bits(piece) if live.shape.counting else piece
        finally:
            took_s = perf_counter() - began
            self._rest_until = began + max(took_s * (1 + _REST_PER_SECOND_OF_WORK), _LEAST_REST_S)
        return _Bits(live, version, data)


def _is_of(bits: _Bits, live: Filter, version: int) -> bool:
    return bits.live.generation == live.generation and bits.version <= version


def _as_bits(counters: bytes) -> bytes:
    digits = (counters + bytes(-len(counters) % 4)).hex().translate(_NONZERO)
    return int(digits, 2).to_bytes(len(digits) // 8)
