"""A value that is not cached still reaches its caller, and the cache says why."""

import itertools
import logging
import threading

import pytest
from prometheus_client import CollectorRegistry

from cachectl.client import Cache, EncodeError
from cachectl.protocol.reasons import EXPLANATIONS, Reason
from cachectl.sandbox.processes import wait_until
from tests.client.support import PATIENCE_S, Address, Origin, never, start
from tests.traffic.load import Load


def test_a_value_that_cannot_be_stored_is_returned_as_it_is(anywhere, caplog):
    cache, secret = anywhere(), Address("hunter2")
    assert all(cache.get_or_load("k:1", lambda: secret, 900, family="k:*") is secret for _ in "abc")
    found = cache.get_or_load_many(["a", "b"], lambda _: {"a": secret, "b": 1}, 900)
    assert (found, anywhere().get_or_load("b", never, 900)) == ({"a": secret, "b": 1}, 1)
    stats = cache.stats().families["k:*"]
    assert (stats.not_stored, stats.encode_errors, stats.load_errors) == ({"unstorable": 3}, 3, 0)
    (line,) = [record.message for record in caplog.records if "k:*" in record.message]
    assert all(words in line for words in ("Address would come back as dict", "PickleCodec"))
    assert "hunter2" not in caplog.text
    assert [cache.get_or_load("k:1", lambda n=n: n, 900) for n in range(3)] == [0, 1, 1]


def test_its_callers_do_not_queue_behind_each_other(open_sync):
    cache, together = open_sync(), threading.Barrier(5)
    cache.get_or_load("k", object, 900)
    reads = [
        start(cache.get_or_load, "k", lambda: [together.wait(PATIENCE_S), ...], 9) for _ in "12345"
    ]
    assert sorted(read.result()[0] for read in reads) == [*range(5)]


def test_strict_raises(anywhere):
    cache = anywhere(strict=True)
    with pytest.raises(EncodeError, match=r"does not know object.*PickleCodec"):
        cache.get_or_load("k", object, 900)
    assert cache.get_or_load("k", int, 900) == 0


def fail():
    raise KeyError


def inside_a_block(cache, _):
    with cache.invalidating("other"):
        cache.get_or_load("k", int, 900)


def by_two_functions(cache, _):
    for name in "ab":
        cache.cached("k", 900, name=name)(lambda: 1)()


SCENES = {
    "odd_id": lambda cache, _: cache.cached("k:{id}", 900)(lambda id: 1)("007"),
    "other_type": lambda cache, admin: (admin.rpush("k", 1), cache.get_or_load("k", int, 9)),
    "unreadable": lambda cache, admin: (admin.set("k", 1), cache.get_or_load("k", int, 9)),
    "other_function": by_two_functions,
    "other_shape": lambda cache, _: [cache.get_or_load("k", t, 9, type=t) for t in (int, str)],
    "other_tags": lambda cache, _: [cache.get_or_load("k", int, 9, tags=[tag]) for tag in "ab"],
    "being_written": inside_a_block,
    "evicted_meanwhile": lambda cache, admin: cache.get_or_load("k", lambda: admin.delete("k"), 9),
    "raised": lambda cache, _: start(cache.get_or_load, "k", fail, 9).exception(),
    "not_found": lambda cache, _: cache.get_or_load("k", Origin(None), 9),
}


@pytest.mark.parametrize("reason", SCENES)
def test_each_reason_is_counted_and_logged(open_sync, admin, caplog, reason):
    caplog.set_level(logging.INFO)
    cache, registry = open_sync(not_found_ttl=0, local_ttl=0), CollectorRegistry()
    SCENES[reason](cache, admin)
    assert cache.stats().total.not_stored == {reason: 1}
    assert EXPLANATIONS[reason].change in caplog.text
    registry.register(cache.collector())
    samples = (s for metric in registry.collect() for s in metric.samples)
    assert [s.labels["reason"] for s in samples if s.name.endswith("not_stored_total")] == [reason]


def test_an_outage_is_a_reason(open_sync, proxy):
    proxy.kill()
    cache = open_sync(proxy.url)
    cache.get_or_load("k", int, 900, tags=["t"])
    assert cache.stats().total.not_stored == {"redis_failed": 1}


def test_every_reason_is_explained():
    assert set(EXPLANATIONS) == set(Reason)


def test_a_usual_reason_is_a_warning_only_in_a_family_that_never_hits(open_sync, caplog):
    cache = open_sync()
    for _ in range(2):
        cache.get_or_load("healthy", int, 900, family="healthy")
    for family in ("healthy", "hopeless") * 5:
        with pytest.raises(KeyError):
            cache.get_or_load("k", fail, 900, family=family)
    assert [record.message.split()[0] for record in caplog.records] == ["hopeless"]


@pytest.mark.parametrize("method", ["exact", "counters"])
def test_hitrate_shows_it_and_advises_no_filter(server, cachectl, method):
    turns = itertools.count()
    with Cache(server.url, prefix="shop:", publish_interval=0.1, redis_timeout=20) as cache:
        report = cache.cached("report:{id}", 900)(lambda id: object())
        with Load(lambda: report(next(turns) % 50), least_steps=50):
            wait_until(lambda: server.client().exists("cachectl:clients"), "a report")
            command = ("hitrate", "-u", server.url, "-y", "--duration", "2s", "--method", method)
            words, data = cachectl(*command).words, cachectl(*command, "--format", "json").json
    (family,) = (each for each in data["families"] if each["pattern"] == "shop:report:*")
    assert [*family["not_stored"]] == ["unstorable"]
    assert "PickleCodec" in family["would_help"][0]
    assert ("(unstorable)" in words, "Bloom" in words) == (True, False)
