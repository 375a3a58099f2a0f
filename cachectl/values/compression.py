"""Decompression, with a bound on what comes out."""

from collections.abc import Callable
from typing import Any

import cramjam

from cachectl.units import format_size
from cachectl.values.parsing import MOST_BYTES, Layer, OverLimit

_METHODS: dict[str, Callable[..., Any]] = {
    "zlib": cramjam.zlib.decompress,
    "gzip": cramjam.gzip.decompress,
    "zstd": cramjam.zstd.decompress,
    "LZ4": cramjam.lz4.decompress,
    "Snappy": cramjam.snappy.decompress,
    "xz": cramjam.xz.decompress,
    "bzip2": cramjam.bzip2.decompress,
    "deflate": cramjam.deflate.decompress,
    "Brotli": cramjam.brotli.decompress,
    "raw Snappy": cramjam.snappy.decompress_raw,
    "LZ4 block": cramjam.lz4.decompress_block,
    # It puts a byte of checksum before the block.
    "phpredis LZ4": lambda raw, **limit: cramjam.lz4.decompress_block(raw[1:], **limit),
}
SIGNATURES = {
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "LZ4": rb"\x04\x22\x4d\x18",
    "Snappy": rb"\xff\x06\0\0sNaPpY",
    "xz": rb"\xfd7zXZ\0",
    "bzip2": rb"BZh\d1AY&SY",
}
UNSIGNED = [name for name in _METHODS if name not in SIGNATURES]


def decompress(method: str, raw: bytes) -> Layer:
    try:
        return Layer(method, bytes(_METHODS[method](raw, max_output_size=MOST_BYTES)))
    except cramjam.OutputLimitExceededError:
        raise OverLimit(f"unpacks to over {format_size(MOST_BYTES)}") from None
    except cramjam.DecompressionError as error:
        raise ValueError("damaged") from error
