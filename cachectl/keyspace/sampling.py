"""The error of a share that was measured on a sample."""

import math

_Z = 1.96


def wilson(share: float, count: int) -> tuple[float, float]:
    """The centre and half the width of Wilson's 95% interval."""
    scale = 1 + _Z * _Z / count
    centre = (share + _Z * _Z / (2 * count)) / scale
    half = _Z * math.sqrt(share * (1 - share) / count + _Z * _Z / (4 * count * count)) / scale
    return centre, half


def smallest_seen(weight: float) -> int:
    """A family of this many keys is in a sample of one key in `weight` 95 times out of 100."""
    return math.ceil(math.log(0.05) / math.log1p(-1 / weight)) if weight > 1 else 1
