"""A follower, step by step."""

import pytest

from cachectl.client import BloomGuard, Cache
from cachectl.follow import colon_values, outbox
from cachectl.follow.evictor import Evictor
from cachectl.follow.status import read_status
from cachectl.follow.wal import source
from cachectl.sandbox.processes import wait_until
from tests.bloom.support import KEY, STRANGER, Shop, after_the_scan
from tests.client.support import CALM
from tests.follow.support import Stepped, backlog, both_sources, cache, cached, install

PARTED = (
    "DROP TABLE users; CREATE TABLE users (id int PRIMARY KEY, email text) PARTITION BY RANGE (id);"
    "CREATE TABLE low PARTITION OF users FOR VALUES FROM (0) TO (100);"
    "CREATE TABLE high PARTITION OF users FOR VALUES FROM (100) TO (200);"
    "INSERT INTO users VALUES (7)"
)

MISHAPS = {
    "outbox": {
        "lose_a_row": "INSERT INTO users VALUES (500); TRUNCATE cachectl.outbox",
        "switch_off": "ALTER TABLE users DISABLE TRIGGER ALL",
        "switch_on": "ALTER TABLE users ENABLE ALWAYS TRIGGER {0}, "
        "ENABLE ALWAYS TRIGGER {0}_truncate",
    },
    "wal": {
        "lose_a_row": "ALTER PUBLICATION cachectl SET (publish = 'update'); "
        "INSERT INTO users VALUES (500);"
        "ALTER PUBLICATION cachectl SET (publish = 'insert, update, delete, truncate')",
        "switch_off": "ALTER PUBLICATION cachectl DROP TABLE users",
        "switch_on": "ALTER PUBLICATION cachectl ADD TABLE users",
    },
}


def restart(shop, follower):
    shop.server.kill()
    shop.server.start()
    shop.redis.connection_pool.disconnect()
    follower.reconnect()


@both_sources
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


@both_sources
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


@both_sources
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


@both_sources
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


@both_sources
def test_values_stay_text_in_keys_and_globs(shop, follower):
    install(shop, "--evict", "mail:{email}", "--evict", "feed:{email}:*:[p]")
    spared = {"mail:a", "mail:ab:c", "feed:a:1:[p]", "feed:ab:c:1:[p]", "feed:*:1:p"}
    cache(
        shop, *spared, "mail:*", "mail:[a]?:c", "mail:[a]?%3Ac", "feed:*:1:[p]", "feed:[a]?:c:1:[p]"
    )
    shop.sql("INSERT INTO users VALUES (500, '*'), (501, '[a]?:c')")
    follower.check()
    assert (cached(shop), shop.sql("TABLE cachectl.sweeps")) == (spared, [])


@both_sources
def test_truncate_evicts_the_templates_keys_and_no_others(shop, follower):
    install(shop)
    follower.settle()
    spared = {"user:7:session", "user:admin", "user:email:a:cart", "order:7"}
    cache(shop, *spared, "user:7", "user:email:u7@example.com")
    shop.sql("TRUNCATE users")
    assert follower.settle()
    assert (cached(shop), shop.answers(7)) == (spared, ["absent"])


@both_sources
@pytest.mark.parametrize("when", ["before", "after"])
def test_truncate_evicts_a_value_with_a_colon(shop, follower, when):
    shop.sql("CREATE TABLE pages (id int PRIMARY KEY, site text, path char(9))")
    insert = "INSERT INTO pages VALUES (1, 'a:b', 'c:d'), (2, 'e', 'f:g:h')"
    shop.sql(insert * (when == "before"))
    install(shop, "--evict", "p:{site}:{id}:{path}", "--evict", "s:{site}:*:x", table="pages")
    shop.sql(insert * (when == "after"))
    follower.settle()
    spared = {"p:a:b:1:c:d:cart", "p:e:2:f:g", "p:x:y:1:z", "s:a:b:y"}
    cache(shop, *spared, "p:a:b:1:c:d", "p:e:2:f:g:h    ", "p:a%3Ab:1:c%3Ad", "s:a:b:7:x")
    shop.sql("TRUNCATE pages")
    follower.settle()
    assert cached(shop) == spared


def test_where_colons_are_usual_any_value_may_hold_them(shop, follower, monkeypatch):
    monkeypatch.setattr(colon_values, "MOST_KEPT", 50)
    shop.sql("UPDATE users SET email = 'https://' || id")
    install(shop, "--evict", "page:{email}")
    cache(shop, *(f"page:https://{id}" for id in range(1, 101)), "other:a")
    shop.sql("TRUNCATE users")
    follower.settle()
    assert cached(shop) == {"other:a"}
    assert "even a key with extra colons" in shop.run("follow", "status").words


@both_sources
def test_no_lease_before_the_triggers_or_while_behind(shop, follower, monkeypatch):
    monkeypatch.setattr(outbox, "BATCH", 10)
    monkeypatch.setattr(source, "BATCH", 10)
    shop.build()
    shop.sql("INSERT INTO users VALUES (500)")
    install(shop)
    assert follower.check() == ["it was built before its table was followed"]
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


@both_sources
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


@both_sources
def test_a_batch_that_fails_halfway_is_done_again(shop, follower, monkeypatch):
    install(shop)
    follower.settle()
    cache(shop, "user:500")
    shop.sql("INSERT INTO users VALUES (500)")
    with monkeypatch.context() as patch:
        patch.setattr(Evictor, "evict", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            follower.check()
    # What that attempt left must not pass for the retry, which has one more row.
    between = shop.redis.get(KEY)
    shop.sql("INSERT INTO users VALUES (501)")
    assert (follower.check(), cached(shop)) == ([], set())
    shop.redis.set(KEY, between)
    assert follower.check() == ["Redis went back to older data"]


@both_sources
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
        ("", "{lose_a_row}", True),
        ("", "{switch_off}; INSERT INTO users VALUES (500); {switch_on}", True),
        (
            "",
            "ALTER TABLE users RENAME id TO n; INSERT INTO users VALUES (500);"
            "ALTER TABLE users RENAME n TO id",
            True,
        ),
        (
            PARTED,
            "CREATE TABLE late (LIKE users); ALTER TABLE late REPLICA IDENTITY FULL;"
            "INSERT INTO late VALUES (500);"
            "ALTER TABLE users ATTACH PARTITION late DEFAULT",
            True,
        ),
        (PARTED, "TRUNCATE low", True),
        (PARTED, "DROP TABLE low", True),
        ("", "VACUUM FULL users", False),
    ],
    ids=["using", "lost", "disabled", "renamed", "attach", "leaf", "drop-leaf", "vacuum"],
)
@both_sources
def test_changes_with_no_row_event(shop, follower, setup, change, swept):
    shop.sql(setup)
    install(shop)
    follower.settle()
    cache(shop, "user:7")
    trigger = "cachectl_" + shop.sql("SELECT id FROM cachectl.followed")[0]
    shop.sql(change.format_map(MISHAPS[shop.source]).format(trigger))
    assert follower.check() == ["it may have missed changes to its table"]
    assert (shop.answers(500, STRANGER), shop.health().keeper) == (["maybe"] * 2, "nobody")
    assert cached(shop) == (set() if swept else {"user:7"})
    follower.settle()
    assert shop.json("bloom", "verify", "users")["kept_current_by"] == "follower"


@both_sources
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
    ("source", "change", "said"),
    [
        *(
            (source, *case)
            for source in ("outbox", "wal")
            for case in [
                ("RENAME id TO key", "the column 'id' was renamed or dropped"),
                ("RENAME TO old", "dropped or renamed"),
                ("ADD n int; CREATE TABLE heir () INHERITS (users)", "heir inherits from it"),
            ]
        ),
        ("outbox", "DISABLE TRIGGER ALL", "is disabled"),
        ("outbox", "ALTER id TYPE real", "that cachectl cannot write into a key name"),
        ("wal", "REPLICA IDENTITY DEFAULT", "lacks the old values of 'email'"),
    ],
)
def test_what_broke_is_said_and_ends_the_lease(shop, follower, caplog, source, change, said):
    shop.source = source
    install(shop)
    follower.settle()
    shop.sql(f"ALTER TABLE users {change}")
    follower.check()
    follower.check()
    assert caplog.text.count(said) == 1
    assert shop.answers(STRANGER) == ["maybe"]
    status = shop.run("follow", "status")
    assert (status.code, said in status.words) == (1, True)


@both_sources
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


@both_sources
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


@both_sources
def test_a_dump_from_before_a_sweep_is_noticed(shop, server, follower):
    shop.use(server)
    install(shop, "--evict", "feed:{id}:*")
    follower.check()
    cache(shop, "feed:7:1")
    shop.sql("DELETE FROM users WHERE id = 7")
    follower.inner._check_at = 0
    follower.inner.poll()
    shop.redis.save()
    follower.check()
    restart(shop, follower)
    assert cached(shop) == {"feed:7:1"}
    follower.check()
    assert cached(shop) == set()


@both_sources
def test_a_template_needs_no_column(shop, follower):
    install(shop, "--evict", "users:count")
    cache(shop, "users:count")
    shop.sql("DELETE FROM users WHERE id = 7")
    follower.check()
    assert cached(shop) == set()


@both_sources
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


@both_sources
def test_a_standby_waits_for_silence(shop, follower):
    install(shop)
    follower.settle()
    standby = Stepped(shop, "standby")
    shop.sql("INSERT INTO users VALUES (500); UPDATE cachectl.state SET seen_at = now() + '1h'")
    standby.check()
    assert shop.answers(500) == ["absent"]
    shop.sql("UPDATE cachectl.state SET seen_at = now() - interval '3s'")
    assert (standby.check(), backlog(shop), shop.answers(500)) == ([], 0, ["maybe"])


@both_sources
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


@both_sources
def test_a_star_for_a_segment_that_is_no_column(shop, follower):
    install(shop, "--evict", "views/users/_card:*/users/{id}", "--evict", "users/{id}-*")
    card = "views/users/_card:{}/users/{}".format
    spared = {card("0a1b", "7/cart"), card("0a/1b", 7), "users/7", "users/new-1"}
    later = {card("0a1b", 70), "users/70-20260101"}
    cache(shop, *spared, *later, card("0a1b", 7), card("ff", 7), "users/7-20260101")
    shop.sql("UPDATE users SET plan = 'pro' WHERE id = 7")
    follower.check()
    assert cached(shop) == spared | later
    shop.sql("TRUNCATE users")
    follower.check()
    assert cached(shop) == spared
