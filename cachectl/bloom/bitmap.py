"""A filter's bits in this process, packed as Redis packs them."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from cachectl.bloom.hashing import MULTIPLIER, WEAK_BITS, slicing
from cachectl.bloom.sizing import Scheme, Shape

Bytes = NDArray[np.uint8]

_CHUNK = 16_384  # values at a time, so that the working arrays stay in the CPU's cache
PROBES = 100_000


class Bitmap:
    def __init__(self, shape: Shape, data: Bytes | None = None) -> None:
        self.shape = shape
        self.data: Bytes = np.zeros(shape.size_bytes, np.uint8) if data is None else data

    def add(self, spelled: Sequence[bytes]) -> None:
        data = self.data
        for start in range(0, len(spelled), _CHUNK):
            for places, masks in self._bits(spelled[start : start + _CHUNK]):
                # Of several writes to one byte only the last lands, so the others are repeated.
                # That is far quicker than np.bitwise_or.at.
                while len(places):
                    data[places] = data.take(places) | masks
                    lost = np.flatnonzero(data.take(places) & masks == 0)
                    places, masks = places[lost], masks[lost]

    def contains(self, spelled: Sequence[bytes]) -> NDArray[np.bool_]:
        found = np.ones(len(spelled), np.bool_)
        for start in range(0, len(spelled), _CHUNK):
            for places, masks in self._bits(spelled[start : start + _CHUNK]):
                found[start : start + _CHUNK] &= self.data.take(places) & masks != 0
        return found

    def measure_error_rate(self) -> float:
        """The share of strangers that it lets through. No key holds 0xFF, which UTF-8 lacks."""
        salt = b"\xff" + os.urandom(4)
        return float(self.contains([b"%b%d" % (salt, n) for n in range(PROBES)]).mean())

    def _bits(self, spelled: Sequence[bytes]) -> Iterator[tuple[NDArray[np.int64], Bytes]]:
        """For each hash: the byte and the mask of every value."""
        native = self.shape.scheme == Scheme.NATIVE
        for positions in self._native(spelled) if native else self._sliced(spelled):
            masks = np.right_shift(np.uint8(0x80), positions.astype(np.uint8) & 7)
            yield (positions >> 3).view(np.int64), masks

    def _native(self, spelled: Sequence[bytes]) -> Iterator[NDArray[np.uint64]]:
        state = np.fromiter(map(xxh3_64_intdigest, spelled), np.uint64, len(spelled))
        bits = np.uint64(self.shape.bits)
        for _ in range(self.shape.hashes):
            state *= np.uint64(MULTIPLIER)
            state += np.uint64(1)
            numbers = state >> np.uint64(WEAK_BITS)
            numbers -= numbers // bits * bits  # numpy vectorises this division, but not %
            yield numbers

    def _sliced(self, spelled: Sequence[bytes]) -> Iterator[NDArray[np.uint64]]:
        cut = slicing(self.shape)
        digests = [cut.digest(salt + value).digest() for value in spelled for salt in cut.salts]
        numbers = np.frombuffer(b"".join(digests), f"<{cut.number_code}").reshape(len(spelled), -1)
        for index in range(self.shape.hashes):
            column = numbers[:, index].astype(np.uint64)
            yield column % np.uint64(cut.slice_bits) + np.uint64(index * cut.slice_bits)
