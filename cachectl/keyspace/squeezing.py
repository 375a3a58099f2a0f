"""`shapes.squeeze` for a whole batch, in arrays. It gives the same names in under half the time."""

import numpy as np
from numpy.typing import NDArray

from cachectl.keynames.shapes import shortened, squeeze
from cachectl.keynames.words import ID
from cachectl.keyspace.forecast import Integers

_FEWEST = 100  # below this, the arrays cost more than they save
_UUID_GROUPS = (4, 4, 4, 12)


def squeeze_many(names: list[bytes]) -> list[bytes]:
    if len(names) < _FEWEST:
        return squeeze(names)
    text = np.frombuffer(bytearray(b"\n".join([b"", *shortened(names), b""])), np.uint8)
    if (spans := _ids(text)) is None:
        return squeeze(names)
    starts, ends = spans
    text[starts] = ID[0]
    edges = np.concatenate([[0], np.column_stack([starts + 1, ends]).ravel(), [len(text)]])
    kept = np.repeat(np.arange(len(edges) - 1) % 2 == 0, np.diff(edges))
    squeezed = text[kept].tobytes().split(b"\n")[1:-1]
    return squeezed if len(squeezed) == len(names) else squeeze(names)


def _runs(member: NDArray[np.bool_]) -> tuple[Integers, Integers]:
    edges = np.flatnonzero(member[1:] != member[:-1]) + 1
    return edges[::2], edges[1::2]


def _ids(text: NDArray[np.uint8]) -> tuple[Integers, Integers] | None:
    """Each is the end of a run of hex digits, or starts there. None if a uuid runs into another."""
    digits = text - ord("0") < 10
    hexes = digits | (text - ord("a") < 6)
    first, ends = _runs(hexes)
    long_enough = ends - first >= 3
    first, ends = first[long_enough], ends[long_enough]
    lengths, number_starts = ends - first, _runs(digits)[0]
    starts = ends.copy()  # so far, none
    numbered = np.flatnonzero(digits[ends - 1] & digits[ends - 2] & digits[ends - 3])
    starts[numbered] = number_starts[np.searchsorted(number_starts, ends[numbered]) - 1]
    digests = np.minimum(lengths // 8 * 8, 128) * (lengths >= 16)
    starts = np.minimum(starts, ends - digests)

    uuids = np.flatnonzero(((lengths >= 8) & (starts >= ends - 8))[:-4])
    for step, size in enumerate(_UUID_GROUPS, 1):
        before, group = ends[uuids + step - 1], uuids + step
        fits = lengths[group] == size if step < 4 else lengths[group] >= size
        uuids = uuids[fits & (first[group] == before + 1) & (text[before] == ord("-"))]
    if (lengths[uuids + 4] > 12).any() or (np.diff(uuids) <= 4).any():
        return None
    starts[uuids], ends[uuids] = ends[uuids] - 8, ends[uuids + 4]
    for step in range(1, 5):
        starts[uuids + step] = ends[uuids + step]
    found = starts < ends
    return starts[found], ends[found]
