"""How many bits and hashes a filter needs, and how it behaves as it fills."""

import math

from cachectl.errors import UsageError
from cachectl.protocol.filters.hashing import Scheme, Shape
from cachectl.units import format_size

DEFAULT_ERROR_RATE = 0.01
# A Redis string holds 512 MiB, of which the header and the description need a little.
MAX_BITS = 2**32 - 2**23
_LEAST_ERROR_RATE = 1e-9  # near this, collisions of the 64-bit hash start to count
_ROOM_TO_GROW = 1.5
_LEAST_CAPACITY = 10_000


def parse_error_rate(text: str) -> float:
    """From `0.01`, `1%` or `1e-4`."""
    number = text.strip().removesuffix("%")
    try:
        rate = float(number) / (100 if "%" in text else 1)
    except ValueError:
        rate = math.nan
    if not 0 < rate < 1:
        raise UsageError(f"'{text}' is not a rate between 0 and 1, such as 0.01 or 1%")
    if rate < _LEAST_ERROR_RATE:
        raise UsageError(f"the lowest error rate that a filter can keep is {_LEAST_ERROR_RATE:g}")
    return rate


def capacity_for(rows: int) -> int:
    return max(math.ceil(rows * _ROOM_TO_GROW), _LEAST_CAPACITY)


def shape_for(
    capacity: int, error_rate: float, kinds: str = "t", *, counting: bool = False
) -> Shape:
    bits = -capacity * math.log(error_rate) / math.log(2) ** 2
    hashes = max(round(bits / capacity * math.log(2)), 1)
    # The formula assumes a fractional k. Where rounding it costs over 0.5% of the rate, add bits.
    allowed = min(error_rate * 1.005, (1 + error_rate) / 2)
    bits = max(bits, -hashes * capacity / math.log1p(-(allowed ** (1 / hashes))))
    # Odd, so that every bit of the hash has a say in the remainder.
    scheme = Scheme.INTEGER if kinds == "i" else Scheme.TEXT
    return Shape(math.ceil(bits) | 1, hashes, scheme, counting)


def require_one_string(shape: Shape) -> None:
    if shape.bits * shape.width > MAX_BITS:
        raise UsageError(
            f"this filter needs {format_size(shape.size_bytes)}, and a Redis string holds 512 MiB",
            "Lower --capacity, raise --error-rate, or split the rows among filters with --where.",
        )
