"""Picks the window for --max-rate, by trying ever wider ones on the plan's keys."""

import math
from collections.abc import Callable

from cachectl.errors import UsageError
from cachectl.keyspace.forecast import Forecast

_WIDEST_S = 30 * 86_400
_STEP = 1.08
_SIGMAS = 4.5
_ENOUGH_OBSERVED = 1000


def window_for(rate: float, outcome: Callable[[int], Forecast]) -> int:
    """Seconds, or 0 if the keys are under `rate` already. `outcome` tries a window."""
    now = outcome(0)
    # A sample's busiest second is mostly luck, so a sample is judged over a stretch of seconds.
    stretch_s = math.ceil(_ENOUGH_OBSERVED * now.weight / rate) if now.weight > 1 else 1
    if not any(_clearly_over(now, rate, seconds) for seconds in (1, stretch_s)):
        return 0
    # Keys that land at random with this mean stay under the rate in every second.
    mean = (math.sqrt(_SIGMAS**2 / 4 + rate) - _SIGMAS / 2) ** 2
    allowed = stretch_s * mean / now.weight if now.weight > 1 else rate
    seconds = stretch_s
    while seconds <= _WIDEST_S:
        after = outcome(seconds)
        if after.busiest(stretch_s) <= allowed and not _clearly_over(after, rate, 1):
            return seconds
        seconds = math.ceil(seconds * _STEP)
    raise UsageError(
        f"no window keeps these keys under {rate:g} expiries a second",
        "Allow a higher rate, or use --direction later.",
    )


def _clearly_over(forecast: Forecast, rate: float, stretch_s: int) -> bool:
    allowed = stretch_s * rate / forecast.weight
    luck = _SIGMAS * math.sqrt(allowed) + 5 if forecast.weight > 1 else 0
    return forecast.busiest(stretch_s) > allowed + luck
