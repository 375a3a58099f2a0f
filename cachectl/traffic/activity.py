"""Who sends what: the stream's totals by client and command, for `top`."""

import codecs
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cachectl.protocol.names import OWN_PREFIX

_MOST_PAIRS = 50_000
_LEADERS = 100
_MOST_NAMES = 10_000
_TIME_BYTES = len("1798712241.606027")
_IN_A_SCRIPT = b"lua"
_SCRIPTS = (b"eval", b"fcall")


@dataclass(slots=True)
class Counts:
    calls: int = 0
    reads: int = 0
    writes: int = 0
    misses: int = 0
    bytes_in: int = 0  # of the arguments: key names and values

    def add(self, other: "Counts") -> None:
        self.calls += other.calls
        self.reads += other.reads
        self.writes += other.writes
        self.misses += other.misses
        self.bytes_in += other.bytes_in


def argument_bytes(quoted: bytes) -> int:
    """Of arguments as MONITOR prints them, from the first one's text to the last quote."""
    size = len(codecs.escape_decode(quoted)[0] if 92 in quoted else quoted)
    return max(size - 1 - 3 * quoted.count(b'" "'), 0)


def host_of(address: bytes) -> bytes:
    return address if address.startswith(b"unix:") else address.rpartition(b":")[0] or address


class Activity:
    def __init__(self) -> None:
        self.pairs: dict[tuple[bytes, bytes], Counts] = {}  # by address and command
        self.names: dict[bytes, bytes] = {}  # that clients gave themselves meanwhile
        self._caller = _IN_A_SCRIPT

    def _address(self, origin: bytes) -> bytes:
        """`origin` ends in `[0 10.0.0.7:5000] `. A script's commands are its caller's."""
        address = origin[origin.find(b"[") + 1 : -2].partition(b" ")[2]
        return self._caller if address == _IN_A_SCRIPT else address

    def of(self, origin: bytes, command: bytes) -> Counts:
        pair = self._address(origin), command
        counts = self.pairs.get(pair)
        if counts is None:
            if len(self.pairs) >= _MOST_PAIRS:  # clients that connect anew for each request
                pair = host_of(pair[0]), command
            counts = self.pairs.setdefault(pair, Counts())
        return counts

    def note_reads(self, lines: Sequence[list[bytes]], missed: Sequence[list[bytes]]) -> None:
        """Plain reads, each split at its first four quotes; and those of them that missed."""
        alike = Counter([(p[0][_TIME_BYTES:], p[1], len(p[3]), p[4]) for p in lines])
        for (origin, command, key_bytes, rest), calls in alike.items():
            counts = self.of(origin, command)
            counts.calls += calls
            counts.reads += calls
            counts.bytes_in += calls * (key_bytes + argument_bytes(rest[2:]))
        for pair, misses in Counter([(p[0][_TIME_BYTES:], p[1]) for p in missed]).items():
            self.of(*pair).misses += misses

    def note_call(self, origin: bytes, parts: list[bytes]) -> Counts | None:
        """None for our own markers."""
        command, first, rest = parts[1], parts[3], parts[4]
        name = command.lower()
        if name == b"echo" and first.startswith(OWN_PREFIX):
            return None
        if name.startswith(_SCRIPTS):
            self._caller = self._address(origin)
        elif name == b"client" and first.lower() == b"setname" and len(self.names) < _MOST_NAMES:
            self.names[self._address(origin)] = rest[2:-1]
        counts = self.of(origin, command)
        counts.calls += 1
        # What a script passes on was counted when it came in.
        if not origin.endswith(b" lua] ") and (first or rest):
            counts.bytes_in += argument_bytes(b'%b"%b' % (first, rest))
        return counts


class BusiestKeys:
    """The leaders by each measure. A key is counted from when it first led."""

    def __init__(self) -> None:
        self.counts: dict[bytes, Counts] = {}

    def add(
        self,
        reads: Counter[bytes],
        writes: Counter[bytes],
        misses: Counter[bytes],
        values: Counter[bytes],
    ) -> None:
        leading = (
            name
            for each in (reads, writes, misses, values)
            for name, _ in each.most_common(_LEADERS)
        )
        for name in {*self.counts, *leading}:
            if not name.startswith(OWN_PREFIX):
                size = values[name] + len(name) * (reads[name] + writes[name])
                counts = Counts(0, reads[name], writes[name], misses[name], size)
                self.counts.setdefault(name, Counts()).add(counts)
        kept: dict[bytes, Counts] = {}
        for measure in ("reads", "writes", "misses", "bytes_in"):
            ranked = Counter({name: getattr(each, measure) for name, each in self.counts.items()})
            kept.update((name, self.counts[name]) for name, _ in ranked.most_common(_LEADERS))
        self.counts = kept
