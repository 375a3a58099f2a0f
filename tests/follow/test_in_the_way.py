"""The application never waits for cachectl, and a sweep is no avalanche."""

import re
import shlex
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest

from cachectl.bloom import giving_way, scan, source
from cachectl.bloom.draft import Publishing
from cachectl.errors import CannotFinish
from cachectl.follow import rebuilds, sweeper
from cachectl.follow.applier import FollowOptions
from cachectl.follow.metrics import FollowerMetrics
from cachectl.sandbox.processes import wait_until
from cachectl.servers import postgres
from tests.bloom.support import KEY, Shop
from tests.follow.support import PATIENT, await_health, both_sources, cache, cached, install, launch
from tests.support import LOGICAL, fill, numbered

LOCKS = "SELECT pid FROM pg_locks WHERE relation = 'users'::regclass AND database = ({})".format(
    "SELECT oid FROM pg_database WHERE datname = current_database()"
)
WIDE = (  # more than the sockets hold, so that Postgres is stuck in a write
    "ALTER TABLE users ALTER email SET STORAGE PLAIN;"
    "INSERT INTO users SELECT n, repeat('x', 2000) || n FROM generate_series(101, 10000) n"
)


@pytest.mark.parametrize("where", ["", "(SELECT true)"], ids=["by page", "by cursor"])
def test_a_scan_lets_a_migration_go_first(shop, where):
    with postgres.connect(shop.dsn) as db:
        batches = scan.batches(db, source.from_table(db, "users", where=where))
        next(batches)
        shop.sql("SET lock_timeout = '1min'; ALTER TABLE users ADD note text")
        with pytest.raises(CannotFinish, match="to let a migration go first"):
            list(batches)


def test_a_frozen_scan_loses_its_lock_though_nobody_waits(shop, monkeypatch):
    monkeypatch.setattr(giving_way, "FROZEN_AFTER_S", 1)
    monkeypatch.setattr(postgres, "FROZEN_AFTER_S", 600)
    monkeypatch.setattr(scan, "_PAGES_PER_CALL", 1200)
    shop.sql(WIDE)
    with postgres.connect(shop.dsn) as db:
        rows = source.from_table(db, "users", ["email"])
        batches = scan.batches(db, source.Source(rows.origin, rows.kinds, rows.table, True))
        next(batches)
        wait_until(lambda: not shop.sql(LOCKS), "the lock to go", 60)
        with pytest.raises(CannotFinish, match="had stood still"):
            list(batches)


@pytest.mark.system
def test_a_frozen_follower_does_not_hold_up_a_shutdown(sandbox, server, cachectl):
    shop = Shop(sandbox.postgres(*LOGICAL, "wal_sender_timeout = 0"), server, cachectl)
    shop.source = "wal"
    install(shop)
    process = launch(shop, stderr=subprocess.DEVNULL)
    await_health(shop)
    process.send_signal(signal.SIGSTOP)
    shop.sql("UPDATE users SET plan = 'pro'")
    shop.postgres.process.send_signal(signal.SIGINT)
    assert shop.postgres.process.wait(60) == 0  # by its own setting, it would wait for ever
    process.kill()
    shop.postgres.start()
    shop.close()


@both_sources
def test_keys_from_before_install_are_told_of_and_can_be_removed(shop, follower, cachectl):
    shop.redis.mset({"user:1": '{"plan": "old"}', "user:2": '{"plan": "free"}', "order:1": 1})
    told = shop.run("follow", "install", "--table", "users", "--evict", "user:{id}", "--dry-run")
    assert "may be stale already" in told.words
    older = install(shop, "--evict", "user:{id}", "--evict", "unused:{id}")["older_keys"]
    assert older["templates"] == ["user:{id}"]
    follower.settle()
    assert "may be stale" in shop.run("follow", "status").words

    def paste(command, *more):
        return cachectl(*shlex.split(command)[1:], "--dsn", shop.dsn, "--yes", *more)

    paste(*older["evict_stale"], "--settle", "10ms")
    assert cached(shop) == {"user:2", "order:1"}
    assert paste(older["evict_all"]).code == 0
    follower.settle()
    assert cached(shop) == {"order:1"}
    assert "may be stale" not in shop.run("follow", "status").words
    cache(shop, "user:2")
    assert install(shop, "--evict", "user:{id}")["older_keys"] is None


def test_a_sweep_needs_a_template(shop):
    words = ("follow", "install", "--table", "users", "--bloom", "users", "--sweep", *PATIENT)
    assert "needs keys to evict" in shop.run(*words).err


def test_a_tables_sweep_is_paced_and_holds_up_no_rows_keys(shop, follower, monkeypatch):
    now, follower.sweep_keys_per_s = [time.monotonic()], FollowOptions.sweep_keys_per_s
    monkeypatch.setattr(sweeper, "time", SimpleNamespace(monotonic=lambda: now[0]))
    shop.sql("CREATE TABLE feeds (id int)")
    install(shop, "--evict", "feed:{id}:*", table="feeds")
    fill(shop.redis, numbered("user:%d", 2500))
    install(shop, "--evict", "user:{id}", "--sweep")
    left = []
    for id in range(3):
        cache(shop, f"feed:{id}:page")
        shop.sql("INSERT INTO feeds VALUES (%s)", id)
        follower.check()
        left.append(round(len(cached(shop)), -1))
        assert not shop.redis.exists(f"feed:{id}:page")
        now[0] += 0.5
    assert (left, shop.sql("TABLE cachectl.sweeps")) == ([1500, 500, 0], [])


def test_a_rebuild_that_must_wait_says_until_when(shop, follower, caplog, monkeypatch):
    monkeypatch.setattr(rebuilds, "_FIRST_REST_S", 200)
    install(shop)
    rebuilder = rebuilds.Rebuilder(shop.dsn, shop.connect, Publishing(1), FollowerMetrics())
    follower.requests.request = rebuilder.request
    follower.check()
    rebuilder._thread.join()
    shop.redis.delete(KEY)
    monkeypatch.setattr("cachectl.follow.filter_keeper._REST_NOTE_MS", 600_000)
    follower.check()
    follower.check()
    said = (
        "it is missing; the follower waits [23]m.* before it builds the filter again, until "
        "\\d\\d:\\d\\d:\\d\\d UTC"
    )
    assert len(re.findall(said, caplog.text)) == 1
    assert re.search(said, shop.run("follow", "status").words)
