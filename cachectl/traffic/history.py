"""When each key was read, missed and written, as far as the replay of a flush needs it.

Times are seconds of observation, so the windows of a MONITOR that had to pause follow each other
with no gap. Past its limit of memory it keeps the busiest keys, and a sample of the rest by hash.
"""

from array import array
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from cachectl.protocol.names import OWN_PREFIX

MOST_FOLLOWERS = 32
_MOST_TIMES = 32
_MOST_BYTES = 64 << 20
_BYTES_A_KEY = 500  # beside its name
_BUSIEST_SHARE = 0.25
_HASHES = 1 << 64


class MissTimes:
    """An even sample of them. Each of `times_s` stands for `each` misses."""

    __slots__ = ("_count", "_stride", "_total", "times_s")

    def __init__(self) -> None:
        self.times_s = array("f")
        self._count, self._stride, self._total = 0, 1, 0.0

    def add(self, at_s: float, misses: float) -> None:
        if self._count % self._stride == 0:
            if len(self.times_s) == _MOST_TIMES:
                self.times_s, self._stride = self.times_s[::2], self._stride * 2
            self.times_s.append(at_s)
        self._count += 1
        self._total += misses

    @property
    def each(self) -> float:
        return self._total / len(self.times_s)


@dataclass(slots=True)
class KeyHistory:
    weight: int  # how many keys it stands for
    first_read_s: float | None  # None if it was written first, which would fill it after a flush
    slot: int | None = None  # of its family, as the tally numbers them
    reads: int = 0
    followers_s: "array[float] | None" = None  # the next reads after the first, from that one
    # From here on its misses would be the same after a flush. Until then it is an old copy,
    # whose expiry says nothing of when a new one would expire.
    renewed: bool = False
    missed_first: bool = False
    written: bool = False
    reloads: MissTimes | None = None  # later misses that begin a load
    joins: MissTimes | None = None  # those that came while it was already missing

    @property
    def is_absent(self) -> bool:
        return self.missed_first and not self.written


class History:
    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self.keys: dict[bytes, KeyHistory] = {}
        self.weight = 1  # of a key that is new
        self.window_began_s = 0.0
        self.patterns: list[str] = []  # of each slot's family
        self._bytes, self._most_bytes = 0, most_bytes

    def read(self, key: bytes, in_window_s: float) -> None:
        at_s = self.window_began_s + in_window_s
        if not (known := self.keys.get(key) or self._admit(key, at_s)):
            return
        known.reads += 1
        if 1 < known.reads <= MOST_FOLLOWERS + 1 and known.first_read_s is not None:
            known.followers_s = known.followers_s or array("f")
            known.followers_s.append(abs(at_s - known.first_read_s))

    def miss(self, key: bytes, in_window_s: float, misses: float, *, joins: bool) -> None:
        at_s = self.window_began_s + in_window_s
        if not (known := self.keys.get(key)):
            return
        is_first = known.reads == 1 or at_s == known.first_read_s
        if is_first and not known.renewed:
            known.missed_first = known.renewed = True
        elif known.renewed and joins:
            known.joins = known.joins or MissTimes()
            known.joins.add(at_s, misses)
        elif known.renewed:
            known.reloads = known.reloads or MissTimes()
            known.reloads.add(at_s, misses)

    def write(self, key: bytes) -> None:
        if known := self.keys.get(key) or self._admit(key, None):
            known.renewed = known.written = True

    def delete(self, key: bytes) -> None:
        if known := self.keys.get(key):
            known.renewed = True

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

    def _admit(self, key: bytes, first_read_s: float | None) -> KeyHistory | None:
        if self._bytes > self._most_bytes:
            self._thin()
        if not self._is_sampled(key) or key.startswith(OWN_PREFIX):
            return None
        self._bytes += len(key) + _BYTES_A_KEY
        return self.keys.setdefault(key, KeyHistory(self.weight, first_read_s))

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
            self._bytes += len(key) + _BYTES_A_KEY
        self.keys = kept
