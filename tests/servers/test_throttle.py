from types import SimpleNamespace

import pytest

from cachectl.servers import throttle as module
from cachectl.servers.throttle import Throttle


@pytest.mark.parametrize(
    ("max_load", "round_trip_s", "elapsed_s"),
    [(0.25, 0, 4), (0.1, 0, 10), (1, 0, 1), (0.25, 0.005, 2)],
)
def test_rest_is_in_proportion_to_work(monkeypatch, max_load, round_trip_s, elapsed_s):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(module, "time", clock)
    throttle = Throttle(max_load, round_trip_s)
    for _ in range(100):
        with throttle.turn():
            clock.sleep(0.01)
    assert clock.now - 1 == pytest.approx(elapsed_s, rel=0.02)
