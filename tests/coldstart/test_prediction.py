"""Predictions from a warm cache's stream, beside a simulation of the cold one."""

import random
import tracemalloc

import pytest

from cachectl.coldstart.document import prediction_data, prediction_document
from cachectl.coldstart.key_file import worth_having
from cachectl.coldstart.limit import given_limit
from cachectl.errors import CannotFinish
from cachectl.report.model import CHART_COLUMNS, Chart
from cachectl.traffic.history import History
from tests.coldstart.streams import LOAD_S, predicted, simulate, zipf_reads
from tests.traffic.test_stream import line, miss

READS = zipf_reads(24)
# Nine in ten keys are cached.
WARM = {key: 1e6 for _, key in READS if int(key.partition(":")[2]) % 10}


def after_flushes(seconds, **how):
    """The mean loads, and seconds of loading, in each second after several real flushes."""
    moments, loads, busy_s = range(0, 25 - seconds, 2), [0] * seconds, [0] * seconds
    for flush in moments:
        reads = [(at - flush, key) for at, key in READS if 0 <= at - flush < seconds]
        for at, key in simulate(reads, {}, **how)[1]:
            loads[int(at)] += 1 / len(moments)
            busy_s[int(at)] += LOAD_S[key.partition(":")[0]] / len(moments)
    return loads, busy_s


def loads_of(prediction):
    return [each.loads_per_s for each in prediction.after_flush]


@pytest.mark.parametrize("shared", [False, True])
def test_each_second_after_a_flush(shared):
    lines, today = simulate(READS, WARM, shared=shared)
    loads, busy_s = after_flushes(5, shared=shared)
    prediction = predicted(lines, [(0, 24)], shared=shared)
    assert loads_of(prediction)[:5] == pytest.approx(loads, rel=0.04)
    in_flight = sum(each.in_flight for each in prediction.after_flush[:5])
    assert in_flight == pytest.approx(sum(busy_s), rel=0.04)
    assert prediction.today.loads_per_s == pytest.approx(len(today) / 24, rel=0.02)
    all_s = sum(LOAD_S[key.partition(":")[0]] for _, key in READS)
    assert prediction.outage.in_flight == pytest.approx(all_s / 24, rel=0.01)
    assert [each.pattern for each in prediction.families] == ["report:*", "user:*"]


@pytest.mark.parametrize("shared", [False, True])
def test_the_traffic_shows_whether_loads_are_shared(shared):
    lines, _ = simulate(READS[:900], {}, shared=shared)
    report = prediction_data(predicted(lines, [(0, 2)]))["families"][0]
    assert (report["shared_loads"], report["shared_loads_from"]) == (shared, "traffic")


def test_with_no_sign_of_it_each_caller_loads():
    reads = [(n / 1000, "report:1") for n in range(2000)] + [(0.5, "report:2")]
    prediction = predicted(simulate(sorted(reads), {"report:1": 9}, shared=True)[0], [(0, 2)])
    assert prediction.families[0].repeating_basis == "assumed"
    assert loads_of(prediction) == pytest.approx([201, 0], abs=3)


def test_keys_that_were_loaded_together_expire_together():
    rng = random.Random(1)
    lines, _ = simulate(READS, {key: rng.uniform(0, 4) for key in WARM}, shared=True, ttl_s=4)
    loads, _ = after_flushes(10, shared=True, ttl_s=4)
    assert loads[4] > loads[3]
    assert loads_of(predicted(lines, [(0, 24)]))[:10] == pytest.approx(loads, rel=0.1)


def steadily(*commands):
    """Ten times a second for 8 s, and then the mean loads a second once it has settled."""
    lines = [
        (at, make(key, at))
        for tenth in range(80)
        for place, (make, key) in enumerate(commands)
        if (at := (tenth + 0.1 + place / 10) / 10)
    ]
    prediction = predicted(lines, [(0, 8)], shared=True)
    return round(loads_of(prediction)[2]), [each.key for each in worth_having(prediction)]


def test_absent_deleted_and_written_keys():
    hit, missed = (lambda key, at: line("GET", key, at=at)), (lambda key, at: miss(key, at=at))
    store, delete = (lambda k, at: line("SET", k, 1, at=at)), (lambda k, at: line("DEL", k, at=at))
    assert steadily((hit, "a:1")) == (0, ["a:1"])
    assert steadily((store, "a:1"), (hit, "a:1")) == (0, ["a:1"])
    assert steadily((missed, "a:1")) == (10, [])
    assert steadily((delete, "a:1"), (missed, "a:1"), (store, "a:1")) == (10, ["a:1"])


def test_pauses_are_cut_out():
    lines, _ = simulate(READS, WARM, shared=False)
    prediction = predicted(lines, [(at, at + 1) for at in range(0, 24, 3)])
    loads, _ = after_flushes(5, shared=False)
    assert sum(loads_of(prediction)[:5]) == pytest.approx(sum(loads), rel=0.05)
    assert prediction.outage.loads_per_s == pytest.approx(600, rel=0.05)
    assert "The observation had pauses" in str(prediction_data(prediction)["notes"])


def test_a_sample_of_the_keys_stands_for_them_all():
    lines, _ = simulate(READS, WARM, shared=False)
    prediction = predicted(lines, [(0, 24)], History(most_bytes=700_000))
    loads, _ = after_flushes(10, shared=False)
    assert prediction.key_sample < 0.5
    assert sum(loads_of(prediction)[:10]) == pytest.approx(sum(loads), rel=0.1)
    assert worth_having(prediction)[0].key == "report:3"
    assert "scaled the sample up" in str(prediction_data(prediction)["notes"])


@pytest.mark.parametrize("length", [10, 20_000])
def test_memory_is_bounded(length):
    history = History(most_bytes=1 << 20)
    tracemalloc.start()
    for number in range(20_000):
        history.read(key := b"%d" % number + bytes(length), 0)
        history.write(key, 0)
        history.read(b"hot", number)
        history.miss(b"hot", number, 1, joins=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (peak < 1.2 * (1 << 20), history.keys[b"hot"].reads) == (True, 20_000)


def test_how_long_warming_up_takes():
    reads = [(n / 100, f"user:{n % 400}") for n in range(1000)]
    lines, _ = simulate(reads, {key: 99 for _, key in reads[1:399]}, shared=True)
    assert predicted(lines, [(0, 10)]).warm_after_s == 4
    assert predicted(lines, [(0, 4)]).warm_after_s is None


@pytest.mark.parametrize(
    ("assumed", "headline"),
    [
        (
            {"limit": given_limit(1), "load_s": 1},
            "A flush would exceed the limit of 1 load at once",
        ),
        ({"limit": given_limit(3), "load_s": 1}, "An outage would exceed the limit of 3 loads"),
        ({"limit": given_limit(99), "load_s": 1}, "would both stay within the limit of 99 loads"),
        (
            {"limit": given_limit(99)},
            "Cannot tell whether the limit of 99 loads at once would hold",
        ),
        ({}, "With Redis gone, the database would get 10 loads a second."),
    ],
)
def test_the_headline_of_a_long_observation(assumed, headline):
    lines = [(n / 10, line("GET", f"a:{n % 2}", at=n / 10)) for n in range(1200)]
    prediction = predicted(lines, [(0, 120)], shared=True, **assumed)
    blocks = prediction_document(prediction, "the server", "", []).blocks
    (chart,) = (each for each in blocks if isinstance(each, Chart))
    assert headline in blocks[0].text
    assert len(chart.values) <= CHART_COLUMNS
    assert chart.values[0] == max(loads_of(prediction)) > 0


def test_what_is_not_known_is_no_pass():
    lines = [(0.5, line("GET", key, at=0.5)) for key in ("a:1", "a:2", "lock:1")]
    unknown = predicted(lines, [(0, 1)], limit=given_limit(1))
    assert (unknown.over_limit, unknown.outage.in_flight) == (None, None)
    assert prediction_data(unknown)["left_out"] == ["lock:*"]
    assert predicted(lines, [(0, 1)], limit=given_limit(1), load_s=0.1).over_limit is False
    assert predicted(lines, [(0, 1)], limit=given_limit(1), load_s=0.6).over_limit is True
    with pytest.raises(CannotFinish, match="less than a second"):
        predicted(lines, [(0, 0.3), (0.4, 0.7)])
    with pytest.raises(CannotFinish, match="no cache key"):
        predicted(lines[2:], [(0, 1)])
