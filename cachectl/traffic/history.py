"""When each key was read, missed and written, as far as the replay of a flush needs it.

Times are seconds of observation, so the windows of a MONITOR that had to pause follow each other
with no gap. Past its limit of memory it keeps the busiest keys, and a sample of the rest by hash.
"""

import math
from array import array
from dataclasses import dataclass
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from cachectl.protocol.names import OWN_PREFIX

AT_ANY_AGE = 0.0
_SHORTEST_LIFE_S = 1.0
_MOST_TIMES, _MOST_MISSES = 1000, 64  # of one key
_MOST_BYTES = 64 << 20
# A time takes 4 bytes. It is counted as more, which bounds the work of the replay too.
_BYTES_A_KEY, _BYTES_A_TIME, _BYTES_A_MISS = 400, 32, 200
_BUSIEST_SHARE = 0.25
_HASHES = 1 << 64


class Miss(NamedTuple):
    at_s: float
    reads: float  # that it stands for
    joins: bool  # whether the key was already being missed
    # From the key's last write until it was missed, if it left by itself; infinite if that write
    # was not seen. AT_ANY_AGE if it was deleted or never there, which a flush would not change.
    lasted_s: float


@dataclass(slots=True)
class KeyHistory:
    weight: int  # how many keys it stands for
    reads_s: "array[float] | None"  # None, and its writes too, once they are too many
    writes_s: "array[float] | None" = None
    misses: list[Miss] | None = None
    slot: int | None = None  # of its family, as the tally numbers them
    reads: int = 0
    written: bool = False
    written_s: float | None = None  # None while it is deleted, or has been missed since
    lasted_s: float = math.inf  # as in Miss, of the present absence
    misses_seen: int = 0
    miss_stride: int = 1  # of that many, one is kept

    @property
    def is_absent(self) -> bool:
        return bool(self.misses) and not self.written and self.lasted_s == AT_ANY_AGE

    @property
    def size_bytes(self) -> int:
        times = len(self.reads_s or ()) + len(self.writes_s or ())
        return _BYTES_A_KEY + _BYTES_A_TIME * times + _BYTES_A_MISS * len(self.misses or ())

    def add_miss(self, miss: Miss) -> None:
        kept = self.misses = self.misses or []
        if self.misses_seen % self.miss_stride:
            kept[-1] = kept[-1]._replace(reads=kept[-1].reads + miss.reads)
        else:
            if len(kept) == _MOST_MISSES:
                pairs = zip(kept[::2], kept[1::2], strict=True)
                kept[:] = [first._replace(reads=first.reads + then.reads) for first, then in pairs]
                self.miss_stride *= 2
            kept.append(miss)
        self.misses_seen += 1


class History:
    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self.keys: dict[bytes, KeyHistory] = {}
        self.weight = 1  # of a key that is new
        self.window_began_s = 0.0
        self.patterns: list[str] = []  # of each slot's family
        self._bytes, self._most_bytes = 0, most_bytes

    def read(self, key: bytes, in_window_s: float) -> None:
        if known := self._known(key):
            known.reads += 1
            if known.reads_s is not None:
                self._add_time(known, known.reads_s, in_window_s)

    def write(self, key: bytes, in_window_s: float) -> None:
        if known := self._known(key):
            known.written, known.written_s = True, self.window_began_s + in_window_s
            if known.reads_s is not None:
                known.writes_s = known.writes_s or array("f")
                self._add_time(known, known.writes_s, in_window_s)

    def delete(self, key: bytes) -> None:
        if known := self.keys.get(key):
            known.written_s, known.lasted_s = None, AT_ANY_AGE

    def miss(self, key: bytes, in_window_s: float, reads: float, *, joins: bool) -> None:
        if not (known := self.keys.get(key)):
            return
        (at_s,) = array("f", [self.window_began_s + in_window_s])  # as its read's was rounded
        if known.written_s is not None:
            lasted_s, known.written_s = at_s - known.written_s, None
            known.lasted_s = lasted_s if lasted_s >= _SHORTEST_LIFE_S else AT_ANY_AGE
        elif known.reads_s and known.reads_s[0] == at_s:
            known.lasted_s = AT_ANY_AGE
        self._bytes -= known.size_bytes
        known.add_miss(Miss(at_s, reads, joins, known.lasted_s))
        self._bytes += known.size_bytes

    def place(self, keys: list[bytes], slot: int) -> None:
        for key in filter(self.keys.__contains__, keys):
            self.keys[key].slot = slot

    def move(self, moves: list[int]) -> None:
        """The new slot for each old one."""
        for known in self.keys.values():
            if known.slot is not None:
                known.slot = moves[known.slot]

    def by_family(self) -> dict[str, dict[bytes, KeyHistory]]:
        found: dict[str, dict[bytes, KeyHistory]] = {}
        for key, known in self.keys.items():
            if known.slot is not None:
                found.setdefault(self.patterns[known.slot], {})[key] = known
        return found

    def _add_time(self, known: KeyHistory, times_s: "array[float]", in_window_s: float) -> None:
        times_s.append(self.window_began_s + in_window_s)
        self._bytes += _BYTES_A_TIME
        if len(times_s) > _MOST_TIMES:
            self._bytes -= known.size_bytes
            known.reads_s = known.writes_s = None
            self._bytes += known.size_bytes

    def _known(self, key: bytes) -> KeyHistory | None:
        if self._bytes > self._most_bytes:
            self._thin()
        if known := self.keys.get(key):
            return known
        if not self._is_sampled(key) or key.startswith(OWN_PREFIX):
            return None
        self._bytes += len(key) + _BYTES_A_KEY
        return self.keys.setdefault(key, KeyHistory(self.weight, array("f")))

    def _is_sampled(self, key: bytes) -> bool:
        return self.weight == 1 or xxh3_64_intdigest(key) * self.weight < _HASHES

    def _thin(self) -> None:
        """A key that is dropped is never admitted again, so no later read passes for its first."""
        self.weight *= 2
        kept, self._bytes = {}, 0
        for key, known in sorted(self.keys.items(), key=lambda item: -item[1].reads):
            if self._bytes > self._most_bytes * _BUSIEST_SHARE or known.reads < 2:
                if not self._is_sampled(key):
                    continue
                known.weight = self.weight
            kept[key] = known
            self._bytes += len(key) + known.size_bytes
        self.keys = kept
