import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.rejitter.spread import Spread

NOW_MS = 1_800_000_000_000
NAMES = [b"product:%d" % number for number in range(200_000)]
DIRECTIONS = st.sampled_from(["later", "earlier", "both"])
SPREADS = st.builds(Spread, DIRECTIONS, share=st.floats(0.001, 1)) | st.builds(
    Spread, DIRECTIONS, seconds=st.floats(1, 1e7)
)


def move(spread, deadlines_ms, now_ms=NOW_MS):
    return spread.targets(spread.hashes(NAMES[: len(deadlines_ms)]), deadlines_ms, now_ms)


@given(SPREADS, st.integers(1, 10**10), st.floats(0, 1))
def test_a_move_stays_in_its_window_and_is_never_repeated(spread, ttl_ms, elapsed):
    old = np.full(300, NOW_MS + ttl_ms)
    new = move(spread, old)
    window = spread.seconds * 1000 if spread.seconds else spread.share * ttl_ms
    back = window * {"later": 0, "both": 0.5, "earlier": 1}[spread.direction]
    assert (new - old >= -back).all()
    assert (new - old <= window - back + 1).all()
    assert (new - NOW_MS >= min(ttl_ms, max(10_000, ttl_ms // 10))).all()
    later_ms = NOW_MS + int((new.min() - NOW_MS) * elapsed)
    assert (move(spread, new, later_ms) == new).all()


@pytest.mark.parametrize(
    ("spread", "window_s"),
    [
        (Spread(), 540),
        (Spread(seconds=600), 600),
        (Spread("earlier", seconds=600), 600),
        (Spread("both", seconds=700), 700),
    ],
)
def test_the_whole_window_is_used_evenly(spread, window_s):
    seconds = move(spread, np.full(len(NAMES), NOW_MS + 3_600_000)) // 1000
    counts = np.bincount(seconds - seconds.min())
    assert len(counts) == pytest.approx(window_s, abs=1)
    assert counts.max() <= 1.3 * len(NAMES) / window_s


def test_a_wider_window_spreads_keys_again():
    narrow = move(Spread(seconds=60), np.full(60_000, NOW_MS + 3_600_000))
    _, counts = np.unique(move(Spread(seconds=600), narrow) // 1000, return_counts=True)
    assert counts.max() < 150
