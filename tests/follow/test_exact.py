"""An "absent" that is exact, and the changes that do or do not call for an eviction."""

import pytest

from cachectl.client import BloomGuard, Cache
from cachectl.sandbox.processes import wait_until
from tests.bloom.support import STRANGER
from tests.client.support import CALM, OnALoop, start
from tests.follow.support import await_health, backlog, both_sources, cache, cached, install, launch

USERS = BloomGuard("users")


def is_there(opened, id):
    return opened.get_or_load(f"row:{id}", lambda: True, 900, guard=USERS.id(id))


def await_refusals(opened):
    ids = iter(range(STRANGER, 2 * STRANGER))
    wait_until(lambda: not is_there(opened, next(ids)), "a confirmed absence")


@pytest.mark.parametrize("build", [Cache, OnALoop])
@pytest.mark.parametrize("kind", ["standalone", "cluster"])
@both_sources
def test_a_new_row_is_never_absent(shop, sandbox, build, kind):
    if kind == "cluster":
        shop.use(sandbox.cluster(shards=2))
    install(shop)
    launch(shop, "--poll", "400ms")
    await_health(shop)
    opened = build(shop.url, **CALM)
    shop.callback(opened.close)
    await_refusals(opened)

    def create_and_read(db, ids):
        db.execute(f"SET synchronous_commit = {'off' if ids[0] % 2 else 'on'}")
        return [
            id
            for id in ids
            if db.execute(f"INSERT INTO users VALUES ({id})") and not is_there(opened, id)
        ]

    writers = [
        start(create_and_read, shop.session(), range(n, 1150, 3)) for n in (1000, 1001, 1002)
    ]
    assert [writer.result() for writer in writers] == [[], [], []]
    await_refusals(opened)


@both_sources
def test_a_lease_without_an_answer_is_maybe(shop, follower):
    install(shop)
    follower.settle()
    with Cache(shop.url, **CALM) as opened:
        assert is_there(opened, STRANGER)
        follower.inner.poll_and_confirm()  # an answer to no question of the next call's
        with opened.clone() as other:
            assert is_there(other, STRANGER + 1)


def test_an_ignored_column_evicts_nothing_alone(shop):
    shop.sql('ALTER TABLE users ADD "Views" int, ADD price numeric DEFAULT 1.0, ADD doc json')
    install(shop, "--evict", "user:{id}", "--ignore-column", "Views")
    assert install(shop, "--bloom", "users")["ignored_columns"] == ["Views"]
    for change, rows in [
        ('SET "Views" = 1', 0),
        ('SET "Views" = 2, price = 1.00', 1),
        ("SET doc = '{}'", 2),
    ]:
        shop.sql(f"UPDATE users {change} WHERE id = 1")
        assert backlog(shop) == rows
    shop.sql("ALTER TABLE users ADD later int; UPDATE users SET later = 1 WHERE id = 1")
    shop.sql('ALTER TABLE users DROP "Views"; UPDATE users SET later = 2 WHERE id = 1')
    assert backlog(shop) == 4
    refused = shop.run("follow", "install", "--table", "users", "--ignore-column", "id", "-y")
    assert (refused.code, "cannot be ignored" in refused.err) == (2, True)


@both_sources
def test_only_an_ignored_column_is_ignored(shop, follower):
    shop.sql("ALTER TABLE users ADD views int, ADD essay text, ALTER essay SET STORAGE EXTERNAL")
    shop.sql("UPDATE users SET essay = repeat('x', 9000)")
    install(shop, "--evict", "user:{id}", "--ignore-column", "views")
    follower.settle()
    cache(shop, "user:1", "user:2", "user:3", "user:4")
    for id, change in enumerate(["", ", plan = NULL", ", essay = essay || 'y'", ", id = 0"], 1):
        shop.sql(f"UPDATE users SET views = 1{change} WHERE id = {id}")
    follower.settle()
    assert cached(shop) == {"user:1"}


@both_sources
def test_tags(shop, follower):
    done = install(shop, "--evict-tag", "users", "--evict-tag", "mail:{email}")
    assert (done["evict"], done["evict_tags"]) == ([], ["users", "mail:{email}"])
    follower.settle()
    tags = ["users", "mail:u1@example.com", "mail:a:b", "mail:u2@example.com"]
    with Cache(shop.url, local_ttl=900, **CALM) as opened:

        def read(value):
            return [opened.get_or_load(tag, lambda: value, 900, tags=[tag]) for tag in tags]

        read(0)
        shop.sql("UPDATE users SET email = 'a:b' WHERE id = 1")
        follower.settle()
        wait_until(lambda: read(1) == [1, 1, 1, 0], "the evictions")
        shop.sql("TRUNCATE users")
        follower.settle()
        wait_until(lambda: read(2) == [2] * 4, "the sweep")


@pytest.mark.parametrize(("rows", "left"), [(0, {"part:15"}), (1, set())])
def test_a_partition_that_comes_with_rows(shop, follower, rows, left):
    shop.sql("CREATE TABLE parts (id int) PARTITION BY RANGE (id)")
    install(shop, "--evict", "part:{id}", table="parts")
    follower.settle()
    cache(shop, "part:15")
    shop.sql(
        f"CREATE TABLE late AS SELECT 15 AS id LIMIT {rows};"
        "ALTER TABLE parts ATTACH PARTITION late FOR VALUES FROM (10) TO (20)"
    )
    follower.settle()
    assert cached(shop) == left


def test_a_generated_column_is_followed_or_refused(shop):
    virtual = shop.db.info.server_version >= 180_000
    column = "ALTER TABLE users ADD low text GENERATED ALWAYS AS (lower(email))"
    shop.sql(column + " STORED" * (not virtual))
    done = shop.run("follow", "install", "--table", "users", "--evict", "u:{low}", "-y")
    assert (done.code, "STORED" in done.err) == ((2, True) if virtual else (0, False))
