"""A filter's bits in this process, packed as Redis packs them."""

import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from cachectl.protocol.filters.commands import FIRST_BIT, offsets_of
from cachectl.protocol.filters.hashing import (
    COUNTER_BITS,
    MASK,
    MIXING,
    MULTIPLIER,
    WEAK_BITS,
    Scheme,
    Shape,
    slicing,
)

Bytes = NDArray[np.uint8]
Positions = NDArray[np.int64]
Batch = Sequence[bytes] | NDArray[np.int64]  # values as `values.spell` gives them, or integers

_CHUNK = 16_384  # values at a time, so that the working arrays stay in the CPU's cache
_MOST_UNPACKED = 200_000_000  # bits, and so bytes of memory
PROBES = 100_000
_FEW = 30
_FULL = 2**COUNTER_BITS - 1


class Bitmap:
    """Of a counting filter, its counters: two to a byte, the first in the high half."""

    def __init__(self, shape: Shape, data: Bytes | None = None) -> None:
        self.shape = shape
        self.data: Bytes = np.zeros(shape.size_bytes, np.uint8) if data is None else data

    @classmethod
    def of(cls, shape: Shape, batches: Iterable[Batch]) -> "Bitmap":
        if shape.counting or shape.bits > _MOST_UNPACKED:
            bitmap = cls(shape)
            for batch in batches:
                bitmap.add(batch)
            return bitmap
        # With a byte for each bit, setting one is a single write, in under half the time.
        unpacked = np.zeros(shape.bits, np.bool_)
        for batch in batches:
            for start in range(0, len(batch), _CHUNK):
                for positions in _positions(shape, batch[start : start + _CHUNK]):
                    unpacked[positions] = True
        return cls(shape, np.packbits(unpacked))

    def add(self, batch: Batch) -> None:
        add_chunk = self._count if self.shape.counting else self._set
        for start in range(0, len(batch), _CHUNK):
            add_chunk(batch[start : start + _CHUNK])

    def _set(self, batch: Batch) -> None:
        data = self.data
        for places, masks in self._bits(batch):
            # Of several writes to one byte only the last lands, so the others are repeated.
            # That is far quicker than np.bitwise_or.at.
            while len(places):
                data[places] = data.take(places) | masks
                lost = np.flatnonzero(data.take(places) & masks == 0)
                places, masks = places[lost], masks[lost]

    def _count(self, batch: Batch) -> None:
        every = np.concatenate([*_positions(self.shape, batch)])
        positions, counts = np.unique(every, return_counts=True)
        for half, shift in ((0, COUNTER_BITS), (1, 0)):  # so that no byte is written twice at once
            chosen = positions & 1 == half
            places = positions[chosen] >> 1
            old = self.data[places]
            raised = np.minimum((old >> shift & _FULL) + counts[chosen], _FULL).astype(np.uint8)
            self.data[places] = old & (0xFF ^ _FULL << shift) | raised << shift

    def contains(self, batch: Batch) -> NDArray[np.bool_]:
        found = np.ones(len(batch), np.bool_)
        for start in range(0, len(batch), _CHUNK):
            for places, masks in self._bits(batch[start : start + _CHUNK]):
                found[start : start + _CHUNK] &= self.data.take(places) & masks != 0
        return found

    def measure_error_rate(self) -> float:
        """The share that it lets through of random 64-bit numbers, next to none of them a key."""
        return float(self.contains(np.frombuffer(os.urandom(8 * PROBES), np.int64)).mean())

    def _bits(self, batch: Batch) -> Iterator[tuple[Positions, Bytes]]:
        """For each hash: the byte and the mask of every value."""
        for positions in _positions(self.shape, batch):
            low = positions.astype(np.uint8)
            if self.shape.counting:
                yield positions >> 1, np.right_shift(np.uint8(0xF0), (low & 1) * COUNTER_BITS)
            else:
                yield positions >> 3, np.right_shift(np.uint8(0x80), low & 7)


def counted_offsets(piece: bytes, start: int) -> list[int]:
    """The offset of each counter in a piece, as often as it has been raised."""
    data = np.frombuffer(piece, np.uint8)
    counts = np.stack([data >> COUNTER_BITS, data & _FULL], axis=1).ravel()
    places = np.flatnonzero(counts)
    offsets = FIRST_BIT + 8 * start + COUNTER_BITS * np.repeat(places, counts[places])
    return list(offsets.tolist())


def many_offsets(shape: Shape, spelled: Sequence[bytes]) -> list[int]:
    """`commands.offsets_of`, faster where there are many values."""
    if len(spelled) < _FEW:
        return offsets_of(shape, spelled)
    by_value = np.stack([*_positions(shape, spelled)], axis=1).ravel()
    return list((FIRST_BIT + shape.width * by_value).tolist())


def _positions(shape: Shape, batch: Batch) -> Iterator[Positions]:
    """`hashing.positions`, a hash at a time."""
    if shape.scheme == Scheme.PYBLOOM:
        return _sliced(shape, as_text(batch))
    if shape.scheme == Scheme.INTEGER:
        return _generated(shape, _mixed(batch))
    # Digests as bytes reach numpy twice as fast as Python's integers do.
    digests = np.fromiter(map(xxh3_64_digest, as_text(batch)), "S8", len(batch))
    return _generated(shape, digests.view(">u8").astype(np.uint64))


def as_text(batch: Batch) -> Sequence[bytes]:
    return [b"%d" % number for number in batch.tolist()] if isinstance(batch, np.ndarray) else batch


def _mixed(batch: Batch) -> NDArray[np.uint64]:
    if isinstance(batch, np.ndarray):
        state = batch.astype(np.uint64)
    else:
        state = np.array([int(text) & MASK for text in batch], np.uint64)
    for shift, factor in MIXING:
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    return state


def _generated(shape: Shape, state: NDArray[np.uint64]) -> Iterator[Positions]:
    bits = np.uint64(shape.bits)
    for _ in range(shape.hashes):
        state *= np.uint64(MULTIPLIER)
        state += np.uint64(1)
        numbers = state >> np.uint64(WEAK_BITS)
        numbers -= numbers // bits * bits  # numpy vectorises this division, but not %
        yield numbers.view(np.int64)


def _sliced(shape: Shape, spelled: Sequence[bytes]) -> Iterator[Positions]:
    cut = slicing(shape)
    digests = [cut.digest(salt + value).digest() for value in spelled for salt in cut.salts]
    numbers = np.frombuffer(b"".join(digests), f"<{cut.number_code}").reshape(len(spelled), -1)
    for index in range(shape.hashes):
        within = numbers[:, index].astype(np.uint64) % np.uint64(cut.slice_bits)
        yield within.view(np.int64) + index * cut.slice_bits
