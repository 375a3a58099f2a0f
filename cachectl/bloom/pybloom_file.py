"""The files of pybloom-live's `BloomFilter.tofile`: a header, then bits from the low end."""

import math
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from xxhash import xxh128

from cachectl.bloom.bitmap import Bitmap, Bytes
from cachectl.bloom.sizing import require_one_string
from cachectl.errors import CannotFinish, UsageError
from cachectl.protocol.filters.hashing import Scheme, Shape, slicing
from cachectl.protocol.filters.layout import Filter, Origin

_HEADER = struct.Struct("<dQQQQ")  # the error rate, slices, bits a slice, capacity, count
_MIRRORED = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
_PIECE_BYTES = 1 << 20


def shape_for(capacity: int, error_rate: float, _kinds: str = "t") -> Shape:
    """As that library sizes a filter, or it could not unite this one with its own."""
    slices = math.ceil(math.log(1 / error_rate, 2))
    slice_bits = math.ceil(capacity * -math.log(error_rate) / (slices * math.log(2) ** 2))
    return Shape(slices * slice_bits, slices, Scheme.PYBLOOM)


def depends_on_version(shape: Shape) -> bool:
    """Before version 4 that library used MD5 where it now uses xxHash, and a file does not say."""
    return slicing(shape).digest is xxh128


def require_plain_keys(kinds: str) -> None:
    if kinds not in ("i", "t", "u"):
        raise UsageError(
            "pybloom-live looks up str(value), which cannot match composite, char or bytea keys",
            "Turn the key into one text column with --query.",
        )


def _pieces(data: Bytes) -> Iterator[Bytes]:
    return (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))


def _parse_header(header: bytes, file_bytes: int) -> tuple[Shape, int, float, int] | None:
    if len(header) < _HEADER.size:
        return None
    error_rate, slices, slice_bits, capacity, count = _HEADER.unpack(header)
    if not (1e-30 < error_rate < 1 and capacity):
        return None
    shape = shape_for(capacity, error_rate)
    whole = file_bytes == _HEADER.size + shape.size_bytes and count <= capacity + 1
    if not whole or (shape.hashes, shape.bits) != (slices, slices * slice_bits):
        return None
    return shape, capacity, error_rate, count


def holds_other_data(path: Path) -> bool:
    """Whether writing there would destroy something that is not a filter."""
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
        return bool(header) and _parse_header(header, path.stat().st_size) is None
    except OSError:
        return path.exists()


def write(path: Path, built: Filter, bitmap: Bitmap) -> None:
    """The old file stays until the new one is whole."""
    shape = built.shape
    # Rows can arrive after the count, and the library will not add to a filter past its capacity.
    count = min(built.rows, built.capacity)
    fields = (built.error_rate, shape.hashes, shape.bits // shape.hashes, built.capacity, count)
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".cachectl-") as folder:
            with (unfinished := Path(folder, "filter")).open("wb") as file:
                file.write(_HEADER.pack(*fields))
                file.writelines(_MIRRORED[piece].tobytes() for piece in _pieces(bitmap.data))
            unfinished.replace(path)
    except OSError as error:
        raise CannotFinish(f"cannot write {path}: {error.strerror}") from error


def read(path: Path, kinds: str) -> tuple[Filter, Bitmap]:
    damaged = UsageError(
        f"{path} is damaged, or is not from pybloom-live's BloomFilter.tofile",
        "Files of a ScalableBloomFilter, and pickles, cannot be loaded.",
    )
    try:
        with path.open("rb") as file:
            fields = _parse_header(file.read(_HEADER.size), path.stat().st_size)
            if fields is None:
                raise damaged
            shape, capacity, error_rate, count = fields
            require_one_string(shape)
            data = np.fromfile(file, np.uint8, shape.size_bytes)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(data) != shape.size_bytes or _has_a_hole(data) or (count and not data.any()):
        raise damaged
    for piece in _pieces(data):
        piece[:] = _MIRRORED[piece]
    origin = Origin(file=path.name)
    return Filter(shape, kinds, capacity, error_rate, origin, 0, rows=count), Bitmap(shape, data)


def _has_a_hole(data: Bytes, block_bytes: int = 64) -> bool:
    """The format has no checksum, but hashing spreads bits evenly, and a bad copy leaves zeros."""
    blocks = data[: len(data) // block_bytes * block_bytes].reshape(-1, block_bytes)
    bits_set = sum(int(np.bitwise_count(piece).sum()) for piece in _pieces(data))
    # With 40 bits expected in a block, an empty one is a chance of 1 in 10**17.
    return bits_set / len(data) * block_bytes > 40 and not blocks.any(axis=1).all()
