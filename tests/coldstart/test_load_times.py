"""What a miss costs, in streams written by hand and in the commands that show it."""

import itertools
import statistics
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.client import Cache
from cachectl.sandbox.processes import wait_until
from cachectl.traffic.load_times import LoadHistogram, TimedLoad
from tests.support import by_pattern
from tests.test_monitoring import samples
from tests.traffic.load import Load
from tests.traffic.test_stream import analyse, line, miss


@given(st.lists(st.floats(1e-4, 5), min_size=1, max_size=50))
def test_the_median_and_the_mean(times):
    halves = LoadHistogram(), LoadHistogram()
    for place, seconds in enumerate(times):
        halves[place % 2].add(TimedLoad(seconds))
    halves[0].absorb(halves[1])
    summary = halves[0].summary()
    assert summary.median_s == pytest.approx(statistics.median_low(times), rel=0.01)
    assert summary.busy_s == pytest.approx(statistics.mean(times))


@pytest.mark.parametrize("exact", [True, False])
def test_the_costliest_leads_though_it_is_read_least(exact):
    read = miss if exact else lambda key, at: line("GET", key, at=at)
    lines = [line("GET", "flag:1", at=0.5)] * 500
    for n in range(8):
        lines += [read(f"report:{n}", at=n + 0.6), read(f"user:{n}", at=n + 0.7)]
        lines += [
            line("SET", f"user:{n}", 1, at=n + 0.702),
            line("SET", f"report:{n}", 1, at=n + 1),
        ]
    found = analyse(*lines, exact=exact)
    assert list(found) == ["report:*", "user:*", "flag:*"]
    assert [each.load_s for each in found.values()][:2] == pytest.approx([0.4, 0.002], rel=0.01)
    assert found["report:*"].loads_in_flight == pytest.approx(8 * 0.4 / 9, rel=0.01)
    assert (found["flag:*"].load_s, found["flag:*"].loads_in_flight) == (None, None)


@pytest.mark.parametrize(("fills", "options"), [(1, ()), (3, ()), (3, ("NX",))])
def test_callers_that_share_a_load_keep_one_connection_busy(fills, options):
    misses = [miss("a:1", at=1 + n / 10) for n in range(3)]
    stores = [line("SET", "a:1", 1, *options, at=1.9 + n / 10) for n in range(fills)]
    each = analyse(*misses, *stores)["a:*"]
    assert (each.load_s, each.loads_in_flight) == pytest.approx((0.9, fills / 10), rel=0.01)


def test_the_misses_of_one_mget_keep_one_connection_busy():
    keys = [f"a:{n}" for n in range(10)]
    events = b"".join(miss(key).partition(b"+")[0] for key in keys)
    stores = [line("SET", key, 1, at=1.9) for key in keys]
    each = analyse(events + line("MGET", *keys), *stores)["a:*"]
    assert (each.load_s, each.loads_in_flight) == pytest.approx((0.9, 0.1), rel=0.01)


def test_a_very_slow_load_is_timed_but_a_row_that_appears_later_is_no_load():
    quick = [x for n in range(2, 7) for x in (miss(f"a:{n}"), line("SET", f"a:{n}", 1, at=1.01))]
    late = [line("SET", key, 1, at=8) for key in ("a:1", "slow:1")]
    found = analyse(miss("a:1"), miss("slow:1"), *quick, line("SET", "b", 1, at=7), *late)
    assert found["slow:*"].load_s == pytest.approx(7, rel=0.01)
    assert found["a:*"].load_time.busy_s == pytest.approx(0.01, rel=0.01)


def test_taking_a_lock_is_no_load():
    (lock,) = analyse(miss("lock:1"), line("SET", "lock:1", 1, at=2)).values()
    assert lock.load_s is None


class Costs:
    """Every `report:*` and `user:*` misses. It times its slow loads."""

    def __init__(self, client):
        self._client, self._ids, self.times_s = client, itertools.count(), []

    def __call__(self):
        for _ in range(3):
            self._client.get(key := f"user:{next(self._ids)}")
            self._client.set(key, 1, ex=900)
        self._client.get("flag:1")
        began = time.monotonic()
        self._client.get(key := f"report:{next(self._ids)}")
        time.sleep(0.06)
        self._client.set(key, 1, ex=900)
        self.times_s.append(time.monotonic() - began)

    def could_be(self, load_s):
        return 0.06 * 0.99 <= load_s <= max(self.times_s) * 1.01


@pytest.mark.parametrize("method", ["exact", "estimated"])
def test_hitrate(server, cachectl, method):
    words = ("hitrate", "-u", server.url, "-y", "--max-load", 100, "--method", method)
    with Load(costs := Costs(server.client())):
        families = cachectl(*words, "--duration", 1, "--format", "json").json["families"]
    assert [each["pattern"] for each in families] == ["report:*", "user:*", "flag:*"]
    assert costs.could_be(families[0]["load_seconds"])
    assert 0 < families[1]["loads_in_flight"] < families[0]["loads_in_flight"] < 1.2
    assert (families[2]["load_seconds"], families[2]["loads_in_flight"]) == (None, None)


def test_the_text_top_and_the_exporter(server, cachectl):
    words = ("-u", server.url, "-y", "--max-load", 100, "--duration", 0.6)
    with Load(costs := Costs(server.client())):
        assert "Misses of report:* cost most" in cachectl("hitrate", *words).words
        metrics = samples(cachectl("hitrate", *words, "--format", "prometheus").out)
        top = {f["name"]: f for f in cachectl("top", *words, "--format", "json").json["families"]}
        assert "Family Load At once Reads/s" in cachectl("top", *words).words
    assert costs.could_be(metrics["cachectl_hitrate_load_seconds", "report:*"])
    assert costs.could_be(top["report:*"]["load_seconds"])
    assert metrics["cachectl_hitrate_loads_in_flight", "report:*"] > 0
    assert (top["report:*"]["loads_in_flight"] > 0, top["flag:*"]["load_seconds"]) == (True, None)
    assert ("cachectl_hitrate_load_seconds", "flag:*") not in metrics


@pytest.mark.parametrize("method", ["exact", "counters"])
def test_the_librarys_loads(server, cachectl, method):
    ids, times_s = itertools.count(), []
    with Cache(server.url, publish_interval=0.1, redis_timeout=5) as cache:

        def read():
            began, key = time.monotonic(), f"report:{next(ids)}"
            cache.get_or_load(key, lambda: time.sleep(0.05) or 1, 900, family="report:*")
            times_s.append(time.monotonic() - began)

        with Load(read, least_steps=5):
            wait_until(lambda: times_s and server.client().exists("cachectl:clients"), "a report")
            words = ("--method", method, "--duration", 1, "-y", "--format", "json")
            report = cachectl("hitrate", "-u", server.url, "--max-load", 100, *words).json
    assert 0.0495 <= by_pattern(report["families"])["report:*"]["load_seconds"] <= max(times_s)


def test_audit_ranks_its_findings_by_cost(server, cachectl, tmp_path):
    (tmp_path / "cachectl.toml").write_text(
        '[[families]]\npattern = "report:*"\nkind = "cache"\n'
        '[[families]]\npattern = "user:*"\nkind = "cache"\n'
        "[thresholds.low-hit-rate]\nfamily_reads = 2\n"
    )
    client = server.client()
    overwrites = Load(lambda: client.set("user:1", 1, ex=900), 0.01, least_steps=100)
    with Load(Costs(client), least_steps=15), overwrites:
        words = ("-u", server.url, "--observe", 1.5, "-y", "--max-load", 100, "--format", "json")
        findings = cachectl("audit", *words).json["findings"]
    warnings = [each for each in findings if each["severity"] == "warning"]
    costs = [each["evidence"].get("loads_in_flight", 0) for each in warnings]
    assert [each["family"] for each in warnings[:2]] == ["report:*", "user:*"]
    assert (costs == sorted(costs, reverse=True), costs[-1]) == (True, 0)
