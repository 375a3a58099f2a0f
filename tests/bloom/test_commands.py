import shlex
import signal
import subprocess

import pytest

from cachectl.bloom import draft
from cachectl.bloom.answers import lines_of
from cachectl.bloom.draft import put_values
from cachectl.bloom.health import list_filters
from cachectl.bloom.store import FilterStore
from cachectl.protocol.filters.layout import FilterKeys
from cachectl.sandbox.processes import free_port, wait_until
from cachectl.sandbox.proxy import FaultProxy
from tests.bloom.support import DRAFT, KEY, STRANGER, after_the_scan
from tests.grants import limited_dsn, limited_url
from tests.support import fill, finish, numbered, spawn

OWN_KEYS = {KEY.encode(), b"cachectl:blooms"}


def held_build(shop):
    """A build in its own process, whose scan waits for the advisory lock 1 once it has a draft."""
    shop.sql(
        "CREATE OR REPLACE FUNCTION held() RETURNS bool LANGUAGE sql AS $$"
        "SELECT pg_advisory_xact_lock_shared(1) WHERE current_query() ~ 'string_agg'; "
        "SELECT true$$;"
        "SELECT pg_advisory_lock(1)"
    )
    process = spawn(
        *shop.arguments("bloom", "build", "--table", "users", "--where", "held()", "-y")
    )
    shop.callback(process.kill)
    wait_until(shop.waiting_for_a_lock, "the scan", 60)
    return process


def test_a_filters_life(shop):
    built = shop.run("bloom", "build", "--table", "users")
    for said in (
        "Rows 100",
        "Bits (m) 95,851",
        "Hashes (k) 7",
        "11.7 KiB",
        "measured",
        "Nothing keeps",
    ):
        assert said in built.words
    assert shop.postgres.password not in built.words
    assert shop.redis.pttl(KEY) == -1
    checked = shop.run("bloom", "check", "users", 7, STRANGER, "\x1b[31m")
    assert (checked.code, checked.out) == (0, f"maybe\t7\nabsent\t{STRANGER}\nmaybe\t\\x1b[31m\n")
    assert "Nothing keeps it current" in checked.err
    assert shop.json("bloom", "add", "users", STRANGER, 7)["added"] == 2
    assert shop.answers(STRANGER) == ["maybe"]
    info = shop.json("bloom", "info", "users")
    assert (info["added"], info["fill"], info["kept_current_by"]) == (1, 0.0101, "nobody")
    assert 690 < info["bits_set"] <= 707
    assert "Nothing keeps it current" in shop.run("bloom", "info", "users").words
    assert "users ready nobody 101" in shop.run("bloom", "list").words
    assert shop.json("bloom", "drop", "users", "--dry-run")["dropped"] is False
    assert set(shop.redis.keys()) == OWN_KEYS
    assert shop.json("bloom", "drop", "users")["dropped"] is True
    assert shop.redis.keys() == []
    assert "There are no filters" in shop.run("bloom", "list").out


def test_the_suggested_command_works(shop, cachectl):
    shop.sql('ALTER TABLE users RENAME TO "it\'s"')
    line = shop.run("bloom", "build", "--table", "it's", "--column", "email").out.splitlines()[-1]
    words = shlex.split(line)[1:]
    words[words.index("--dsn") + 1] += f" password={shop.postgres.password}"
    installed = cachectl(*words, "--yes", "--format", "json").json
    assert installed["filters"] == [{"name": "it's", "columns": ["email"]}]


def test_values_from_stdin(shop):
    shop.build()
    process = spawn(*shop.arguments("bloom", "check", "users", "-"), stdin=subprocess.PIPE)
    out, _ = process.communicate(f"\ufeff7\r\n\r\n{STRANGER}\r\n", 60)
    assert out == f"maybe\t7\nabsent\t{STRANGER}\n"


def test_an_empty_table_then_one_insert(shop):
    shop.sql("TRUNCATE users")
    assert shop.build()["rows"] == 0
    shop.json("bloom", "add", "users", 1)
    assert shop.answers(1, 2) == ["maybe", "absent"]


@pytest.mark.parametrize(
    ("harm", "state"),
    [
        (lambda r: r.delete(KEY), "missing"),
        (lambda r: (r.delete(KEY), r.setbit(KEY, 200_000, 1)), "damaged"),
        (lambda r: r.set(KEY, r.getrange(KEY, 0, 5000)), "damaged"),
        (lambda r: (r.delete(KEY), r.hset(KEY, "a", 1)), "damaged"),
        (lambda r: r.setrange(KEY, 3, b"\x09"), "unknown-version"),
    ],
)
def test_a_filter_in_doubt_says_maybe_and_an_add_recreates_nothing(shop, harm, state):
    shop.build()
    harm(shop.redis)
    before = shop.redis.dump(KEY)
    assert shop.run("bloom", "add", "users", 8).code != 0
    assert shop.redis.dump(KEY) == before
    assert shop.answers(7, STRANGER) == ["maybe", "maybe"]
    assert [each["state"] for each in shop.json("bloom", "list")["filters"]] == [state]
    shop.build("--yes")
    assert shop.answers(7, STRANGER) == ["maybe", "absent"]


@pytest.mark.parametrize("first", [True, False])
def test_adds_during_a_build_survive_the_swap(shop, monkeypatch, first):
    if not first:
        shop.build()
    store, late = shop.store(), [b"%d" % n for n in range(5000, 5500)]
    store.read()
    after_the_scan(monkeypatch, lambda: store.add(lambda _: late))
    shop.build("--capacity", "1M", "--error-rate", "0.001")
    assert shop.answers(7, *range(5000, 5500), STRANGER) == ["maybe"] * 501 + ["absent"]
    assert set(shop.redis.keys()) == OWN_KEYS


def test_an_evicted_draft_fails_the_build(shop, monkeypatch):
    shop.build()
    before = shop.redis.get(KEY)
    after_the_scan(monkeypatch, lambda: shop.redis.delete(DRAFT))
    result = shop.run("bloom", "build", "--table", "users")
    assert result.code == 3
    assert "Nothing was replaced" in result.err
    assert (shop.redis.get(KEY), shop.redis.exists(DRAFT)) == (before, 0)


def test_a_scan_may_outlast_an_idle_connection(shop, monkeypatch):
    def close_idle_connections():
        for client in shop.redis.client_list():
            if client["name"] == "cachectl":
                shop.redis.client_kill_filter(_id=client["id"])

    after_the_scan(monkeypatch, close_idle_connections)
    assert shop.build()["state"] == "ready"


def test_redis_lost_during_the_upload(shop, monkeypatch):
    shop.build()
    before = shop.redis.get(KEY)
    with FaultProxy(("127.0.0.1", shop.server.port)) as proxy:
        shop.url = f"redis://127.0.0.1:{proxy.port}"
        after_the_scan(monkeypatch, proxy.kill)
        result = shop.run("bloom", "build", "--table", "users")
    assert (result.code, "the connection" in result.err) == (3, True)
    assert shop.redis.get(KEY) == before
    assert 0 < shop.redis.pttl(DRAFT) <= 30_000


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_build_leaves_the_old_filter(shop, monkeypatch, how):
    shop.build()
    before, process = shop.redis.get(KEY), held_build(shop)
    process.send_signal(how)
    assert finish(process).code == (130 if how == signal.SIGINT else -9)
    assert shop.redis.get(KEY) == before
    assert shop.redis.pttl(DRAFT) in ([-2] if how == signal.SIGINT else range(1, 30_001))
    monkeypatch.setattr(draft, "_SILENCE_MS", 100)
    shop.build()
    assert set(shop.redis.keys()) == OWN_KEYS


def test_two_builds_at_once_take_turns(shop):
    first = held_build(shop)
    second = spawn(*shop.arguments("bloom", "build", "--table", "users", "--capacity", "50k", "-y"))
    assert "Waiting for another build" in second.stderr.readline()
    shop.sql("INSERT INTO users VALUES (101); SELECT pg_advisory_unlock(1)")
    assert (finish(first).code, finish(second).code) == (0, 0)
    assert shop.health().filter.capacity == 50_000
    assert shop.json("bloom", "verify", "users")["rows"] == 101


def test_it_evicts_nothing_without_consent(shop, server):
    shop.use(server)
    fill(shop.redis, numbered("k:%d", 2000), "x" * 10_000)
    shop.redis.config_set("maxmemory", shop.redis.info()["used_memory"] + 3_000_000)
    shop.redis.config_set("maxmemory-policy", "allkeys-lru")
    big = ("bloom", "build", "--table", "users", "--capacity", "4M")
    refused = shop.run(*big, "--yes")
    assert refused.code == 3
    assert "--allow-eviction" in refused.err
    assert shop.run(*big, "--allow-eviction").code == 2
    assert shop.redis.dbsize() == 2000
    assert shop.build()["evictable"] is True
    assert shop.redis.info()["evicted_keys"] == 0
    shop.redis.config_set("maxmemory-policy", "noeviction")
    assert "left under its maxmemory" in shop.run(*big, "--allow-eviction", "-y").err


def test_list_finds_filters_whose_index_was_evicted(shop, server):
    shop.use(server)
    shop.redis.set("k", "v", ex=100)
    shop.build()
    shop.redis.config_set("maxmemory-policy", "volatile-lru")
    shop.redis.config_set("maxmemory", 1)
    shop.redis.delete("cachectl:blooms")
    shop.redis.config_set("maxmemory", 0)
    assert [each["name"] for each in shop.json("bloom", "list")["filters"]] == ["users"]


def test_replacing_a_filter_of_other_rows_needs_consent(shop):
    shop.build()
    result = shop.run("bloom", "build", "--table", "users", "--column", "email")
    assert result.code == 2
    assert "built from public.users (id)" in result.words
    assert shop.build("--dry-run", "--capacity", "1M")["dry_run"] is True
    assert (shop.health().filter.kinds, shop.health().filter.capacity) == ("i", 10_000)
    assert shop.build("--column", "email", "--yes")["types"] == ["text"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--table", "usres"], "Did you mean 'users'?"),
        (["--table", 'a"b.c.d.e'], "there is no table"),
        (["--table", "users", "--column", "emial"], "Did you mean 'email'?"),
        (["--table", "bare"], "has no primary key"),
        (["--table", "users", "--capacity", "500M"], "512 MiB"),
        (["--table", "users", "--capacity", "50"], "less than the 100 rows"),
        (["--table", "users", "--where", "nope = 1"], '"nope" does not exist'),
        (["--table", "users", "--where", "true); DELETE FROM users WHERE (true"], "multiple"),
        (["--table", "users", "--where", " "], "--where is empty"),
        (["--table", "users", "--name", "a{b}"], "cannot name a filter"),
        (["--query", "SELECT nextval('s')", "--name", "q"], "read-only"),
        (["--query", "SELECT id FROM users"], "needs a --name"),
        (["--query", "SELECT 1", "--table", "users"], "either --table or --query"),
        ([], "either --table or --query"),
    ],
)
def test_bad_input_changes_nothing(shop, options, message):
    shop.sql("CREATE TABLE bare (n int); CREATE SEQUENCE s")
    result = shop.run("bloom", "build", *options)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert (shop.redis.keys(), shop.sql("SELECT count(*) FROM users")) == ([], [100])


@pytest.mark.parametrize(
    ("dsn", "code"),
    [
        ("postgresql://u:s3cret@127.0.0.1:{port}/db", 3),
        ("postgresql+psycopg://u:s3cret@127.0.0.1:{port}/db", 3),
        ("postgresql://u:a@s3cret@127.0.0.1:{port}/db", 2),
        ("postgresql://u:s3cret/a@127.0.0.1:{port}/db", 2),
        ("host=127.0.0.1 port={port} password=a s3cret", 2),
    ],
)
def test_a_bad_address_shows_no_password(shop, dsn, code):
    result = shop.run("bloom", "build", "--table", "users", dsn=dsn.format(port=free_port()))
    assert result.code == code
    assert "s3cret" not in result.words


def test_the_address_comes_from_the_environment_then_the_config(
    shop, cachectl, monkeypatch, tmp_path
):
    (tmp_path / "cachectl.toml").write_text(f'dsn = "{shop.dsn}"\nurl = "{shop.url}"')
    assert cachectl("bloom", "build", "--table", "users").code == 0
    monkeypatch.setenv("DATABASE_URL", shop.postgres.dsn_for("no_such_database"))
    assert "no_such_database" in cachectl("bloom", "build", "--table", "users").err


def test_an_add_of_a_bad_value_adds_nothing(shop):
    shop.build()
    assert "'x' is not a key" in shop.run("bloom", "add", "users", STRANGER, "x").err
    assert shop.answers(STRANGER) == ["absent"]
    for command in ("info", "drop", "verify"):
        assert "Did you mean 'users'?" in shop.run("bloom", command, "user").err


def test_verify_finds_missing_rows(shop):
    shop.build()
    shop.build("--column", "email", "--name", "emails")
    assert shop.json("bloom", "verify", "users")["missing"] == 0
    shop.sql("INSERT INTO users VALUES (500, 'new@example.com')")
    assert "lacks 1 of the 101 rows of public.users (id), such as 500" in (
        shop.run("bloom", "verify", "users").words
    )
    result = shop.run("bloom", "verify", "emails")
    assert result.code == 1
    assert "example.com" not in result.words
    assert "holds (integer) keys" in shop.run("bloom", "verify", "users", "--column", "email").err


def test_where_and_query_and_that_redis_cannot_supply_sql(shop):
    assert shop.build("--where", "email LIKE 'u1%' -- the first;")["rows"] == 12
    query = "SELECT id * 2 AS twice, plan FROM users WHERE email LIKE '%5@%';\n"
    shop.json("bloom", "build", "--query", query, "--column", "twice", "--name", "q")
    assert shop.answers(10, 12, name="q") == ["maybe", "absent"]
    assert [shop.json("bloom", "verify", name)["rows"] for name in ("users", "q")] == [12, 10]
    shop.redis.set(KEY, shop.redis.get(KEY).replace(b"u1%", b"u2%"))
    assert "was not recorded on this Postgres" in shop.run("bloom", "verify", "users").err
    assert shop.json("bloom", "verify", "users", "--where", "id = 1")["rows"] == 1


def test_on_a_cluster(shop, cluster, monkeypatch):
    shop.use(cluster)
    for name in "abc":
        shop.build("--name", name)
        assert shop.answers(7, STRANGER, name=name) == ["maybe", "absent"]
    after_the_scan(monkeypatch, lambda: shop.store("a").add(lambda _: [b"555"]))
    shop.build("--name", "a")
    assert shop.answers(555, name="a") == ["maybe"]
    shop.json("bloom", "drop", "b")
    assert [each["name"] for each in shop.json("bloom", "list")["filters"]] == ["a", "c"]


def test_a_scratch_filter_expires_and_is_not_listed(shop):
    with shop.connect() as deployment:
        store = FilterStore(deployment, FilterKeys("ids", "cachectl:scratch:"))
        put_values(store, range(50), ttl_s=60)
        assert store.look_up(store.require(), [b"49", b"50"]) == [True, False]
        assert list_filters(deployment) == []
    assert [0 < shop.redis.ttl(key) <= 60 for key in shop.redis.scan_iter()] == [True]


def test_the_listed_grants_are_enough(shop, server, monkeypatch):
    shop.use(server)
    shop.build("--pybloom", "file.bloom")
    shop.sql("INSERT INTO users VALUES (0)")
    adder = shop.store()
    after_the_scan(monkeypatch, lambda: adder.add(lambda _: [b"555"]))
    for who, commands in {
        "bloom build": [("build", "--table", "users"), ("load", "file.bloom")],
        "bloom check": [("check", "users", 7), ("info", "users"), ("list",)],
        "bloom verify": [("verify", "users")],
        "bloom add": [("add", "users", STRANGER)],
        "bloom drop": [("drop", "users")],
    }.items():
        shop.url = limited_url(server, who)
        dsn = limited_dsn(shop, *[who] * (who in ("bloom build", "bloom verify")))
        for words in commands:
            shop.json("bloom", *words, dsn=dsn)
    assert shop.redis.acl_log() == []


@pytest.mark.parametrize("saved", ["a\r\r\nb\r\r\n", "a\rb\r", "\ufeffa\n\ufeffb"])
def test_odd_line_endings_and_joined_files(saved):
    assert lines_of(saved.encode()) == ["a", "b"]
