import numpy as np
import pytest

from cachectl.keyspace.forecast import HORIZON_S, Cliff, ExpiryCounter


def forecast(*deadlines_s, weight=1):
    counter = ExpiryCounter(0)
    counter.add((np.concatenate(deadlines_s) * 1000).astype(np.int64))
    return counter.forecast(weight)


def uniform(count, start_s, end_s):
    return np.random.default_rng(1).uniform(start_s, end_s, count)


def test_a_cliff_stands_out_of_steady_traffic():
    found = forecast(uniform(1_000_000, 0, 3600), np.full(60_000, 1800.5)).cliffs(500, 4)
    assert [(cliff.start_s, cliff.end_s) for cliff in found] == [(1800, 1800)]
    assert found[0].keys == pytest.approx(60_278, abs=60)


def test_a_warm_up_that_took_a_minute_is_one_cliff():
    (cliff,) = forecast(uniform(600_000, 3600, 3660)).cliffs(500, 4)
    assert cliff == Cliff(3600, 3659, 600_000, cliff.peak_per_s)


@pytest.mark.parametrize(
    "deadlines",
    [
        uniform(1_000_000, 0, 300),  # steady writes with one TTL
        uniform(100_000, 0, 10),
        uniform(20_000, 0, 2),
        uniform(2_000_000, 3600, 4140),  # a warm-up with 15% jitter
        uniform(200_000, 86_400, 87_000),
        np.full(100, 60.0),
    ],
)
def test_healthy_shapes_have_no_cliff(deadlines):
    assert forecast(deadlines).cliffs(500, 4) == []


def test_a_thin_sample_invents_no_cliff():
    assert forecast(uniform(250_000, 0, 86_400 * 7), weight=400).cliffs(500, 4) == []


def test_spans_count_every_key_once():
    result = forecast(uniform(50_000, 0, 1e6), np.full(7, HORIZON_S + 5.0))
    assert sum(span.keys for span in result.log_spans(64)) == 50_000
    assert result.observed_later == 7
