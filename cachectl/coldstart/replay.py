"""Replays one family's observed reads against a cache that was emptied as they began."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cachectl.traffic.history import MOST_FOLLOWERS, KeyHistory
from cachectl.traffic.load_times import LoadTime


@dataclass(frozen=True)
class Replay:
    """Each list has a figure for each second."""

    loads: list[float]
    in_flight: list[float]  # zeros, with no load time


def replay(
    keys: Iterable[KeyHistory], observed_s: float, time: LoadTime | None, repeating: float
) -> Replay:
    """`repeating` is the share of callers that load a key while another is already loading it."""
    seconds = int(observed_s)
    result = Replay([0.0] * seconds, [0.0] * seconds)
    load_s, busy_s = (time.median_s, time.busy_s) if time else (0, 0)
    for known in keys:
        for at_s, loads in _loads_of(known, observed_s, load_s, repeating):
            second, end_s = max(int(at_s), 0), at_s + busy_s
            if second < seconds:
                result.loads[second] += loads * known.weight
            while second < min(end_s, seconds):
                overlap_s = min(end_s, second + 1) - max(at_s, second)
                result.in_flight[second] += loads * known.weight * overlap_s
                second += 1
    return result


def _loads_of(
    known: KeyHistory, observed_s: float, load_s: float, repeating: float
) -> Iterator[tuple[float, float]]:
    """When they begin, and how many."""
    if known.first_read_s is not None:
        yield known.first_read_s, 1
        # If its first read really missed, those that followed are among the joins.
        if repeating and not known.missed_first:
            for after_s, reads in _reads_during_first_load(known, observed_s, load_s):
                yield known.first_read_s + after_s, reads * repeating
    if known.reloads:
        yield from ((at_s, known.reloads.each) for at_s in known.reloads.times_s)
    if known.joins:
        # Nobody can wait for a value that is never stored.
        loads = known.joins.each * (repeating if known.written else 1)
        yield from ((at_s, loads) for at_s in known.joins.times_s)


def _reads_during_first_load(
    known: KeyHistory, observed_s: float, load_s: float
) -> Iterator[tuple[float, float]]:
    followers_s = sorted(known.followers_s or ())
    during = bisect.bisect_left(followers_s, load_s)
    yield from ((after_s, 1) for after_s in followers_s[:during])
    if during == MOST_FOLLOWERS:  # the rest were not kept, and come at the key's mean rate
        last_s = followers_s[-1]
        left_s = max(observed_s - (known.first_read_s or 0) - last_s, load_s - last_s)
        reads = (known.reads - 1 - during) * (load_s - last_s) / left_s
        for step in range(MOST_FOLLOWERS):
            yield last_s + (load_s - last_s) * step / MOST_FOLLOWERS, reads / MOST_FOLLOWERS
