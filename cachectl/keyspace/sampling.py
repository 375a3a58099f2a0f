"""The error of a share that was measured on a sample."""

import math

_Z = 1.96


def wilson(share: float, count: int) -> tuple[float, float]:
    """The centre and half the width of Wilson's 95% interval."""
    scale = 1 + _Z * _Z / count
    centre = (share + _Z * _Z / (2 * count)) / scale
    half = _Z * math.sqrt(share * (1 - share) / count + _Z * _Z / (4 * count * count)) / scale
    return centre, half
