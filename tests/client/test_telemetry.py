"""Statistics, their Prometheus form and the published report."""

import itertools

import pytest
from prometheus_client import CollectorRegistry

from cachectl.client.published import parse_report
from cachectl.client.telemetry import MAX_FAMILIES, Telemetry
from cachectl.protocol.names import CLIENTS_KEY
from cachectl.sandbox.processes import wait_until
from tests.client.support import Origin, never


def test_reads_are_counted_by_family_and_tier(open_sync):
    open_sync().get_or_load("user:1", Origin(), 300)
    cache = open_sync(local_ttl=60)
    for key in ("user:1", "user:1", "user:1", "user:2"):
        cache.get_or_load(key, Origin(), 300, family="user:*")
    with pytest.raises(KeyError):
        cache.get_or_load("order:1", Origin(KeyError()), 300, family="orders")
    users, orders = cache.stats().families["user:*"], cache.stats().families["orders"]
    assert (users.local_hits, users.redis_hits, users.misses, users.loads) == (2, 1, 1, 1)
    assert (users.hit_rate, orders.misses, orders.load_errors) == (0.75, 1, 1)

    registry = CollectorRegistry()
    registry.register(cache.collector())

    def sample(name, **labels):
        return registry.get_sample_value(f"cachectl_client_{name}", labels)

    assert sample("hits_total", family="user:*", tier="local") == 2
    assert sample("load_errors_total", family="orders") == 1
    assert sample("redis_seconds_count", family="user:*") == 2
    assert sample("decode_seconds_bucket", family="user:*", le="+Inf") == 1
    assert sample("load_seconds_sum", family="user:*") > 0
    assert (sample("bus_connected"), sample("local_entries")) == (1, 2)


def test_families_name_no_users_text():
    telemetry = Telemetry()
    for key in ("annsmith:inbox", "search:divorce:2", "reset:bob@example.com", "secret words"):
        for _ in range(50):
            telemetry.family_for(key, None)
    assert set(telemetry.families) == {"*"}
    for name in itertools.permutations("anne"):
        telemetry.family_for(f"user:{''.join(name)}:inbox", None)
        telemetry.family_for(f"user:{''.join(name)}:drafts", None)
    assert set(telemetry.families) == {"user:*", "*"}


def test_a_shape_that_many_keys_share_gets_its_own_family():
    telemetry = Telemetry()
    patterns = [telemetry.family_for(f"user:{n}:profile", None).pattern for n in range(30)]
    assert (patterns[0], patterns[-1]) == ("*", "user:*:profile")


def test_the_number_of_families_is_bounded():
    telemetry = Telemetry()
    for n in range(1000):
        telemetry.family_for("k", f"family{n}").misses += 1
    assert len(telemetry.families) == MAX_FAMILIES
    assert sum(family.misses for family in telemetry.families.values()) == 1000


def test_a_process_publishes_an_expiring_report_until_it_closes(open_cache, admin):
    cache = open_cache(publish_interval=0.2, beta=1.5)
    cache.get_or_load("user:alice", lambda: "private", 300)
    cache.get_or_load("user:alice", never, 300)
    seen = {}

    def published():
        for key in admin.zrange(CLIENTS_KEY, 0, -1):
            seen.update(raw=admin.get(key), lives=(admin.pttl(key), admin.pttl(CLIENTS_KEY)))
        return seen.get("raw") and parse_report(seen["raw"]).stats.total.hits == 1

    wait_until(published, "a report")
    report = parse_report(seen["raw"])
    assert (report.settings.beta, report.stats.families["*"].misses) == (1.5, 1)
    assert -1 not in seen["lives"]
    assert b"alice" not in seen["raw"]
    assert b"private" not in seen["raw"]
    assert parse_report(seen["raw"].replace(b'"v":1', b'"v":2')) is None
    cache.close()
    assert admin.keys() == [b"user:alice"]
