"""What only the WAL has: its demands, its slot, and moves to and from it."""

import contextlib
import subprocess

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.follow.wal import source
from cachectl.follow.wal.reader import VisibleCommits
from cachectl.follow.wal.stream import WalStream
from cachectl.sandbox.processes import wait_until
from tests.bloom.support import STRANGER, Shop
from tests.client.support import start
from tests.follow.support import PATIENT, Stepped, await_health, cache, cached, launch
from tests.grants import limited_dsn
from tests.support import LOGICAL, finish

BY_ID = ("--bloom", "users", "--evict", "user:{id}")
SLOT = "FROM pg_replication_slots WHERE database = current_database()"
WRITES = "UPDATE {0} SET id = id; DELETE FROM {0} WHERE id = 1"


def attempt(shop, *options, table="users", source="wal", dsn=None):
    words = ("follow", "install", "--table", table, "--source", source, *(options or BY_ID))
    return shop.run(*words, *PATIENT, dsn=dsn)


def follow(shop, *options, **how):
    done = attempt(shop, *options, **how)
    assert done.code == 0, done.words


def traces(shop):
    return shop.sql(
        f"SELECT 'slot' {SLOT} UNION ALL SELECT 'publication' FROM pg_publication "
        "WHERE pubname = 'cachectl' UNION ALL "
        "SELECT DISTINCT 'triggers' FROM pg_trigger WHERE tgname LIKE 'cachectl%'"
    )


def end_reader(shop, follower):
    follower.reconnect()
    wait_until(lambda: shop.sql(f"SELECT active {SLOT}") == [False], "the slot to be free")


@pytest.fixture
def own_shop(sandbox, server, cachectl):
    """On a Postgres of its own, with these settings."""
    shops = []

    def make(*settings):
        shops.append(Shop(sandbox.postgres(*settings), server, cachectl))
        return shops[-1]

    yield make
    for shop in shops:
        with contextlib.suppress(psycopg.OperationalError):  # its server may have been killed
            shop.close()


def test_a_primary_key_is_enough_and_uninstall_leaves_nothing(shop):
    follow(shop)
    assert traces(shop) == ["slot", "publication"]
    cache(shop, "user:1", "user:2", "user:3", "user:4", "user:500")
    shop.sql("UPDATE users SET plan = 'x' WHERE id = 1; UPDATE users SET id = 500 WHERE id = 2")
    shop.sql("DELETE FROM users WHERE id = 3")
    process = launch(shop)
    wait_until(lambda: cached(shop) == {"user:4"}, "the evictions", 90)
    await_health(shop)
    status = shop.json("follow", "status")
    assert (status["slot"]["limit_bytes"], status["tables"][0]["source"]) == (2**31, "wal")
    assert "of WAL, of at most 2" in shop.run("follow", "status").words
    shop.json("follow", "uninstall", "--table", "users", *PATIENT)
    assert traces(shop) == []
    process.terminate()
    assert "Traceback" not in finish(process).err
    assert traces(shop) == []


def test_it_says_all_that_the_server_lacks(own_shop):
    shop = own_shop("synchronous_standby_names = 'ANY 1 (*)'", "synchronous_commit = local")
    refused = attempt(shop, dsn=shop.role("GRANT SELECT ON users TO {}"))
    assert (refused.code, traces(shop)) == (2, [])
    for words in (
        "SET wal_level = logical",
        "SET max_slot_wal_keep_size",
        "synchronous_standby_names",
        " REPLICATION;",
        "Only the owner",
        "GRANT CREATE ON DATABASE",
    ):
        assert words in refused.err


def test_an_unlimited_slot_needs_a_word(own_shop):
    shop = own_shop("wal_level = logical")
    assert "--allow-unlimited-wal" in attempt(shop).err
    follow(shop, *BY_ID, "--allow-unlimited-wal")
    assert "with no limit" in shop.run("follow", "status").words


@pytest.mark.parametrize(
    ("table", "options", "said"),
    [
        ("t (id int)", [], "REPLICA IDENTITY FULL"),
        ("t (id int PRIMARY KEY DEFERRABLE)", [], "REPLICA IDENTITY FULL"),
        ("t (id int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY NOTHING", [], "IDENTITY FULL"),
        ("t (id int, n int PRIMARY KEY DEFAULT 1)", [], "REPLICA IDENTITY FULL"),
        ("t (id int, n int DEFAULT 1, PRIMARY KEY (n) INCLUDE (id))", [], "IDENTITY FULL"),
        ("t (id int PRIMARY KEY, n int)", ["--ignore-column", "n"], "REPLICA IDENTITY FULL"),
        ("t (id int PRIMARY KEY); ALTER TABLE t SET UNLOGGED", [], "is unlogged"),
        (
            "t (id int PRIMARY KEY, n int GENERATED ALWAYS AS (id) STORED)",
            ["--evict", "n:{n}"],
            "'n' is generated",
        ),
        (
            "t (id int) PARTITION BY RANGE (id); CREATE TABLE p PARTITION OF t DEFAULT",
            [],
            "new partitions",
        ),
    ],
)
def test_a_table_is_refused_before_its_writes_could_fail(shop, follower, table, options, said):
    shop.sql(f"CREATE TABLE {table}; INSERT INTO t (id) VALUES (1)")
    refused = attempt(shop, "--evict", "t:{id}", *options, table="t")
    assert (refused.code, said in refused.err, traces(shop)) == (2, True, [])
    if "FULL" in said:
        shop.sql(refused.err[refused.err.index("ALTER TABLE") :])
        follow(shop, "--evict", "t:{id}", *options, table="t")
        cache(shop, "t:1")
    shop.sql(WRITES.format("t"))
    assert "FULL" not in said or (follower.check(), cached(shop)) == ([], set())


def test_whole_rows_are_not_advised_where_they_would_fail_writes(shop):
    version = shop.db.info.server_version
    shop.sql("CREATE PUBLICATION theirs FOR TABLE users" + " (id, plan)" * (version >= 150_000))
    refused = attempt(shop, "--evict", "mail:{email}")
    assert ("IDENTITY FULL" in refused.err) == (version < 150_000)
    shop.sql("DROP PUBLICATION theirs; ALTER TABLE users REPLICA IDENTITY FULL")
    shop.sql("ALTER TABLE users ADD twice bigint GENERATED ALWAYS AS (id * 2) STORED")
    follow(shop, "--evict", "mail:{email}")
    shop.sql(WRITES.format("users"))


def test_a_migration_that_would_fail_writes_undoes_itself(shop):
    script = attempt(shop, *BY_ID, "--sql").out
    shop.sql("ALTER TABLE users DROP CONSTRAINT users_pkey")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        shop.sql(script)
    assert traces(shop) == []
    shop.sql(WRITES.format("users"))


def test_after_a_migration_the_follower_makes_the_slot_and_sweeps(shop, follower):
    with shop.db.transaction():
        shop.sql(attempt(shop, *BY_ID, "--sql").out)
    cache(shop, "user:7", "order:7")
    slow = shop.session(autocommit=False)
    slow.execute("INSERT INTO users VALUES (500)")
    assert (follower.check(), len(cached(shop))) == ([], 2)
    assert "slot is not ready" in shop.run("follow", "status").words
    slow.commit()
    wait_until(follower.check, "the slot")
    follower.settle()
    assert (cached(shop), shop.answers(500, STRANGER)) == ({"order:7"}, ["maybe", "absent"])


@pytest.mark.parametrize("event_trigger", [True, False])
@pytest.mark.parametrize("role", ["the owner", "follow run"])
def test_a_primary_key_is_swapped_in_two_statements(shop, follower, event_trigger, role):
    follow(shop, *BY_ID, *([] if event_trigger else ["--no-event-trigger"]))
    if role == "follow run":
        shop.dsn = limited_dsn(shop, "follow run", "follow with --source wal")
    follower.settle()
    shop.sql("ALTER TABLE users DROP CONSTRAINT users_pkey")
    if not event_trigger:
        assert "Postgres refuses its UPDATE" in shop.run("follow", "status").words
        follower.check()
    shop.sql(WRITES.format("users"))
    follower.check()
    cache(shop, "user:1")
    assert shop.answers(STRANGER) == ["maybe"]
    assert "has no replica identity" in shop.run("follow", "status").words
    shop.sql("ALTER TABLE users ADD PRIMARY KEY (id)")
    assert (follower.settle() != [], cached(shop)) == (True, set())
    assert shop.json("follow", "status")["healthy"]


@pytest.mark.parametrize(
    "mishap",
    [
        f"SELECT pg_drop_replication_slot(slot_name) {SLOT}",
        f"SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) {SLOT}",
    ],
    ids=["dropped", "advanced"],
)
def test_a_gap_in_the_slot_is_swept_for(shop, follower, mishap):
    follow(shop)
    follower.settle()
    end_reader(shop, follower)
    cache(shop, "user:500", "order:1")
    shop.sql("INSERT INTO users VALUES (500)")
    shop.sql(mishap)
    wait_until(follower.check, "the gap to be noticed")
    assert shop.answers(500) == ["maybe"]
    follower.settle()
    assert (cached(shop), shop.answers(500, STRANGER)) == ({"order:1"}, ["maybe", "absent"])


def test_a_batch_outlives_a_fault_of_the_stream(shop, follower, monkeypatch):
    follow(shop)
    follower.settle()
    cache(shop, "user:500")
    shop.sql("INSERT INTO users VALUES (500)")

    def fail(*_, **__):
        raise psycopg.OperationalError("lost")

    with monkeypatch.context() as patch:
        patch.setattr(WalStream, "report", fail)
        follower.check()
    assert (follower.check(), cached(shop), shop.answers(500)) == ([], set(), ["maybe"])


def test_a_gap_is_swept_for_values_with_a_colon_too(shop, follower):
    shop.sql("CREATE TABLE tags (name text PRIMARY KEY)")
    follow(shop, "--evict", "tag:{name}", table="tags")
    cache(shop, "tag:a:b", "tag:a:c")
    shop.sql("INSERT INTO tags VALUES ('a:b')")
    shop.sql(f"SELECT pg_drop_replication_slot(slot_name) {SLOT}")
    wait_until(lambda: follower.check() or cached(shop) == {"tag:a:c"}, "the sweep")


def test_a_table_that_was_swapped_out_is_unpublished(shop):
    follow(shop)
    shop.sql("ALTER TABLE users RENAME TO old; CREATE TABLE users (LIKE old INCLUDING ALL)")
    follow(shop)
    assert shop.sql("SELECT tablename FROM pg_publication_tables") == ["users"]


def test_writes_are_rescued_while_redis_is_down(shop, server):
    shop.use(server)
    follow(shop, *BY_ID, "--no-event-trigger")
    launch(shop, stderr=subprocess.DEVNULL)
    await_health(shop)
    server.kill()
    shop.sql("ALTER TABLE users DROP CONSTRAINT users_pkey")
    wait_until(lambda: not shop.sql("TABLE pg_publication_tables"), "the rescue")


@pytest.mark.parametrize("by", ["install", "a restore"])
def test_a_dropped_publication_is_mended(shop, follower, by):
    follow(shop)
    follower.settle()
    cache(shop, "user:500")
    shop.sql("DROP PUBLICATION cachectl")
    shop.sql("INSERT INTO users VALUES (500)")
    follower.check()
    assert "run follow install again" in shop.run("follow", "status").words
    follow(shop) if by == "install" else shop.sql("CREATE PUBLICATION cachectl FOR TABLE users")
    wait_until(follower.check, "a rebuild")
    follower.settle()
    assert (cached(shop), shop.answers(500, STRANGER)) == (set(), ["maybe", "absent"])


def test_a_lost_slot_and_a_failover(own_shop, sandbox):
    shop = own_shop("wal_level = logical", "max_slot_wal_keep_size = 16MB")
    follow(shop)
    cache(shop, "user:7")
    for _ in range(4):
        shop.sql("UPDATE users SET plan = plan WHERE id = 7; SELECT pg_switch_wal()")
        shop.sql("CHECKPOINT")
    assert "was given up by Postgres" in shop.run("follow", "status").words
    process = launch(shop, stderr=subprocess.DEVNULL)
    await_health(shop)
    wait_until(lambda: not cached(shop), "the sweep")
    process.terminate()

    standby = sandbox.postgres(*LOGICAL, primary=shop.postgres)
    shop.postgres.kill()
    shop.dsn = standby.dsn_for(shop.name)
    shop.db = shop.session()
    shop.sql("SELECT pg_promote()")
    cache(shop, "user:500")
    shop.sql("INSERT INTO users VALUES (500)")
    process = launch(shop, stderr=subprocess.DEVNULL)
    wait_until(lambda: not cached(shop), "the sweep", 90)
    await_health(shop)
    assert shop.answers(500, STRANGER) == ["maybe", "absent"]
    process.kill()


def test_nothing_is_evicted_before_its_commit_is_visible(own_shop, monkeypatch):
    shop = own_shop(*LOGICAL, "synchronous_standby_names = gone", "synchronous_commit = local")
    follow(shop)
    follower = Stepped(shop)
    wait_until(follower.check, "the follower")
    cache(shop, "user:7")
    writer = shop.session()
    writer.execute("SET synchronous_commit = on")
    waiting = start(writer.execute, "DELETE FROM users WHERE id = 7")
    blocked = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    wait_until(lambda: shop.sql(f"SELECT 1 {blocked}"), "the commit to wait")
    wait_until(lambda: follower.check() and follower.wal._reader.held_since, "it to be decoded")
    assert (cached(shop), shop.sql("SELECT id FROM users WHERE id = 7")) == ({"user:7"}, [7])
    shop.sql(f"SELECT pg_cancel_backend(pid) {blocked}")
    waiting.result()
    monkeypatch.setattr(source, "PATIENCE_S", 60)
    follower.check()
    assert cached(shop) == set()


def test_an_idle_slot_moves_on(shop):
    follow(shop)
    launch(shop)
    shop.sql("CREATE TABLE other AS SELECT generate_series(1, 10000)")
    (written,) = shop.sql("SELECT pg_current_wal_lsn()")
    wait_until(lambda: shop.sql(f"SELECT confirmed_flush_lsn > %s {SLOT}", written)[0], "it", 90)


def test_a_large_transaction_comes_in_parts_and_again_after_a_crash(shop, follower, monkeypatch):
    monkeypatch.setattr(source, "BATCH", 100)
    follow(shop)
    follower.settle()
    cache(shop, "user:1000", "user:1999")
    shop.sql("INSERT INTO users SELECT generate_series(1000, 1999)")
    follower.inner._check_at = 0
    assert (follower.inner.poll(), cached(shop)) == (True, {"user:1999"})
    end_reader(shop, follower)
    cache(shop, "user:1000")
    assert (follower.check(), cached(shop)) == ([], set())


@pytest.mark.parametrize("running", [True, False], ids=["running", "stopped"])
def test_a_table_moves_both_ways_with_no_gap(shop, follower, running):
    follow(shop, source="outbox")
    follower.settle()
    ids, done = [], []
    cache(shop, "user:7", *(f"user:{id}" for id in range(1000, 3000)))

    def write(db):
        for id in range(1000, 3000):
            db.execute(f"INSERT INTO users VALUES ({id}); SELECT pg_sleep(0.002)")
            ids.append(id)
            if done:
                return

    writer = start(write, shop.session())
    for moved_to, left in [("wal", ["slot", "publication"]), ("outbox", None)] * 2:
        follow(shop, source=moved_to)
        assert left is None or traces(shop) == left
        if running:
            follower.check()
    done.append(True)
    writer.result()
    follower.settle()
    # A follower that has missed a move there and back cannot tell it from a repair, and sweeps.
    untouched = {"user:7", *(f"user:{id}" for id in range(ids[-1] + 1, 3000))}
    assert cached(shop) == (untouched if running else set())
    assert (set(shop.answers(*ids)), traces(shop)) == ({"maybe"}, ["publication", "triggers"])
    shop.json("follow", "uninstall", "--table", "users", *PATIENT)
    assert traces(shop) == []


def test_a_move_from_broken_triggers_sweeps(shop, follower):
    follow(shop, source="outbox")
    cache(shop, "user:7")
    shop.sql("ALTER TABLE users DISABLE TRIGGER ALL; DELETE FROM users WHERE id = 7")
    follow(shop)
    follower.settle()
    assert cached(shop) == set()


def test_each_table_has_its_own_source(shop, follower):
    shop.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (LIKE a INCLUDING ALL)")
    follow(shop)
    follow(shop, "--evict", "a:{id}", table="a", source="outbox")
    follow(shop, "--evict", "b:{id}", table="b")
    assert shop.json("follow", "install", "--table", "b", *PATIENT)["source"] == "wal"
    shop.json("follow", "uninstall", "--table", "users", *PATIENT)
    cache(shop, "a:1", "b:1", "user:1")
    shop.sql("INSERT INTO a VALUES (1); INSERT INTO b VALUES (1); DELETE FROM users")
    follower.settle()
    assert (cached(shop), shop.sql("SELECT tablename FROM pg_publication_tables")) == (
        {"user:1"},
        ["b"],
    )


def test_a_slot_whose_schema_was_dropped_is_pointed_out(shop):
    follow(shop)
    shop.sql("DROP SCHEMA cachectl CASCADE")
    shop.sql(shop.json("follow", "status", code=1)["problems"][1].partition("run ")[2])
    assert "slot" not in traces(shop)


def test_the_listed_grants_are_enough(shop):
    wal = "follow with --source wal"
    follow(shop, dsn=(owner := limited_dsn(shop, "follow install", wal)))
    cache(shop, "user:7")
    shop.sql("DELETE FROM users WHERE id = 7")
    process = launch(shop, dsn=limited_dsn(shop, "follow run", wal))
    wait_until(lambda: not cached(shop), "the eviction", 90)
    await_health(shop)
    assert shop.run("follow", "status", dsn=limited_dsn(shop, "follow status")).code == 0
    assert shop.json("follow", "uninstall", "--table", "users", *PATIENT, dsn=owner)["removed"]
    assert traces(shop) == []
    process.kill()


@given(st.integers(1000, 2**40), st.integers(-500, 500), st.booleans())
def test_a_snapshot_judges_ids_across_a_wraparound(near, offset, running):
    end = near // 2**32 * 2**32 + 2**32 + near % 200 - 100
    xid = end + offset
    snapshot = VisibleCommits(f"{end - 500}:{end}:{xid if running and offset < 0 else ''}")
    assert snapshot.sees(xid % 2**32) == (offset < 0 and not running)
