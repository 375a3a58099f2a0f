"""Migrations one at a time: those that once got past the follower, and those that must not stir it.

test_migrations.py draws them in sequence.
"""

import pytest

from tests.bloom.support import KEY, STRANGER
from tests.follow.support import PATIENT, both_sources, cache, cached, install
from tests.follow.test_following import PARTED

BY_ID = ("--bloom", "users", "--evict", "user:{id}")
SWAP = (
    "CREATE TABLE copy (LIKE users INCLUDING ALL); INSERT INTO copy VALUES (7), (500);"
    "ALTER TABLE users RENAME TO old; ALTER TABLE copy RENAME TO users"
)


@pytest.fixture(params=[(), ("--no-event-trigger",)], ids=["watched", "unwatched"])
def duties(request):
    return (*BY_ID, *request.param)


def confirms(shop, follower):
    """Whether a guard that asks between two checks is told that it may say "absent"."""
    shop.redis.delete(f"{KEY}:confirmed")
    follower.inner._check_at = float("inf")
    while follower.inner.poll_and_confirm():
        pass
    return bool(shop.redis.exists(f"{KEY}:confirmed"))


@both_sources
def test_rows_that_come_with_no_insert_are_never_confirmed_absent(shop, follower, duties):
    shop.sql(PARTED)
    install(shop, *duties)
    for change in (
        "CREATE TABLE late (LIKE users); INSERT INTO late VALUES (500);"
        "ALTER TABLE users ATTACH PARTITION late DEFAULT",
        "ALTER TABLE users DETACH PARTITION low; INSERT INTO low VALUES (8);"
        "ALTER TABLE users ATTACH PARTITION low FOR VALUES FROM (0) TO (100)",
    ):
        follower.settle()
        assert confirms(shop, follower)
        cache(shop, "user:7")
        shop.sql(change)
        assert not confirms(shop, follower)
        follower.settle()
        assert cached(shop) == set()
    assert shop.answers(8, 500, STRANGER) == ["maybe", "maybe", "absent"]


@both_sources
def test_a_partition_that_was_written_before_it_was_attached_is_followed(shop, follower, duties):
    """Postgres 14 goes on leaving it out of the WAL's stream."""
    shop.sql(PARTED)
    install(shop, *duties)
    follower.settle()
    shop.sql("CREATE TABLE late (LIKE users); INSERT INTO late VALUES (500)")
    shop.sql("ALTER TABLE users ATTACH PARTITION late DEFAULT")
    follower.settle()
    cache(shop, "user:500", "user:501")
    shop.sql("INSERT INTO users VALUES (501)")
    follower.check()
    assert (cached(shop), shop.answers(501, STRANGER)) == ({"user:500"}, ["maybe", "absent"])


def test_nor_is_a_row_that_comes_just_after_a_move_to_the_outbox(shop, follower):
    shop.source = "wal"
    install(shop, *BY_ID)
    follower.settle()
    follower.check()
    shop.source = "outbox"
    install(shop, *BY_ID)
    shop.sql("INSERT INTO users VALUES (500)")
    assert not confirms(shop, follower)


@both_sources
def test_a_copy_that_is_swapped_in_is_followed_on_and_the_old_table_is_not(shop, follower, caplog):
    install(shop, *BY_ID)
    shop.build("--counting")
    follower.settle()
    cache(shop, "user:7")
    shop.sql(SWAP)
    assert not confirms(shop, follower)
    follower.settle()
    assert cached(shop) == set()
    cache(shop, "user:7", "user:500")
    shop.sql("DELETE FROM old; UPDATE users SET plan = 'pro' WHERE id = 500")
    follower.settle()
    assert (cached(shop), shop.answers(7, 500, 8)) == ({"user:7"}, ["maybe", "maybe", "absent"])
    assert shop.json("follow", "status")["healthy"]
    assert "install again" not in caplog.text


@both_sources
def test_what_someone_removed_is_not_put_back(shop, follower):
    install(shop, *BY_ID)
    follower.settle()
    (id,) = shop.sql("SELECT id FROM cachectl.followed")
    if shop.source == "wal":
        shop.sql("ALTER PUBLICATION cachectl DROP TABLE users")
    else:
        shop.sql(f"DROP TRIGGER cachectl_{id} ON users")
    shop.sql("ALTER TABLE users ADD note text")
    follower.settle()
    assert "run follow install again" in shop.run("follow", "status").words
    reader = shop.session(shop.role("GRANT USAGE ON SCHEMA cachectl TO {}"))
    with pytest.raises(Exception, match="only a follower may mend"):
        reader.execute(f"SELECT cachectl.mend_{id}()")


@both_sources
def test_a_write_that_is_open_while_a_table_is_mended_is_not_missed(shop, follower, monkeypatch):
    monkeypatch.setattr("cachectl.follow.mending._FIRST_REST_S", 0)
    install(shop, "--evict", "user:{id}")
    follower.settle()
    shop.sql(SWAP)
    writer = shop.session(autocommit=False)
    writer.execute("UPDATE users SET plan = 'pro' WHERE id = 7")
    follower.check()
    cache(shop, "user:7")
    writer.commit()
    follower.check()
    assert cached(shop) == set()


def test_a_table_that_cannot_be_mended_is_loudly_not_followed(shop, follower, caplog):
    install(shop, *BY_ID)
    follower.settle()
    shop.sql(SWAP)
    shop.session(autocommit=False).execute("DELETE FROM users WHERE id = 7")
    follower.settle()
    assert "cannot be repaired yet: gave up waiting for a lock" in caplog.text
    for told in (caplog.text, shop.run("follow", "status").words):
        assert "a trigger on users is missing" in told
    assert shop.answers(STRANGER) == ["maybe"]


SWEEPS = [
    "ALTER TABLE users ADD note text DEFAULT 'again'",
    "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'",
    "UPDATE pg_enum SET enumlabel = 'good' WHERE enumlabel = 'fine'",
    "ALTER TYPE level RENAME VALUE 'low' TO 'least'",
    "ALTER TYPE pair ADD ATTRIBUTE c int",
    "ALTER TABLE users RENAME plan TO tier",
    "SET timezone = 'UTC'; ALTER TABLE users ALTER at TYPE timestamptz",
    "ALTER TABLE users ENABLE ROW LEVEL SECURITY",
    "CREATE POLICY few ON users USING (id < 5)",
    "DROP TABLE users CASCADE",
]
NO_SWEEP = [
    "ALTER TABLE users ADD token uuid DEFAULT gen_random_uuid()",
    "ALTER TABLE users DROP note",
    "ALTER TABLE users ALTER email SET NOT NULL, ALTER plan SET DEFAULT 'trial'",
    "ALTER TABLE users ALTER code TYPE varchar(20)",
    "ALTER TABLE users ALTER code TYPE text",
    "ALTER TYPE mood ADD VALUE 'sad' BEFORE 'ok'",
    "ALTER TYPE mood RENAME TO temper; ALTER TYPE temper RENAME TO mood",
    "ALTER TABLE users SET (fillfactor = 80); COMMENT ON TABLE users IS 'people'",
    "GRANT SELECT (email) ON users TO PUBLIC; GRANT USAGE ON SCHEMA public TO PUBLIC",
    "REINDEX TABLE CONCURRENTLY users",
    "CLUSTER users USING users_pkey",
    "CREATE TABLE orders (user_id bigint REFERENCES users); ALTER TABLE orders RENAME TO sales",
]


@both_sources
def test_a_sweep_needs_a_reason(shop, follower, duties, monkeypatch):
    monkeypatch.setattr("cachectl.follow.lookout._SHORT_GAP_S", 600)
    shop.sql(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE level AS ENUM ('low');"
        "CREATE DOMAIN levels AS level[]; CREATE TYPE pair AS (a int, b levels);"
        "ALTER TABLE users ADD mood mood, ADD pair pair, ADD note text, ADD at timestamp,"
        "ADD code varchar(5)"
    )
    install(shop, "--evict", "user:{id}", *duties[len(BY_ID) :])
    follower.check()
    swept = []
    for statement in NO_SWEEP + SWEEPS:
        cache(shop, "user:7", "user:admin")
        shop.sql(statement)
        follower.check()
        swept += [statement] if cached(shop) == {"user:admin"} else []
    assert swept == SWEEPS


@both_sources
def test_a_migration_before_the_followers_first_start(shop, follower, duties):
    shop.sql("CREATE TYPE mood AS ENUM ('ok'); ALTER TABLE users ADD mood mood")
    install(shop, *duties)
    cache(shop, "user:7")
    shop.sql("ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'")
    follower.settle()
    assert cached(shop) == set()


def test_keys_that_the_old_type_spelled_are_swept_too(shop, follower):
    install(shop, *BY_ID)
    cache(shop, "user:7", "user:admin")
    shop.sql("ALTER TABLE users ALTER id TYPE uuid USING gen_random_uuid()")
    follower.check()
    assert cached(shop) == {"user:admin"}
    assert shop.sql("SELECT seen ? 'former_kinds' FROM cachectl.followed") == [False]


def test_the_event_trigger_fails_no_migration_and_is_not_needed(shop):
    install(shop, *BY_ID)
    owner = shop.session(shop.role("ALTER TABLE users OWNER TO {}"))
    owner.execute("ALTER TABLE users ADD a int")
    shop.sql("ALTER TABLE cachectl.outbox ADD CHECK (false) NOT VALID")
    warnings = []
    owner.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    owner.execute("ALTER TABLE users ADD b int")
    assert ["could not note" in text for text in warnings] == [True]
    shop.sql("DROP TABLE cachectl.followed CASCADE")
    owner.execute("ALTER TABLE users ADD c int")
    assert len(warnings) == 1


@both_sources
def test_the_event_trigger_lets_concurrent_commands_be(shop, follower):
    shop.sql(PARTED)
    install(shop, *BY_ID)
    follower.settle()
    app, warnings = shop.session(shop.role("GRANT CREATE ON SCHEMA public TO {}")), []
    app.add_notice_handler(warnings.append)
    cache(shop, "user:7")
    app.execute("CREATE TABLE own (a int)")
    app.execute("CREATE INDEX CONCURRENTLY by_a ON own (a)")
    app.execute("DROP INDEX CONCURRENTLY by_a")
    follower.settle()
    assert (warnings, cached(shop)) == ([], {"user:7"})
    shop.sql("ALTER TABLE users DETACH PARTITION low CONCURRENTLY")
    follower.settle()
    assert cached(shop) == set()


def test_install_says_whether_it_made_the_event_trigger(shop):
    owner = shop.role(
        "ALTER TABLE users OWNER TO {}", f"GRANT CREATE ON DATABASE {shop.name} TO {{}}"
    )
    words = ("follow", "install", "--table", "users", *BY_ID, *PATIENT)
    assert "no event trigger" in shop.run(*words, dsn=owner).words
    assert not shop.json(*words)["event_trigger"]  # it would write to a lesser role's table
    shop.json("follow", "uninstall", "--table", "users", "--yes")
    assert shop.json(*words)["event_trigger"]
    assert not shop.json(*words, "--no-event-trigger")["event_trigger"]
    assert shop.json("follow", "status", code=1)["event_trigger"] is False


@both_sources
def test_a_confirmation_takes_no_fingerprint_while_the_catalog_stands_still(
    shop, follower, monkeypatch
):
    install(shop, *BY_ID)
    follower.settle()
    follower.check()
    shop.sql("INSERT INTO users VALUES (500); CREATE TABLE other (id int)")
    monkeypatch.setattr("cachectl.follow.lookout.Lookout.look", None)
    assert [confirms(shop, follower), confirms(shop, follower)] == [True, True]
