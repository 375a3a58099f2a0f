"""Why keys miss."""

import contextlib
import itertools

import hiredis
import pytest
import redis

from cachectl.client import Cache
from cachectl.traffic import departures
from cachectl.traffic.departures import Departures
from cachectl.traffic.stream import Stream
from cachectl.traffic.tally import TrafficTally
from tests.support import by_pattern, fill, numbered
from tests.traffic.load import Load
from tests.traffic.test_stream import line, miss

SETTING = "notify-keyspace-events"


def event(name, key):
    return hiredis.pack_command(("message", f"__keyevent@0__:{name}", key))


def causes(*lines):
    tally = TrafficTally((), Departures())
    stream = Stream(tally, 0, b"start", b"end", exact=True, replica=False)
    stream.feed(b"".join([line("ECHO", "start", at=0), *lines]))
    (family,) = tally.families(1)
    return {cause: count for cause, count in family.miss_causes.items() if count}


def test_a_miss_has_the_cause_of_the_keys_last_departure():
    assert causes(event("expired", "a:1"), miss("a:1"), miss("a:1"), miss("a:2")) == {
        "expired": 2,
        "never_seen": 1,
    }
    assert causes(event("evicted", "a:1"), line("DEL", "a:1"), miss("a:1")) == {"invalidated": 1}
    assert causes(
        line("DEL", "a:1"), line("SET", "a:1", 1), event("evicted", "a:1"), miss("a:1")
    ) == {"evicted": 1}
    assert causes(line("GETDEL", "a:1"), miss("a:1", "MGET", "a:1", "a:2")) == {"invalidated": 1}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["FLUSHDB"], "invalidated"),
        (["EXPIRE", "a:1", 0], "invalidated"),
        (["pexpire", "a:1", -5], "invalidated"),
        (["PEXPIREAT", "a:1", 1], "invalidated"),
        (["RENAME", "a:1", "a:2"], "invalidated"),
        (["HDEL", "a:1", "field"], "invalidated"),
        (["EXPIRE", "a:1", 5], "never_seen"),
        (["EXPIREAT", "a:1", 10**11], "never_seen"),
    ],
)
def test_other_ways_to_remove_a_key(command, cause):
    assert causes(line("SET", "a:1", 1), line(*command), miss("a:1")) == {cause: 1}


def test_old_departures_are_forgotten(monkeypatch):
    monkeypatch.setattr(departures, "_GENERATION", 2)
    gone = [event("evicted", f"a:{n}") for n in range(5)]
    assert causes(*gone, miss("a:0"), miss("a:4")) == {"never_seen": 1, "evicted": 1}


def test_each_cause_and_its_advice(sandbox, cachectl):
    server = sandbox.redis("maxmemory-policy volatile-lru", f"{SETTING} Kg")
    client, turns = server.client(), itertools.count()
    fill(client, numbered("edited:%d", 5))
    # MONITOR is cut off when its buffer reaches a share of maxmemory, and misses evictions then.
    client.setrange("ballast", 100 << 20, "v")
    client.config_set("maxmemory", client.info()["used_memory"] + 800_000)

    def step():
        turn = next(turns)
        client.delete(f"edited:{turn % 5}")
        for key in (f"edited:{turn % 5}", f"new:{turn}"):
            if client.get(key) is None:
                client.set(key, 1)
        big = [f"big:{number % 1000}" for number in range(15 * turn, 15 * turn + 15)]
        with client.pipeline(transaction=False) as fills:
            for key, value in zip(big, client.mget(big), strict=True):
                if value is None:
                    fills.set(key, "v" * 1000, ex=900)
            fills.execute()
        client.get(f"ghost:{turn}")

    def brief():
        if client.get("brief:1") is None:
            client.pipeline().set("brief:1", 1).pexpire("brief:1", 1).execute()

    def unless_full(action):
        with contextlib.suppress(redis.OutOfMemoryError):  # a large reply can take all the room
            action()

    words = ("hitrate", "-u", server.url, "--duration", 1, "--max-load", 100, "-y")
    # Six passes over `big:*`. Only the first can miss keys that left before the window opened.
    with (
        Load(lambda: unless_full(step), least_steps=400),
        Load(lambda: unless_full(brief), 0.01, least_steps=50),
    ):
        report = by_pattern(cachectl(*words, "--format", "json").json["families"])
    with Load(lambda: unless_full(step)):
        text = cachectl(*words).words
    for family, cause, advice in [
        ("brief:*", "expired", "longer TTL"),
        ("big:*", "evicted", "add memory"),
        ("edited:*", "invalidated", "delete a key only"),
        ("ghost:*", "never_seen", "Bloom filter"),
        ("new:*", "never_seen", "were new"),
    ]:
        found = report[family]
        assert sum(found["miss_causes"].values()) == found["misses"]
        assert max(found["miss_causes"], key=found["miss_causes"].get) == cause, found
        assert advice in found["would_help"][0]
    assert "Why they miss" in text
    assert set(client.config_get(SETTING)[SETTING]) == set("Kg")


def test_the_librarys_evictions_and_tags(server, cachectl):
    with Cache(server.url, local_ttl=0) as cache:

        def step():
            cache.invalidate("one:1")
            cache.invalidate_tags("all")
            cache.get_or_load("one:1", lambda: 1, 60)
            cache.get_or_load("tagged:1", lambda: 1, 60, tags=["all"])

        with Load(step, least_steps=5):
            words = ("-u", server.url, "--duration", 1, "--max-load", 100, "-y", "--format", "json")
            families = cachectl("hitrate", *words).json["families"]
    for family in families:
        assert family["miss_causes"]["invalidated"] >= family["misses"] - 1 > 0
    assert len(families) == 2


@pytest.mark.parametrize(
    ("setting", "options", "known"),
    [("Em", [], False), ("AEm", [], True), ("g$lshzt", ["-y"], False), ("", [], False)],
)
def test_causes_are_not_guessed(server, cachectl, setting, options, known):
    client = server.client()
    client.config_set(SETTING, setting)
    before = client.config_get(SETTING)
    with Load(lambda: client.get("a:1")):
        words = ("-u", server.url, "--duration", 0.5, "--format", "json", *options)
        (family,) = cachectl("hitrate", *words).json["families"]
    assert (family["miss_causes"] is not None, client.config_get(SETTING)) == (known, before)
