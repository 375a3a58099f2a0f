"""Every known way to lose a row between Postgres and a filter."""

import math
import statistics
import uuid

import pytest

from cachectl.bloom import scan, source
from cachectl.keynames.ids import spell
from cachectl.report.progress import ProgressLine
from cachectl.sandbox.processes import wait_until
from cachectl.servers import postgres as connections
from tests.bloom.support import KEY, STRANGER, Shop
from tests.client.support import start

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
TEXTS = ["", "a ", "tab\there", "line\nbreak", "back\\slash", "\\N", "a,b", "ÿ商品😀", "100%"]
PATHS = pytest.mark.parametrize("path", [(), ("--where", "(SELECT true)")], ids=["pages", "cursor"])


@pytest.mark.parametrize(
    ("key", "stranger"),
    [
        ("n", lambda n: 10**6 + n),
        ("md5(n::text)::uuid", lambda n: uuid.UUID(int=n)),
        ("'user' || n || '@example.com'", lambda n: f"user{10**6 + n}@example.com"),
    ],
    ids=["integers", "uuids", "emails"],
)
def test_at_capacity_nothing_is_lost_and_the_rate_holds(shop, key, stranger):
    rows, probes = 30_000, 30_000
    shop.sql(f"CREATE TABLE t AS SELECT {key} AS id FROM generate_series(1, {rows}) n")
    built = shop.build("--column", "id", "--capacity", rows, table="t")
    assert (built["name"], built["rows"], built["capacity"], built["hashes"]) == (
        "t",
        rows,
        rows,
        7,
    )
    store = shop.store("t")
    live = store.require()
    assert all(store.look_up(live, [spell(live.kinds, [v]) for v in shop.sql("SELECT id FROM t")]))
    passed = store.look_up(live, [spell(live.kinds, [stranger(n)]) for n in range(probes)])
    assert 0.005 < sum(passed) / probes < 0.01 + 3 * math.sqrt(0.01 / probes)
    assert 0.007 < built["measured_error_rate"] < 0.013


@PATHS
@pytest.mark.parametrize(
    ("column_type", "stored", "found", "absent"),
    [
        ("smallint", ["7", "-3", "0"], ["007", "+7", " 7 ", "-03", "-0", "seven"], ["8"]),
        ("nested", ["7"], ["07"], ["8"]),
        ("uuid", [UUID], [UUID.upper(), "{" + UUID + "}", UUID.replace("-", "")], ["0" * 32]),
        ("text", TEXTS, TEXTS, ["a", "A "]),
        ("varchar(9)", ["Ab "], ["Ab "], ["Ab"]),
        ("char(5)", ["ab"], ["ab", "ab   ", "ab "], [" ab"]),
        ("bytea", ["\\x00ff2c", "\\x"], ["\\x00FF2C", "\\x", "text"], ["\\x00"]),
    ],
)
def test_lookups_agree_with_postgres(shop, path, column_type, stored, found, absent):
    shop.sql(f"ALTER DATABASE {shop.name} SET bytea_output = 'escape'")
    shop.sql("CREATE DOMAIN base AS int; CREATE DOMAIN nested AS base")
    shop.sql(f"CREATE TABLE t (k {column_type})")
    for value in [*stored, None]:
        shop.sql("INSERT INTO t VALUES (%s)", value)
    assert shop.build("--column", "k", *path, table="t")["rows"] == len(stored)
    expected = ["maybe"] * len(found) + ["absent"] * len(absent)
    assert shop.answers(*found, *absent, name="t") == expected


@PATHS
def test_a_composite_key(shop, path):
    shop.sql(
        "CREATE TABLE t (a text, b text, n int, PRIMARY KEY (n, a, b));"
        "INSERT INTO t VALUES ('x', 'yz', 1), ('p,q', '', 2)"
    )
    assert shop.build(*path, table="t")["columns"] == ["n", "a", "b"]
    answers = shop.answers("01,x,yz", '2,"p,q",', "1,x", "1,xy,z", name="t")
    assert answers == ["maybe", "maybe", "maybe", "absent"]


@pytest.mark.parametrize(
    "column_type",
    ["numeric", "float8", "date", "timestamptz", "interval", "boolean", "inet", "citext", "int[]"],
)
def test_unsafe_types_are_refused_with_advice(shop, column_type):
    shop.sql(f"CREATE EXTENSION citext; CREATE TABLE t (k {column_type} PRIMARY KEY)")
    for rows in (("--table", "t"), ("--query", "SELECT k FROM t", "--name", "t")):
        result = shop.run("bloom", "build", *rows)
        assert result.code == 2
        assert "the column 'k'" in result.err
        assert "--query" in result.err
    assert shop.redis.keys() == []


def test_a_nondeterministic_collation_is_refused(shop):
    shop.sql(  # by way of the catalog, since not every build of Postgres has ICU
        'CREATE COLLATION blind FROM "C";'
        "UPDATE pg_collation SET collisdeterministic = false WHERE collname = 'blind';"
        "CREATE TABLE t (k text COLLATE blind PRIMARY KEY); INSERT INTO t VALUES ('Ada')"
    )
    for rows in (("--table", "t"), ("--query", "SELECT k FROM t", "--name", "t")):
        assert "ignores case" in shop.run("bloom", "build", *rows).err
    advised = 'SELECT lower(k::text) COLLATE "C" FROM t'
    shop.json("bloom", "build", "--query", advised, "--name", "t")
    assert shop.answers("ada", name="t") == ["maybe"]


@PATHS
def test_a_database_in_another_encoding(postgres, filter_server, cachectl, path):
    latin = "ENCODING LATIN1 TEMPLATE template0"
    with Shop(postgres, filter_server, cachectl, latin) as shop:
        shop.sql("INSERT INTO users VALUES (0, 'zoë')")
        shop.build("--column", "email", "--name", shop.name, *path)
        assert shop.answers("zoë", "zoe", name=shop.name) == ["maybe", "absent"]


def test_row_security_is_refused(shop):
    shop.sql(
        "ALTER TABLE users ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON users USING (id <= 10)"
    )
    dsn = shop.role("GRANT SELECT ON users TO {}")
    for rows in (("--table", "users"), ("--query", "SELECT id FROM users", "--name", "q")):
        result = shop.run("bloom", "build", *rows, dsn=dsn)
        assert result.code == 3
        assert "row security" in result.err
        assert "BYPASSRLS" in result.err
    assert shop.redis.keys() == []
    dsn = shop.role("GRANT SELECT ON users TO {}", "ALTER ROLE {} BYPASSRLS")
    assert shop.build(dsn=dsn)["rows"] == 100


def test_a_standby_is_refused(shop, sandbox):
    standby = sandbox.postgres(primary=shop.postgres).dsn_for(shop.name)
    for words in (("bloom", "build"), ("follow", "install", "--bloom", "users", "--yes")):
        result = shop.run(*words, "--table", "users", dsn=standby)
        assert (result.code, result.out) == (2, "")
        assert "standby" in result.err


def test_partitions_children_and_views(shop):
    shop.sql(
        "CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY HASH (id);"
        "CREATE TABLE p0 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 0);"
        "CREATE TABLE p1 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 1);"
        "INSERT INTO parted SELECT generate_series(1, 101);"
        "CREATE TABLE heir () INHERITS (users); INSERT INTO heir VALUES (101);"
        "CREATE VIEW seen AS TABLE users; CREATE MATERIALIZED VIEW kept AS TABLE users"
    )
    for table in ("parted", "users", "seen", "kept"):
        assert shop.build("--column", "id", table=table)["rows"] == 101
        assert shop.answers(1, 101, STRANGER, name=table) == ["maybe", "maybe", "absent"]


def test_uneven_partitions_and_a_condition_are_read_by_page(shop, monkeypatch):
    monkeypatch.setattr(scan, "_PAGES_PER_CALL", 1)
    shop.sql(
        "CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id);"
        "CREATE TABLE few PARTITION OF parted FOR VALUES FROM (1) TO (10);"
        "CREATE TABLE nothing PARTITION OF parted FOR VALUES FROM (-9) TO (0);"
        "CREATE TABLE many PARTITION OF parted DEFAULT PARTITION BY HASH (id);"
        "CREATE TABLE deep PARTITION OF many FOR VALUES WITH (MODULUS 1, REMAINDER 0);"
        "INSERT INTO parted SELECT generate_series(1, 20000); ANALYZE parted"
    )
    with connections.connect(shop.role("GRANT SELECT ON parted TO {}")) as db:

        def read(where):
            batches = list(scan.batches(db, source.from_table(db, "parted", where=where)))
            return sorted(int(id) for batch in batches for id in batch), len(batches) > 1

        assert read("") == (list(range(1, 20001)), True)
        assert read("parted.id % 2 = 0 OR id = 1 -- odd") == ([1, *range(2, 20001, 2)], True)
        # An index, or a subquery, is left to one run of the whole query.
        assert read("id = 500") == ([500], False)
        assert read("id IN (SELECT 1 UNION SELECT 19000)") == ([1, 19000], False)


def test_names_stay_names(shop):
    shop.sql(
        'CREATE SCHEMA "My.Shop"; CREATE TABLE "My.Shop"."Users" ("Id" int PRIMARY KEY);'
        'CREATE TABLE "Order Items" AS SELECT 1 AS "N"; CREATE TABLE "Post" (id int PRIMARY KEY);'
        'CREATE TABLE "x""; DROP TABLE users; %s --" AS SELECT 5 AS "a,""b %s {0}"'
    )
    assert shop.build("--column", "ID", table="USERS")["table"] == "public.users"
    assert shop.build(table='"My.Shop"."Users"')["name"] == "Users"
    assert shop.build(table="Post")["table"] == 'public."Post"'
    assert shop.build("--column", '"N"', table="Order Items")["rows"] == 1
    hostile = ("--column", 'a,"b %s {0}', "--name", "odd")
    assert shop.build(*hostile, table='x"; DROP TABLE users; %s --')["rows"] == 1
    assert shop.json("bloom", "verify", "odd")["rows"] == 1
    assert shop.sql("SELECT count(*) FROM users") == [100]


def test_grants_on_one_column_and_a_statement_timeout(shop):
    dsn = shop.role(
        "GRANT SELECT (id) ON users TO {}", "ALTER ROLE {} SET statement_timeout = 1000"
    )
    assert shop.build(dsn=dsn)["rows"] == 100
    unlimited = ("--where", "current_setting('statement_timeout') = '0'", "--name", "w")
    assert shop.build(*unlimited, dsn=dsn)["rows"] == 100


def test_the_size_comes_from_a_count_or_a_sample_and_not_from_statistics(shop, monkeypatch):
    shop.sql("ANALYZE users; INSERT INTO users SELECT generate_series(101, 100000)")
    assert shop.build()["capacity"] == 150_000
    monkeypatch.setattr(scan, "_SAMPLED_PAGES", 100)
    monkeypatch.setattr(scan, "_LEAST_SAMPLED_ROWS", 5000)
    sampled = shop.build()
    assert (sampled["rows"], shop.json("bloom", "verify", "users")["missing"]) == (100_000, 0)
    assert 75_000 < sampled["capacity"] < 225_000  # the sample is tiny, and random
    assert sampled["capacity"] != 150_000
    assert shop.build("--capacity", 100_000)["capacity"] == 100_000
    shop.sql("DELETE FROM users WHERE id > 8000")
    assert shop.build()["capacity"] == 12_000


def test_rows_that_move_during_the_scan(shop, monkeypatch):
    monkeypatch.setattr(scan, "_PAGES_PER_CALL", 1)
    shop.sql(
        "INSERT INTO users SELECT generate_series(101, 5000); DELETE FROM users WHERE id < 900"
    )
    shop.sql("VACUUM users")
    with connections.connect(shop.dsn) as db:
        batches = scan.batches(db, source.from_table(db, "users"))
        seen = list(next(batches))
        shop.sql("UPDATE users SET plan = 'pro' WHERE id > 4500")  # into the pages just read
        seen += [value for batch in batches for value in batch]
    assert sorted(map(int, seen)) == list(range(900, 5001))


@pytest.mark.parametrize("where", ["", "(SELECT true)"])
def test_a_rewrite_just_before_the_scan(shop, where):
    with connections.connect(shop.dsn) as db:
        rows, other = source.from_table(db, "users", where=where), shop.session(autocommit=False)
        other.execute("ALTER TABLE users ALTER id TYPE int")
        reading = start(lambda: sum(map(len, scan.batches(db, rows))))
        wait_until(shop.waiting_for_a_lock, "the scan to wait")
        other.commit()
        assert reading.result(60) == 100


@pytest.mark.parametrize("ending", ["pg_cancel_backend", "pg_terminate_backend"])
def test_a_scan_cut_halfway_leaves_the_old_filter(shop, monkeypatch, ending):
    shop.build()
    before = shop.redis.get(KEY)
    monkeypatch.setattr(scan, "_MOST_FETCHED", 10)
    read = []
    monkeypatch.setattr(ProgressLine, "__call__", lambda _, rows, total: read.append(rows))
    shop.sql(
        "CREATE FUNCTION cut(id bigint) RETURNS bool LANGUAGE sql AS $$"
        f"SELECT {ending}(pg_backend_pid()), pg_sleep(30) FROM pg_cursors "
        "WHERE name = 'keys' AND id = 55; SELECT true$$"
    )
    result = shop.run("bloom", "build", "--table", "users", "--where", "(SELECT cut(id))", "--yes")
    assert (result.code, read[-1]) == (3, 50)
    assert "Postgres" in result.err
    assert shop.redis.get(KEY) == before
    assert set(shop.redis.keys()) == {KEY.encode(), b"cachectl:blooms"}


def test_no_setting_or_statement_outlasts_a_transaction(shop):
    """A pooler hands the session to another client after each one."""
    state = (
        "SELECT name, setting FROM pg_settings UNION SELECT name, '' FROM pg_prepared_statements"
    )
    with connections.connect(shop.dsn) as db:
        before = set(db.execute(state))
        for where in ("", "(SELECT true)") * 6:
            assert (
                sum(map(len, scan.batches(db, source.from_table(db, "users", where=where)))) == 100
            )
        assert set(db.execute(state)) == before


def test_each_partition_is_sampled_on_its_own(shop, monkeypatch):
    """With the same page numbers drawn in each, the estimate would be 0, or a multiple of 1.25."""
    shop.sql("CREATE TABLE events (id int NOT NULL) PARTITION BY RANGE (id)")
    for n in range(200):
        bounds = f"FROM ({n * 88}) TO ({n * 88 + 88}) WITH (fillfactor = 10)"
        shop.sql(f"CREATE TABLE events_{n} PARTITION OF events FOR VALUES {bounds}")
    shop.sql("INSERT INTO events SELECT generate_series(0, 17599)")
    monkeypatch.setattr(scan, "_SAMPLED_PAGES", 160)
    monkeypatch.setattr(scan, "_LEAST_SAMPLED_ROWS", 1)
    with connections.connect(shop.dsn) as db:
        rows = source.from_table(db, "events", ["id"])
        estimates = [scan.sampled_count(db, rows) for _ in range(20)]
    assert statistics.mean(estimates) == pytest.approx(17_600, rel=0.1)


@pytest.mark.parametrize("table", ["pages", "linked"])
def test_long_keys_come_in_batches_of_a_bounded_size(shop, monkeypatch, table):
    shop.sql(
        "CREATE TABLE pages AS SELECT repeat(md5(n::text), 1 + n % 2 * 159) AS url "
        "FROM generate_series(1, 1000) n; CREATE VIEW linked AS TABLE pages"
    )
    monkeypatch.setattr(scan, "_BYTES_PER_FETCH", 100_000)
    seen, batches = [], scan.batches
    monkeypatch.setattr(scan, "batches", lambda *a: (seen.append(b) or b for b in batches(*a)))
    shop.build("--column", "url", table=table)
    assert max(sum(map(len, batch)) for batch in seen) < 300_000
    keys = sorted(key.decode() for batch in seen for key in batch)
    assert keys == sorted(shop.sql("TABLE pages"))
