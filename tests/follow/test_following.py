"""A follower, step by step."""

import pytest

from cachectl.client import BloomGuard, Cache
from cachectl.follow import outbox
from cachectl.follow.evictor import Evictor
from cachectl.follow.status import read_status
from cachectl.sandbox.processes import wait_until
from tests.bloom.support import KEY, STRANGER, Shop, after_the_scan
from tests.client.support import CALM
from tests.follow.support import Stepped, backlog, cache, cached, install

PARTED = (
    "DROP TABLE users; CREATE TABLE users (id int PRIMARY KEY, email text) PARTITION BY RANGE (id);"
    "CREATE TABLE low PARTITION OF users FOR VALUES FROM (0) TO (100);"
    "CREATE TABLE high PARTITION OF users FOR VALUES FROM (100) TO (200);"
    "INSERT INTO users VALUES (7)"
)


def restart(shop, follower):
    shop.server.kill()
    shop.server.start()
    shop.redis.connection_pool.disconnect()
    follower.reconnect()


def test_old_and_new_keys_go_after_the_commit(shop, follower):
    install(shop)
    follower.settle()
    stale = {"user:1", "user:email:u1@example.com", "user:email:new", "user:2", "user:500"}
    cache(shop, *stale, "user:3")
    writer = shop.session(autocommit=False)
    writer.execute("UPDATE users SET plan = 'pro' WHERE id = 3")
    writer.rollback()
    writer.execute("UPDATE users SET email = 'new' WHERE id = 1; DELETE FROM users WHERE id = 2")
    with writer.cursor().copy("COPY users (id) FROM STDIN") as copy:
        copy.write("500\n")
    follower.check()
    assert (cached(shop), shop.answers(500)) == (stale | {"user:3"}, ["absent"])
    writer.commit()
    follower.check()
    assert (cached(shop), shop.answers(500), backlog(shop)) == ({"user:3"}, ["maybe"], 0)


def test_a_late_commit_of_an_early_id_is_delivered(shop, follower, monkeypatch):
    monkeypatch.setattr(outbox, "BATCH", 2)
    install(shop)
    follower.settle()
    slow = shop.session(autocommit=False)
    slow.execute("INSERT INTO users VALUES (501)")
    shop.sql("INSERT INTO users SELECT generate_series(502, 506)")
    assert follower.inner.poll()
    slow.commit()
    follower.check()
    assert shop.answers(*range(501, 507)) == ["maybe"] * 6


def test_every_kind_of_writer_is_covered(shop, follower):
    shop.sql(PARTED)
    shop.sql(
        "CREATE FUNCTION move() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN NEW.id := 44; RETURN NEW; END';"
        "CREATE TRIGGER move BEFORE UPDATE OF email ON low FOR EACH ROW EXECUTE FUNCTION move()"
    )
    install(shop, "--bloom", "users")
    follower.settle()
    shop.sql("INSERT INTO low VALUES (1), (2); UPDATE users SET id = 150 WHERE id = 1")
    shop.sql("UPDATE users SET email = 'x' WHERE id = 2")
    shop.sql("INSERT INTO users VALUES (7) ON CONFLICT (id) DO UPDATE SET id = 8")
    shop.sql("SET session_replication_role = replica; INSERT INTO users VALUES (9)")
    assert follower.check() == []
    assert shop.answers(1, 150, 44, 8, 9, 10) == ["maybe"] * 5 + ["absent"]


def test_values_are_spelled_alike_whatever_the_writers_settings(shop, follower):
    shop.sql("CREATE TYPE mood AS ENUM ('ok')")
    shop.sql("CREATE TABLE t (b bytea, c char(4), u uuid, d date, f bool, m mood)")
    install(shop, "--bloom", "t=b,c,u", "--evict", "t:{b}:{c}:{d}:{f}:{m}", table="t")
    follower.settle()
    cache(shop, "t:%x61ff:ab:2026-01-02:%true:ok", "t:61ff:ab:2026-01-02:true:ok")
    shop.sql("SET bytea_output = escape; SET DateStyle = German")
    shop.sql("INSERT INTO t VALUES ('\\x61ff', 'ab', %s, '2026-01-02', true, 'ok')", "A" * 32)
    follower.check()
    answers = shop.answers(f"\\x61ff,ab,{'a' * 32}", f"\\x61,ab,{'a' * 32}", name="t")
    assert (cached(shop), answers) == (set(), ["maybe", "absent"])


def test_the_librarys_tiers_and_guard_hear_of_it(shop, follower):
    install(shop)
    follower.settle()
    with Cache(shop.url, local_ttl=600, **CALM) as app:

        @app.cached("user:{id}", ttl=600, guard=BloomGuard("users"))
        def plan_of(id: int) -> str | None:
            return shop.sql("SELECT plan FROM users WHERE id = %s", id)[0]

        shop.redis.set(f"{KEY}:confirmed", 2**50)  # this follower moves only when told to
        assert (plan_of(7), plan_of(500), app.stats().local_entries) == ("free", None, 1)
        shop.sql("UPDATE users SET plan = 'pro' WHERE id = 7; INSERT INTO users VALUES (500)")
        follower.check()
        assert plan_of(500) == "free"
        wait_until(lambda: plan_of(7) == "pro", "the in-process copy to go")


def test_values_stay_text_in_keys_and_globs(shop, follower):
    install(shop, "--evict", "mail:{email}", "--evict", "feed:{email}:*:[p]")
    spared = {"mail:a", "mail:ab:c", "feed:a:1:[p]", "feed:ab:c:1:[p]", "feed:*:1:p"}
    cache(
        shop, *spared, "mail:*", "mail:[a]?:c", "mail:[a]?%3Ac", "feed:*:1:[p]", "feed:[a]?:c:1:[p]"
    )
    shop.sql("INSERT INTO users VALUES (500, '*'), (501, '[a]?:c')")
    follower.check()
    assert (cached(shop), shop.sql("TABLE cachectl.sweeps")) == (spared, [])


def test_truncate_evicts_the_templates_keys_and_no_others(shop, follower):
    install(shop)
    follower.settle()
    spared = {"user:7:session", "user:admin", "user:email:a:cart", "order:7"}
    cache(shop, *spared, "user:7", "user:email:u7@example.com")
    shop.sql("TRUNCATE users")
    assert follower.settle()
    assert (cached(shop), shop.answers(7)) == (spared, ["absent"])


def test_no_lease_before_the_triggers_or_while_behind(shop, follower, monkeypatch):
    monkeypatch.setattr(outbox, "BATCH", 10)
    shop.build()
    shop.sql("INSERT INTO users VALUES (500)")
    install(shop)
    assert follower.check() == ["it was built without the triggers"]
    assert shop.health().keeper == "nobody"
    shop.build()
    shop.sql("INSERT INTO users SELECT generate_series(501, 525)")
    leases = []
    for _ in range(3):
        follower.inner._check_at = 0
        follower.inner.poll()
        leases.append(shop.health().keeper)
    assert leases == ["nobody", "nobody", "follower"]
    assert shop.answers(500, 525, STRANGER) == ["maybe", "maybe", "absent"]


def test_a_build_hands_over_without_losing_a_row_or_the_lease(shop, follower, monkeypatch):
    install(shop)
    follower.settle()
    slow = shop.session(autocommit=False)
    slow.execute("INSERT INTO users VALUES (500)")

    def meanwhile():
        slow.commit()
        shop.sql("INSERT INTO users VALUES (501)")
        assert follower.check() == []

    after_the_scan(monkeypatch, meanwhile)
    assert shop.build("--capacity", "50k")["kept_current_by"] == "follower"
    assert follower.check() == []
    assert shop.answers(500, 501, STRANGER) == ["maybe", "maybe", "absent"]


def test_a_batch_that_fails_halfway_is_done_again(shop, follower, monkeypatch):
    install(shop)
    follower.settle()
    cache(shop, "user:500")
    shop.sql("INSERT INTO users VALUES (500)")
    with monkeypatch.context() as patch:
        patch.setattr(Evictor, "evict", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            follower.check()
    assert backlog(shop) == 1
    # What that attempt left must not pass for the retry, which has one more row.
    between = shop.redis.get(KEY)
    shop.sql("INSERT INTO users VALUES (501)")
    assert (follower.check(), cached(shop)) == ([], set())
    shop.redis.set(KEY, between)
    assert follower.check() == ["Redis went back to older data"]


def test_a_missing_or_overfull_filter_is_rebuilt_as_it_was(shop, follower):
    install(shop)
    shop.build("--capacity", 200, "--error-rate", "0.001")
    assert follower.check() == []
    shop.sql("INSERT INTO users SELECT generate_series(101, 300)")
    assert follower.settle() == ["it is over its capacity"]
    shop.build("--capacity", "50k", "--error-rate", "0.001")
    follower.check()
    shop.redis.delete(KEY)
    shop.sql("INSERT INTO users VALUES (500)")
    assert (follower.check(), shop.redis.exists(KEY)) == (["it is missing"], 0)
    follower.settle()
    live = shop.health().filter
    assert (live.capacity, live.error_rate, live.rows) == (50_000, 0.001, 301)


@pytest.mark.parametrize(
    ("setup", "change", "swept"),
    [
        ("", "ALTER TABLE users ALTER id TYPE bigint USING id + 493", True),
        ("", "INSERT INTO users VALUES (500); TRUNCATE cachectl.outbox", True),
        (
            "",
            "ALTER TABLE users DISABLE TRIGGER ALL; INSERT INTO users VALUES (500);"
            "ALTER TABLE users ENABLE ALWAYS TRIGGER {0}, ENABLE ALWAYS TRIGGER {0}_truncate",
            True,
        ),
        (
            "",
            "ALTER TABLE users RENAME id TO n; INSERT INTO users VALUES (500);"
            "ALTER TABLE users RENAME n TO id",
            True,
        ),
        (
            PARTED,
            "CREATE TABLE late (LIKE users); INSERT INTO late VALUES (500);"
            "ALTER TABLE users ATTACH PARTITION late DEFAULT",
            True,
        ),
        (PARTED, "TRUNCATE low", True),
        (PARTED, "DROP TABLE low", True),
        ("", "VACUUM FULL users", False),
    ],
    ids=["using", "outbox", "disabled", "renamed", "attach", "leaf", "drop-leaf", "vacuum"],
)
def test_changes_with_no_row_event(shop, follower, setup, change, swept):
    shop.sql(setup)
    install(shop)
    follower.settle()
    cache(shop, "user:7")
    shop.sql(change.format("cachectl_" + shop.sql("SELECT id FROM cachectl.followed")[0]))
    assert follower.check() == ["it may have missed changes to its table"]
    assert (shop.answers(500, STRANGER), shop.health().keeper) == (["maybe"] * 2, "nobody")
    assert cached(shop) == (set() if swept else {"user:7"})
    follower.settle()
    assert shop.json("bloom", "verify", "users")["kept_current_by"] == "follower"


def test_everyday_maintenance_disturbs_nothing(shop, follower):
    install(shop)
    follower.settle()
    cache(shop, "user:7")
    for statement in (
        "ALTER TABLE users ADD note text DEFAULT 'x', DROP plan",
        "CREATE INDEX ON users (email)",
        "VACUUM (FREEZE, ANALYZE)",
    ):
        shop.sql(statement)
        assert (follower.check(), cached(shop)) == ([], {"user:7"})


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("RENAME id TO key", "the column 'id' was renamed or dropped"),
        ("DISABLE TRIGGER ALL", "is disabled"),
        ("DISABLE TRIGGER ALL; ALTER TABLE users ENABLE TRIGGER ALL", "no longer enabled ALWAYS"),
        ("RENAME TO old; CREATE TABLE users (LIKE old INCLUDING ALL)", "is missing"),
        ("RENAME TO old", "dropped or renamed"),
        ("ADD n int; CREATE TABLE heir () INHERITS (users)", "heir inherits from it"),
    ],
)
def test_what_broke_is_said_and_ends_the_lease(shop, follower, caplog, change, said):
    install(shop)
    follower.settle()
    shop.sql(f"ALTER TABLE users {change}")
    assert follower.check() == follower.check() == []
    assert caplog.text.count(said) == 1
    assert shop.answers(STRANGER) == ["maybe"]
    status = shop.run("follow", "status")
    assert (status.code, said in status.words) == (1, True)


def test_other_keys_are_still_evicted_after_a_rename_and_replace_mends_it(shop, follower):
    install(shop)
    follower.settle()
    cache(shop, "user:7")
    shop.sql("ALTER TABLE users RENAME email TO address; DELETE FROM users WHERE id = 7")
    assert (follower.check(), cached(shop), shop.health().keeper) == ([], set(), "follower")
    assert "--replace" in shop.run("follow", "install", "--table", "users", "--bloom", "users").err
    cache(shop, "user:email:u7@example.com")
    install(shop, "--bloom", "users", "--evict", "user:email:{address}", "--replace")
    follower.settle()
    assert cached(shop) == set()
    assert shop.json("follow", "status")["problems"] == []


def test_an_older_dump_is_noticed(shop, server, follower):
    shop.use(server)
    install(shop)
    shop.sql("UPDATE users SET plan = 'pro' WHERE id = 1")
    follower.settle()
    cache(shop, "user:7", "user:8", "order:1")
    shop.redis.save()
    restart(shop, follower)
    assert (follower.check(), len(cached(shop))) == ([], 3)  # that dump lacked nothing
    shop.sql("DELETE FROM users WHERE id = 7; INSERT INTO users VALUES (500)")
    follower.check()
    restart(shop, follower)
    assert "have not reached" in shop.run("follow", "status").words
    assert follower.check() == ["Redis went back to older data"]
    assert (shop.answers(500, STRANGER), cached(shop)) == (["maybe", "maybe"], {"order:1"})
    follower.settle()
    assert shop.answers(500, STRANGER) == ["maybe", "absent"]


def test_a_dump_from_before_a_sweep_is_noticed(shop, server, follower):
    shop.use(server)
    install(shop, "--evict", "feed:{id}:*")
    follower.check()
    cache(shop, "feed:7:1")
    shop.sql("DELETE FROM users WHERE id = 7")
    follower.inner.poll()
    shop.redis.save()
    follower.check()
    restart(shop, follower)
    assert cached(shop) == {"feed:7:1"}
    follower.check()
    assert cached(shop) == set()


def test_a_template_needs_no_column(shop, follower):
    install(shop, "--evict", "users:count")
    cache(shop, "users:count")
    shop.sql("DELETE FROM users WHERE id = 7")
    follower.check()
    assert cached(shop) == set()


def test_a_full_redis_still_gets_evictions_but_no_lease(shop, server, follower):
    shop.use(server)
    install(shop)
    follower.settle()
    cache(shop, "user:500")
    shop.redis.config_set("maxmemory", 1)
    shop.sql("INSERT INTO users VALUES (500)")
    follower.check()
    assert cached(shop) == set()
    shop.redis.config_set("maxmemory", 0)
    assert follower.check()
    assert shop.answers(500) == ["maybe"]


def test_another_databases_filter_is_left_alone(shop, follower, cachectl, caplog):
    install(shop)
    with Shop(shop.postgres, shop.server, cachectl) as other:
        other.build()
        before = shop.redis.get(KEY)
        shop.sql("INSERT INTO users VALUES (500)")
        assert (follower.check(), shop.redis.get(KEY)) == ([], before)
        assert f"in the database {other.name}" in caplog.text


def test_a_standby_waits_for_silence(shop, follower):
    install(shop)
    follower.settle()
    standby = Stepped(shop, "standby")
    shop.sql("INSERT INTO users VALUES (500); UPDATE cachectl.state SET seen_at = now() + '1h'")
    standby.check()
    assert backlog(shop) == 1
    shop.sql("UPDATE cachectl.state SET seen_at = now() - interval '3s'")
    assert (standby.check(), backlog(shop), shop.answers(500)) == ([], 0, ["maybe"])


def test_on_a_cluster(shop, cluster, follower):
    shop.use(cluster)
    install(shop, "--bloom", "users", "--evict", "user:{id}", "--evict", "feed:{id}:*")
    follower.settle()
    cache(
        shop,
        *(f"{name}:{n}{end}" for n in range(1, 21) for name, end in [("user", ""), ("feed", ":1")]),
    )
    shop.sql("DELETE FROM users WHERE id < 20; INSERT INTO users VALUES (500)")
    follower.check()
    assert cached(shop) == {"user:20", "feed:20:1"}
    assert shop.answers(500, 501) == ["maybe", "absent"]


def test_status(shop, follower):
    assert "no table is followed" in shop.run("follow", "status").words
    install(shop)
    shop.sql("INSERT INTO users VALUES (500); UPDATE cachectl.outbox SET at = at - interval '1h'")
    status = shop.json("follow", "status", code=1)
    assert (status["running"], status["backlog"], status["lag_s"] >= 3600) == (False, 1, True)
    follower.settle()
    assert shop.json("follow", "status")["tables"][0]["filters"][0]["lease_left_s"] > 0
    shop.sql("INSERT INTO users VALUES (501); UPDATE cachectl.outbox SET at = at - interval '1h'")
    assert "Healthy" in shop.run("follow", "status").out  # a long transaction, not a late follower
    shop.sql("UPDATE cachectl.state SET caught_up_at = now() - interval '20min'")
    assert "is 20m" in shop.json("follow", "status", code=1)["problems"][0]
    with shop.connect() as deployment:
        named = read_status(shop.db, deployment, ["USERS", "orders"])
    assert [each.followed for each in named.tables] == [True, False]
