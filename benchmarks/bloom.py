"""cachectl bloom build beside its peers. Run: python -m benchmarks.bloom [--quick]"""

import json
import sys

import psycopg

from benchmarks.harness import CACHECTL, Run, median, run, show
from cachectl.sandbox import Sandbox
from cachectl.sandbox.binaries import postgres_program

_PEER = """
import sys, psycopg
{imports}
with psycopg.connect(sys.argv[1]) as db, db.cursor("keys") as cursor:
    bloom = Filter(int(sys.argv[2]), 0.01)
    cursor.execute("SELECT id FROM users")
    while rows := cursor.fetchmany(20_000):
        {add}
"""
_PYBLOOM = _PEER.format(
    imports="from pybloom_live import BloomFilter as Filter",
    add="for (key,) in rows: bloom.add(key, skip_check=True)",
)
_RBLOOM = _PEER.format(
    imports="from rbloom import Bloom as Filter", add="bloom.update(key for (key,) in rows)"
)
_PARTITIONS = 32
_KEYS = {"bigint": "n", "uuid": "gen_random_uuid()", "text": "'user' || n || '@example.com'"}


def make_table(dsn: str, key_type: str, rows: int) -> None:
    with psycopg.connect(dsn, autocommit=True) as db:
        db.execute("DROP TABLE IF EXISTS users")
        db.execute(
            f"CREATE UNLOGGED TABLE users AS SELECT ({_KEYS[key_type]})::{key_type} AS id "
            f"FROM (SELECT generate_series(1, {rows}) AS n) AS numbers"
        )
        db.execute("VACUUM (FREEZE, ANALYZE) users")


def build(dsn: str, url: str, rows: int, *options: str, table: str = "users") -> Run:
    servers = ("--dsn", dsn, "-u", url, "--format", "json", "--yes")
    result = run(CACHECTL, "bloom", "build", "--table", table, "--column", "id", *servers, *options)
    assert json.loads(result.output)["rows"] == rows
    return result


def compare(dsn: str, url: str, key_type: str, rows: int, rounds: int) -> Run:
    make_table(dsn, key_type, rows)
    copy = (postgres_program("psql"), dsn, "-Xq", "-c", r"\copy users (id) TO '/dev/null'")
    pairs = [(run(*copy), build(dsn, url, rows)) for _ in range(rounds)]
    psql, ours = (median(list(runs)) for runs in zip(*pairs, strict=True))
    label, filter_mb = f"{rows // 10**6}M {key_type}", json.loads(ours.output)["bytes"] / 1e6
    show(f"psql COPY to nowhere, {label}", psql)
    note = f"{ours.seconds / psql.seconds:.2f}× psql's time, filter {filter_mb:.0f} MB"
    show(f"bloom build, {label}", ours, note)
    return ours


def other_sources(dsn: str, url: str, rows: int) -> None:
    with psycopg.connect(dsn, autocommit=True) as db:
        db.execute("CREATE TABLE parts (id bigint) PARTITION BY HASH (id)")
        for number in range(_PARTITIONS):
            bounds = f"FOR VALUES WITH (MODULUS {_PARTITIONS}, REMAINDER {number})"
            db.execute(f"CREATE UNLOGGED TABLE part{number} PARTITION OF parts {bounds}")
        db.execute("INSERT INTO parts TABLE users")
        db.execute("VACUUM (FREEZE, ANALYZE) parts")
        db.execute("CREATE VIEW seen AS TABLE users")
        sources = {
            "a plain table": ("users",),
            f"{_PARTITIONS} partitions": ("parts",),
            "--where": ("users", "--where", "id > 0"),
            "a view, through a cursor": ("seen",),
        }
        rounds = [
            [
                build(dsn, url, rows, "--name", "users", *more, table=t)
                for t, *more in sources.values()
            ]
            for _ in range(3)
        ]
        db.execute("DROP TABLE parts; DROP VIEW seen")
    times = [median(list(runs)) for runs in zip(*rounds, strict=True)]
    for label, result in zip(sources, times, strict=True):
        show(f"bloom build, {label}", result, f"{result.seconds / times[0].seconds:.2f}× the first")


def long_keys(dsn: str, url: str, rows: int = 100_000) -> None:
    with psycopg.connect(dsn, autocommit=True) as db:
        key = "repeat(md5(n::text), 160)"
        db.execute(f"CREATE TABLE pages AS SELECT {key} AS id FROM generate_series(1, {rows}) n")
        db.execute("CREATE VIEW linked AS TABLE pages")
    for table in ("pages", "linked"):
        show(f"bloom build, {rows:,} keys of 5 kB in {table}", build(dsn, url, rows, table=table))


def show_longest_call(server) -> None:
    longest_us = max((each["duration"] for each in server.client().slowlog_get(128)), default=0)
    print(f"  Redis's longest call: {longest_us / 1000:.0f} ms", flush=True)


def main() -> None:
    with Sandbox() as sandbox:
        server = sandbox.redis("slowlog-log-slower-than 1000")
        dsn, url, rows = sandbox.postgres().dsn, server.url, 10_000_000
        ours = compare(dsn, url, "bigint", rows, 7)
        show_longest_call(server)
        other_sources(dsn, url, rows)
        long_keys(dsn, url)
        if "--quick" in sys.argv:
            return
        capacity = json.loads(ours.output)["capacity"]
        for name, peer in (("pybloom-live", _PYBLOOM), ("rbloom", _RBLOOM)):
            theirs = run(sys.executable, "-c", peer, dsn, capacity)
            show(f"cursor and {name}", theirs, f"{theirs.seconds / ours.seconds:.1f}× our time")
        show("bloom build --pybloom", build(dsn, url, rows, "--pybloom", "users.bloom"))
        for key_type in ("uuid", "text"):
            compare(dsn, url, key_type, rows, 3)
        compare(dsn, url, "bigint", 10 * rows, 1)
        show_longest_call(server)


if __name__ == "__main__":
    main()
