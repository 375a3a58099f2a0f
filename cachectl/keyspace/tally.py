"""Adds up keys by family. Memory follows the number of families, never the number of keys."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cachectl.config import DeclaredFamily
from cachectl.keynames.kinds import Family
from cachectl.keyspace.classify import classified
from cachectl.keyspace.examples import Examples
from cachectl.keyspace.families import FamilyIndex
from cachectl.keyspace.forecast import ExpiryCounter, Integers
from cachectl.keyspace.histograms import SlotHistogram, SlotSums
from cachectl.keyspace.summary import (
    MOST_EXPIRING_STRINGS,
    ExaminedKey,
    ExpirySample,
    FamilySummary,
    Keyspace,
)

UNKNOWN = -1
_FLUSH_ROWS = 20_000
_TOP_KEYS = 100
_EXAMPLES = 12
_EXPIRING_EXAMPLES_IN_ALL = 20_000
_TYPES = 16
_EXPIRY_SAMPLE = 250_000
_KEYS, _BYTES, _NO_TTL, _NO_TTL_BYTES, _SUMS = range(5)


@dataclass(frozen=True, eq=False)
class Probed:
    """A batch of keys that exist. Each array has a number for each name, or UNKNOWN."""

    names: list[bytes]
    types: list[bytes]
    ttl_ms: Integers  # UNKNOWN is "no TTL" here
    size_bytes: Integers
    usage: Integers  # idle seconds, or the LFU counter
    now_ms: int


class _TypeIds(dict[bytes, int]):
    def __missing__(self, name: bytes) -> int:
        if len(self) >= _TYPES - 1 and name != b"other":
            return self[b"other"]
        return self.setdefault(name, len(self))


class Tally:
    def __init__(self, declared: Sequence[DeclaredFamily], now_ms: int, *, lfu: bool) -> None:
        self._index = FamilyIndex(declared)
        self._lfu = lfu
        self._pending: list[Probed] = []
        self._pending_slots: list[int] = []
        self._sums = SlotSums(_SUMS)
        self._types = SlotSums(_TYPES)
        self._type_ids = _TypeIds()
        self._ttl = SlotHistogram()
        self._idle = SlotHistogram()
        self._expiries = ExpiryCounter(now_ms)
        self._expiry_sample = np.empty((2, 0), np.int32)  # seconds, slots
        self._expiry_stride = 1
        self._biggest: list[tuple[int, ExaminedKey, int]] = []  # measure, key, slot
        self._hottest: list[tuple[int, ExaminedKey, int]] = []
        self._with_ttl, self._without_ttl = (
            Examples[ExaminedKey](_EXAMPLES),
            Examples[ExaminedKey](_EXAMPLES),
        )

    def add(self, batch: Probed) -> None:
        self._pending.append(batch)
        self._pending_slots += self._index.assign(batch.names)
        if len(self._pending_slots) >= _FLUSH_ROWS or self._index.crowded:
            self._flush(final=False)

    def _flush(self, *, final: bool) -> None:
        batches, slots = self._pending, np.array(self._pending_slots, np.int64)
        self._pending, self._pending_slots = [], []
        if final or self._index.crowded:
            keys = np.bincount(slots, minlength=len(self._index))
            keys[: len(self._sums.table)] += self._sums.table[:, _KEYS]
            moves = np.array(self._index.regroup(keys.tolist(), final=final), np.int64)
            self._move(moves)
            slots = moves[slots]
        for table in (self._sums, self._types, self._ttl, self._idle):
            table.reserve(len(self._index))
        if len(slots):
            self._count(batches, slots)

    def _move(self, moves: Integers) -> None:
        for table in (self._sums, self._types, self._ttl, self._idle):
            table.move(moves)
        self._expiry_sample[1] = moves[self._expiry_sample[1]]
        for top in (self._biggest, self._hottest):
            top[:] = [(measure, key, int(moves[slot])) for measure, key, slot in top]
        self._with_ttl.move(moves)
        self._without_ttl.move(moves)

    def _count(self, batches: list[Probed], slots: Integers) -> None:
        names, types = list[bytes](), list[bytes]()
        for batch in batches:
            names += batch.names
            types += batch.types
        ttl_ms = np.concatenate([batch.ttl_ms for batch in batches])
        sizes = np.concatenate([batch.size_bytes for batch in batches])
        usage = np.concatenate([batch.usage for batch in batches])
        now_ms = np.repeat([b.now_ms for b in batches], [len(b.names) for b in batches])
        expiring, known_bytes = ttl_ms >= 0, np.maximum(sizes, 0)

        self._sums.add(slots, _KEYS, 1)
        self._sums.add(slots, _BYTES, known_bytes)
        self._sums.add(slots[~expiring], _NO_TTL, 1)
        self._sums.add(slots[~expiring], _NO_TTL_BYTES, known_bytes[~expiring])
        type_ids = np.fromiter(map(self._type_ids.__getitem__, types), np.int64, len(types))
        self._types.add(slots, type_ids, 1)
        self._ttl.add(slots[expiring], ttl_ms[expiring] / 1000)
        self._count_expiries(
            slots[expiring], np.minimum(ttl_ms, 1 << 60)[expiring] + now_ms[expiring]
        )

        def key(row: int) -> ExaminedKey:
            size = int(sizes[row]) if sizes[row] >= 0 else None
            frequency = int(usage[row]) if self._lfu and usage[row] >= 0 else None
            return ExaminedKey(names[row], "", types[row].decode(errors="replace"), size, frequency)

        def keep_top(top: list[tuple[int, ExaminedKey, int]], measures: Integers) -> None:
            rows = np.flatnonzero(measures > (top[-1][0] if len(top) == _TOP_KEYS else UNKNOWN))
            rows = rows[np.argsort(measures[rows])[-_TOP_KEYS:]]
            top += [(int(measures[row]), key(row), int(slots[row])) for row in rows.tolist()]
            distinct = {entry[1].name: entry for entry in top}.values()
            top[:] = heapq.nlargest(_TOP_KEYS, distinct, key=lambda entry: entry[0])

        keep_top(self._biggest, sizes)
        if self._lfu:
            keep_top(self._hottest, usage)
        else:
            self._idle.add(slots[usage >= 0], usage[usage >= 0].astype(np.float64))
        share = _EXPIRING_EXAMPLES_IN_ALL // len(self._index)
        self._with_ttl.most = min(max(share, _EXAMPLES), MOST_EXPIRING_STRINGS)
        self._with_ttl.add(slots, np.flatnonzero(expiring), key)
        self._without_ttl.add(slots, np.flatnonzero(~expiring), key)

    def _count_expiries(self, slots: Integers, deadlines_ms: Integers) -> None:
        rows = np.array([self._expiries.add(deadlines_ms), slots], np.int32)
        sample = np.hstack([self._expiry_sample, rows[:, :: self._expiry_stride]])
        if sample.shape[1] > _EXPIRY_SAMPLE + _FLUSH_ROWS:
            sample, self._expiry_stride = sample[:, ::2], self._expiry_stride * 2
        self._expiry_sample = sample

    def finish(self, keys: int, weight: float, *, complete: bool, sized: bool) -> Keyspace:
        """`weight` is the number of keys that each examined one stands for."""
        self._flush(final=True)
        families, sums = self._index.families(), self._sums.table
        order = sorted(
            np.flatnonzero(sums[:, _KEYS]).tolist(),
            key=lambda slot: (-sums[slot, _BYTES], -sums[slot, _KEYS], families[slot].pattern),
        )
        places = np.zeros(len(families), np.int64)
        places[order] = np.arange(len(order))
        seconds, slots = self._expiry_sample.astype(np.int64)

        def labelled(top: list[tuple[int, ExaminedKey, int]]) -> tuple[ExaminedKey, ...]:
            return tuple(replace(key, pattern=families[slot].pattern) for _, key, slot in top)

        return Keyspace(
            keys=keys,
            examined=int(sums[:, _KEYS].sum()),
            complete=complete,
            families=tuple(self._stats(slot, families[slot], weight, sized) for slot in order),
            forecast=self._expiries.forecast(weight),
            expiry_sample=ExpirySample(seconds, places[slots]),
            biggest=labelled(self._biggest),
            hottest=labelled(self._hottest),
            weight=weight,
        )

    def _stats(self, slot: int, family: Family, weight: float, sized: bool) -> FamilySummary:
        observed = self._sums.table[slot].tolist()
        sums = [round(total * weight) for total in observed]
        counts = self._types.table[slot].tolist()
        types = {
            name.decode(errors="replace"): round(counts[column] * weight)
            for name, column in sorted(self._type_ids.items(), key=lambda item: -counts[item[1]])
            if counts[column]
        }
        expiring = self._with_ttl.of(slot)
        stats = FamilySummary(
            family,
            keys=sums[_KEYS],
            examined=observed[_KEYS],
            bytes=sums[_BYTES] if sized else None,
            without_ttl=sums[_NO_TTL],
            bytes_without_ttl=sums[_NO_TTL_BYTES] if sized else None,
            types=types,
            ttl_s=self._ttl.percentiles(slot),
            idle_s=self._idle.percentiles(slot),
            examples_with_ttl=expiring[:_EXAMPLES],
            examples_without_ttl=self._without_ttl.of(slot),
            expiring_strings=tuple(key.name for key in expiring if key.type == "string"),
        )
        return classified(stats)
