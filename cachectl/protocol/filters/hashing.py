"""Which bits a value sets. `bitmap` does the same for many values at once."""

import hashlib
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any

from xxhash import xxh3_64_intdigest, xxh128

MULTIPLIER = 6364136223846793005  # Knuth's, for a generator modulo 2**64
WEAK_BITS = 16  # such a generator's low bits repeat soon
MASK = 2**64 - 1
COUNTER_BITS = 4
# SplitMix64's finaliser: for each round, a shift to XOR in and a factor.
MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


class Scheme(IntEnum):
    TEXT = 1
    INTEGER = 2  # for one integer column, whose keys then never become Python objects
    PYBLOOM = 3


@dataclass(frozen=True)
class Shape:
    """All that decides which bits a value sets."""

    bits: int
    hashes: int
    scheme: Scheme = Scheme.TEXT
    counting: bool = False  # then each of its `bits` is a counter

    @property
    def width(self) -> int:
        return COUNTER_BITS if self.counting else 1

    @property
    def size_bytes(self) -> int:
        return (self.bits * self.width + 7) // 8

    def error_rate_at(self, entries: float) -> float:
        return (-math.expm1(-self.hashes * entries / self.bits)) ** self.hashes

    def error_rate_with(self, bits_set: int) -> float:
        return (bits_set / self.bits) ** self.hashes


@dataclass(frozen=True)
class Slicing:
    """pybloom-live gives each hash a slice of the bits, and cuts salted digests into numbers."""

    slice_bits: int
    number_code: str  # for struct and numpy alike
    digest: Callable[[bytes], Any]
    salts: tuple[bytes, ...]


@lru_cache(maxsize=64)
def slicing(shape: Shape) -> Slicing:
    slice_bits = shape.bits // shape.hashes
    code = "H" if slice_bits < 2**15 else "I" if slice_bits < 2**31 else "Q"
    needed = shape.hashes * struct.calcsize(code)
    choices: list[Any] = [xxh128, hashlib.sha1, hashlib.sha256, hashlib.sha384, hashlib.sha512]
    digest = next((each for each in choices if each().digest_size >= needed), choices[-1])
    rounds = -(-needed // digest().digest_size)
    salts = tuple(digest(struct.pack("<I", number)).digest() for number in range(rounds))
    return Slicing(slice_bits, code, digest, salts)


def positions(shape: Shape, spelled: bytes) -> list[int]:
    if shape.scheme == Scheme.PYBLOOM:
        cut = slicing(shape)
        digests = b"".join(cut.digest(salt + spelled).digest() for salt in cut.salts)
        numbers = struct.unpack_from(f"<{shape.hashes}{cut.number_code}", digests)
        return [i * cut.slice_bits + number % cut.slice_bits for i, number in enumerate(numbers)]
    if shape.scheme == Scheme.INTEGER:
        state = int(spelled) & MASK
        for shift, factor in MIXING:
            state = ((state ^ state >> shift) * factor) & MASK
    else:
        state = xxh3_64_intdigest(spelled)
    bits, found = shape.bits, []
    for _ in range(shape.hashes):
        state = (state * MULTIPLIER + 1) & MASK
        found.append((state >> WEAK_BITS) % bits)
    return found


def bit_tester(shape: Shape, data: bytearray) -> Callable[[Any], bool]:
    """Whether a value has a clear bit in `data`: `positions`, stopping at the first.

    The value is spelled, or is the `int` of an integer column or the `str` of a text one.
    """
    bits, rounds, integers = shape.bits, range(shape.hashes), shape.scheme == Scheme.INTEGER
    (shift_1, factor_1), (shift_2, factor_2), (shift_3, _) = MIXING

    def lacks(value: Any) -> bool:
        if integers:
            state = int(value) & MASK
            state = ((state ^ state >> shift_1) * factor_1) & MASK
            state = ((state ^ state >> shift_2) * factor_2) & MASK
            state ^= state >> shift_3
        else:
            state = xxh3_64_intdigest(_as_bytes(value))
        for _ in rounds:
            state = (state * MULTIPLIER + 1) & MASK
            position = (state >> WEAK_BITS) % bits
            if not data[position >> 3] & 0x80 >> (position & 7):
                return True
        return False

    def lacks_slices(value: Any) -> bool:
        return not all(
            data[at >> 3] & 0x80 >> (at & 7) for at in positions(shape, _as_bytes(value))
        )

    return lacks_slices if shape.scheme == Scheme.PYBLOOM else lacks


def _as_bytes(value: bytes | str | int) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()
