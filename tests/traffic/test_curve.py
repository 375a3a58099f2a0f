"""`size --observe`, and audit's use of its curve."""

import datetime
import itertools
import math
import random
import signal
import time
from collections import OrderedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.sandbox.processes import wait_until
from cachectl.traffic import tap
from cachectl.traffic.curve.ghosts import GhostTier, Lfu
from cachectl.traffic.curve.result import FACTORS, Curve, Point
from tests.support import calls, fill, finish, numbered, spawn
from tests.traffic.load import Load

SETTING = "notify-keyspace-events"
# Uniform reads, whose hit rate is the share of the keys that fit, whatever the policy.
# A full server refuses a write now and then, when its sample finds no key to evict.
READ = """
for i = 1, #ARGV do
  if not redis.call('GET', ARGV[i])
  then redis.pcall('SET', ARGV[i], string.rep('v', 7000), 'EX', 9000) end
end
"""


def by_factor(report):
    return {point["factor"]: point for point in report["curve"]}


@pytest.fixture(autouse=True)
def the_buffer_of_a_larger_server(monkeypatch):
    """On 16 MB, one burst of notifications is enough for the watchdog to cut the observer off."""
    monkeypatch.setattr(tap, "_BUFFER_SHARE", 0.03)


@pytest.fixture
def size(cachectl):
    def run(server, seconds, *options):
        words = ("-u", server.url, "--observe", seconds, "--max-load", 100, "--format", "json")
        return cachectl("size", *words, *options).json

    return run


class Reads:
    """Keeps to a rate by the clock: after a slow turn, the next one sends more."""

    def __init__(self, client, keys, per_s):
        self._client, self._keys, self._per_s = client, keys, per_s
        self._rng, self._sent_until = random.Random(1), None

    def send(self, scripts):
        with self._client.pipeline(transaction=False) as pipe:
            for _ in range(scripts):
                pipe.eval(READ, 0, *(f"item:{self._rng.randrange(self._keys)}" for _ in range(10)))
            pipe.execute()

    def __call__(self):
        now, script_s = time.monotonic(), 10 / self._per_s
        self._sent_until = self._sent_until or now
        due = min(int((now - self._sent_until) / script_s), 15)  # in bursts of bounded size
        self._sent_until += due * script_s
        self.send(due)


def thrashing(sandbox, keys, policy="allkeys-lru", db=0, per_s=900):
    """A full server, how many keys it holds, and the traffic that keeps it evicting."""
    server = sandbox.redis("maxmemory 16mb", f"maxmemory-policy {policy}")
    client = server.client(db=db)
    reads = Reads(client, keys, per_s)
    for _ in range(30):
        reads.send(50)
    return server, client.dbsize(), Load(reads, 0.005)


@given(st.lists(st.integers(0, 12), max_size=200), st.integers(1, 5), st.integers(1, 5))
def test_ghosts_are_the_rest_of_a_larger_lru_cache(keys, small, extra):
    real, larger, tier = OrderedDict(), OrderedDict(), GhostTier(extra, None, random.Random(0))
    for key in keys:
        assert (key in real or tier.missed(key, 0) == 1) == (key in larger)
        for held in (real, larger):
            held[key] = held.pop(key, None)
        if len(real) > small:
            tier.evicted(real.popitem(last=False)[0], 1, math.inf, 0)
        if len(larger) > small + extra:
            larger.popitem(last=False)


def test_a_ghost_expires_and_under_lfu_one_that_was_read_stays():
    tier = GhostTier(100, Lfu(), random.Random(0))
    tier.evicted(1, 1, 5, 0)
    tier.evicted(2, 1, math.inf, 0)
    assert (tier.missed(1, 6), tier.missed(2, 6)) == (0, 1)
    for key in range(2, 1000):
        tier.evicted(key, 1, math.inf, 6)
    assert (tier.missed(2, 7), len(tier)) == (1, 99)


@pytest.mark.parametrize(
    ("rates", "knee", "buy"),
    [
        ([0.5, 0.6, 0.7, 0.8, 0.9, 0.9, 0.9, 0.9], 1.5, 1.5),
        ([0.5, 0.6, 0.7, 0.8, 0.9, None, None, None], None, 1.5),
        ([0.9] * 8, 0.5, 1),
        ([0.5, 0.6, 0.7, *[None] * 5], None, None),
        ([0.97, 0.975, 0.98, 0.984, 0.987, 0.992, 0.992, 0.992], 2, 2),
    ],
)
def test_the_knee(rates, knee, buy):
    points = tuple(Point(factor, 1, rate) for factor, rate in zip(FACTORS, rates, strict=True))
    curve = Curve(points, datetime.datetime.now(), 1, 1)
    assert (curve.knee and curve.knee.factor, curve.worth_buying and curve.worth_buying.factor) == (
        knee,
        buy,
    )


@pytest.mark.parametrize(("policy", "db"), [("allkeys-lru", 0), ("volatile-lfu", 3)])
def test_it_predicts_a_known_curve_with_no_monitor(sandbox, size, policy, db):
    server, stored, load = thrashing(sandbox, 6000, policy, db)
    held = stored / 6000
    server.client().set("a:1", 1)
    per_factor = held * 16 / (16 - 1.2)  # the server itself takes the rest
    settled = calls(server.client(), "eval") + 250
    with load:
        wait_until(lambda: calls(server.client(), "eval") > settled, "the cache to settle")
        curve = by_factor(size(server, 14, "-y"))
    for factor in (0.5, 1, 1.5, 2):
        point, expected = curve[factor], held + (factor - 1) * per_factor
        assert point["maxmemory_bytes"] == factor * (16 << 20)
        if point["hit_rate"] is None:  # a slow machine makes too few reads
            assert factor != 1
            assert point["needs_seconds"] > 14
        else:
            assert point["hit_rate"] == pytest.approx(expected, abs=0.04)
            assert point["low"] <= point["hit_rate"] <= point["high"]
    client = server.client()
    assert (calls(client, "monitor"), client.config_get(SETTING)[SETTING]) == (0, "")


def test_a_short_window_says_how_long_it_must_be(sandbox, size, cachectl):
    server, _, load = thrashing(sandbox, 20_000, per_s=450)
    with load:
        point = by_factor(size(server, 1, "-y"))[2]
        assert (point["hit_rate"], point["needs_seconds"] > 4) == (None, True)
        assert "observe for about" in point["reason"]
        assert "consent" in by_factor(size(server, 1))[2]["reason"]


def test_a_server_with_room_gains_nothing(server, size, cachectl):
    client, turns = server.client(), itertools.count()
    client.config_set("maxmemory", "100mb")
    fill(client, numbered("a:%d", 900))
    assert "only 0 reads" in by_factor(size(server, 0.3, "-y"))[1]["reason"]
    with Load(lambda: client.mget([f"a:{next(turns) % 1000}" for _ in range(10)])):
        report = size(server, 1.5, "-y")
        page = cachectl("size", "-u", server.url, "--observe", 1, "-y", "--format", "html").out
    assert [p["hit_rate"] for p in report["curve"]] == pytest.approx([0.9] * 8, abs=0.02)
    assert (report["knee"]["factor"], "<svg" in page) == (0.5, True)


@pytest.mark.parametrize(
    ("keys", "per_s", "raised"), [(2900, 3000, True), (10**9, 400, False)], ids=["helps", "no use"]
)
def test_audit_advises_by_the_curve(sandbox, cachectl, keys, per_s, raised):
    server, _, load = thrashing(sandbox, keys, per_s=per_s)
    with load:
        words = ("-u", server.url, "--observe", 10, "--max-load", 100, "-y", "--format", "json")
        report = cachectl("audit", *words).json
    (finding,) = (each for each in report["findings"] if each["rule"] == "eviction-velocity")
    assert "the hit rate would go from" in finding["message"], by_factor(report)[1.25]["reason"]
    assert ("CONFIG SET maxmemory" in finding["fix"]) == raised, report["curve"]
    assert server.client().config_get(SETTING)[SETTING] == ""


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT])
def test_the_flags_go_however_it_ends(server, blow):
    client = server.client()
    client.set("a:1", 1)
    process = spawn("size", "-u", server.url, "--observe", "1h", "-y")
    wait_until(lambda: set(client.config_get(SETTING)[SETTING]) == set("Eme"), "the flags")
    process.send_signal(blow)
    wait_until(lambda: not client.config_get(SETTING)[SETTING], "the clean-up")
    if blow != signal.SIGINT:
        process.kill()
    assert blow != signal.SIGINT or "Hit rate against memory" in finish(process).out
