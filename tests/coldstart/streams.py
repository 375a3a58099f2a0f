"""The MONITOR stream of a simulated application, whose loads are known exactly."""

import heapq
import itertools
import random

from cachectl.coldstart.prediction import Assumptions, predict
from cachectl.traffic.history import History
from cachectl.traffic.result import Traffic
from cachectl.traffic.stream import Stream
from cachectl.traffic.tally import TrafficTally
from tests.traffic.test_stream import line, miss

LOAD_S = {"user": 0.004, "report": 0.2}


def zipf_reads(seconds, rate=600, keys=4000, seed=1):
    rng, weights = random.Random(seed), list(itertools.accumulate(1 / n for n in range(1, keys)))
    times = sorted(rng.uniform(0, seconds) for _ in range(seconds * rate))
    ids = rng.choices(range(1, keys), cum_weights=weights, k=len(times))
    return [
        (at, f"{'user' if id % 3 else 'report'}:{id}") for at, id in zip(times, ids, strict=True)
    ]


def simulate(reads, expires_at, *, shared, ttl_s=1e6):
    """Its lines, each with its time; and when each load began."""
    expires_at, loading, lines, loads = dict(expires_at), set(), [], []
    events = [(at, "read", key) for at, key in reads]
    while events:
        at, what, key = heapq.heappop(events)
        if what == "fill":
            expires_at[key] = at + ttl_s
            loading.discard(key)
            lines.append((at, line("SET", key, "v", at=at)))
        elif expires_at.get(key, 0) > at:
            lines.append((at, line("GET", key, at=at)))
        else:
            lines.append((at, miss(key, at=at)))
            if not (shared and key in loading):
                loading.add(key)
                loads.append((at, key))
                heapq.heappush(events, (at + LOAD_S[key.partition(":")[0]], "fill", key))
    return lines, loads


def predicted(lines, windows, history=None, limit=None, **assumed):
    """From the lines that lie in `windows`, each a pair of times."""
    history, seconds = history or History(), 0
    tally = TrafficTally(history=history)
    for first, last in windows:
        history.window_began_s = seconds
        stream = Stream(tally, 0, b"start", b"end", exact=True, replica=False)
        seen = (text for at, text in lines if first <= at < last)
        stream.feed(
            b"".join([line("ECHO", "start", at=first), *seen, line("ECHO", "end", at=last)])
        )
        stream.finish()
        seconds += stream.seconds
    families = tally.families(seconds)
    traffic = Traffic("exact", seconds, families, sampled=len(windows) > 1, history=history)
    return predict(traffic, Assumptions(**assumed), limit)
