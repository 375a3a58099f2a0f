"""Counting filters: deleted rows become absent, and no live row ever does."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.bloom.bitmap import Bitmap, many_offsets
from cachectl.client import BloomGuard, Cache
from cachectl.follow import outbox, removals
from cachectl.follow.evictor import Evictor
from cachectl.follow.follower import Follower
from cachectl.follow.wal import source
from cachectl.protocol.filters.commands import offsets_of
from cachectl.protocol.filters.hashing import Scheme, Shape, positions
from cachectl.sandbox.processes import wait_until
from tests.bloom.support import KEY, after_the_scan
from tests.client.support import CALM
from tests.follow.support import await_health, both_sources, install, launch


def counters(shop):
    live = shop.health().filter
    digits = shop.redis.getrange(KEY, 128, live.end_offset - 1).hex()
    return live, [int(digit, 16) for digit in digits]


def wanted(shape, ids):
    return Counter(place for id in ids for place in positions(shape, b"%d" % id))


@given(st.lists(st.integers(0, 40), max_size=300), st.sampled_from([Scheme.TEXT, Scheme.INTEGER]))
def test_a_build_counts_as_the_script_would(ids, scheme):
    shape, spelled = Shape(101, 3, scheme, counting=True), [b"%d" % id for id in ids]
    bitmap, counts = Bitmap(shape), wanted(shape, ids)
    bitmap.add(spelled[:100])
    bitmap.add(spelled[100:])
    digits = bitmap.data.tobytes().hex()[:101]
    assert [int(digit, 16) for digit in digits] == [min(counts[at], 15) for at in range(101)]
    assert bitmap.contains(spelled).all()
    assert many_offsets(shape, spelled) == offsets_of(shape, spelled)


@both_sources
@pytest.mark.parametrize("duties", [["--bloom", "users"], []], ids=["alone", "with evictions"])
def test_deleted_rows_become_absent(shop, follower, duties):
    built = shop.build("--counting")
    assert (built["counting"], built["bytes"]) == (True, (built["bits"] + 1) // 2)
    assert "No follower removes" in shop.run("bloom", "info", "users").words
    install(shop, *duties)
    follower.settle()
    generation = shop.health().filter.generation
    shop.sql("INSERT INTO users VALUES (500); UPDATE users SET plan = 'x', email = 'y'")
    shop.sql("UPDATE users SET plan = 'z'")
    with Cache(shop.url, **CALM) as app:
        app.invalidate("user:2", guard=BloomGuard("users").id(2))
    shop.sql("DELETE FROM users WHERE id IN (2, 500); UPDATE users SET id = 501 WHERE id = 3")
    assert follower.check() == []
    assert shop.answers(1, 501, 2, 3, 500) == ["maybe"] * 2 + ["absent"] * 3
    follower.reconnect()
    shop.sql("DELETE FROM users WHERE id > 1")
    follower.check()
    info = shop.json("bloom", "info", "users")
    assert (info["rows"] + info["added"], info["bits_set"]) == (1, info["hashes"])
    assert shop.health().filter.generation == generation
    assert shop.json("bloom", "verify", "users")["missing"] == 0
    shop.redis.delete(KEY)
    follower.settle()
    assert shop.health().filter.shape.counting


def test_a_delete_right_after_a_build_counts(shop):
    install(shop)
    launch(shop)
    await_health(shop)
    shop.build("--counting")
    shop.sql("DELETE FROM users WHERE id = 7")
    wait_until(lambda: shop.answers(7) == ["absent"], "the delete")


def test_too_many_deletes_at_once_call_for_a_rebuild(shop, follower, monkeypatch):
    monkeypatch.setattr(removals, "MOST_WAITING", 10)
    install(shop)
    shop.build("--counting")
    follower.settle()
    shop.sql("DELETE FROM users WHERE id > 1")
    assert follower.settle() == ["many of its rows were deleted at once"]
    assert shop.answers(1, 2) == ["maybe", "absent"]


def test_a_full_counter_stays(shop, follower):
    install(shop, "--bloom", "plans=plan")
    shop.build("--counting", "--column", "plan", "--name", "plans")
    follower.settle()
    shop.sql("DELETE FROM users WHERE id > 1")
    assert (follower.check(), shop.answers("free", name="plans")) == ([], ["maybe"])


def test_it_needs_a_whole_table(shop):
    refused = shop.run("bloom", "build", "--table", "users", "--counting", "--where", "id < 5")
    assert (refused.code, "whole table" in refused.err) == (2, True)


@both_sources
@pytest.mark.parametrize("seed", [1, 2])
def test_no_fault_makes_a_live_row_absent(shop, follower, monkeypatch, seed):
    """No counter is ever below the rows that need it, in a filter so small that many fill up."""
    rng, new_ids = random.Random(seed), iter(range(1000, 10**6))
    monkeypatch.setattr(outbox, "BATCH", 7)
    monkeypatch.setattr(source, "BATCH", 7)
    shop.sql("CREATE TABLE t (n serial PRIMARY KEY, id int)")
    shop.sql(
        "INSERT INTO t (id) SELECT id FROM users UNION ALL SELECT 7 FROM generate_series(1, 20)"
    )
    install(shop, "--bloom", "users=id", "--evict", "t:{id}", table="t")
    options = ("--name", "users", "--column", "id", "--counting", "--capacity", 2000)
    options += ("--error-rate", 0.9)

    def write():
        for _ in range(rng.randint(1, 4)):
            rows = rng.sample(shop.sql("SELECT n FROM t ORDER BY n"), 12)
            shop.sql(
                "INSERT INTO t (id) SELECT unnest(%s::int[])", [next(new_ids) for _ in range(9)]
            )
            shop.sql("UPDATE t SET id = id + %s WHERE n = ANY (%s)", rng.choice([0, 1]), rows[:4])
            shop.sql("DELETE FROM t WHERE n = ANY (%s)", rows[3:])

    def step():
        follower.inner._check_at = rng.choice([0, float("inf")])
        follower.inner.poll()

    def fail(target, name):
        with monkeypatch.context() as patch:
            patch.setattr(target, name, lambda *_, **__: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                follower.check()

    def redeliver():
        step()
        fail(*rng.choice([(Evictor, "look_at_servers"), (Follower, "_heartbeat")]))

    def kill():
        for _ in range(rng.randint(1, 6)):
            step()
        follower.reconnect()

    def lose_the_stream():
        step()
        follower.wal.release()

    def rebuild():
        with monkeypatch.context() as patch:
            after_the_scan(patch, lambda: (write(), step(), step()))
            patch.setattr("cachectl.follow.handover._TAKEOVER_S", 0)
            shop.build(*options, table="t")

    def overtake():
        slow, id = shop.session(autocommit=False), next(new_ids)
        slow.execute("INSERT INTO t (id) VALUES (%s)", [id])
        write()
        step()
        slow.commit()
        shop.sql("DELETE FROM t WHERE id = %s", id)

    shop.build(*options, table="t")
    follower.settle()
    faults, lowered = [redeliver, kill, lose_the_stream, rebuild, overtake] * 5, 0
    rng.shuffle(faults)
    for fault in faults:
        write()
        fault()
        write()
        assert follower.check() == []
        live, counts = counters(shop)
        needed = wanted(live.shape, shop.sql("SELECT id FROM t"))
        assert [at for at, count in needed.items() if counts[at] < min(count, 15)] == [], fault
        lowered += live.rows < 100
    assert lowered
