"""The follower's latency, drain rate and cost to writers. Run: python -m benchmarks.follow"""

import contextlib
import itertools
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import psycopg

from benchmarks.harness import CACHECTL, run
from cachectl.client import BloomGuard, Cache
from cachectl.sandbox import Sandbox
from cachectl.sandbox.binaries import postgres_program
from cachectl.sandbox.processes import wait_until

_SOURCES = ("outbox", "wal")
_DUTIES = ("--bloom", "users", "--evict", "user:{id}", "--evict", "user:email:{email}")
_INSERT = "INSERT INTO users SELECT n, 'user' || n || '@example.com' FROM generate_series(%s, %s) n"


class Bench:
    def __init__(self, sandbox: Sandbox, source: str) -> None:
        logical = ("wal_level = logical", "max_slot_wal_keep_size = 8GB") * (source == "wal")
        self.source = source
        self.dsn, self.redis = sandbox.postgres("fsync = on", *logical).dsn, sandbox.redis()
        self.servers = ("--dsn", self.dsn, "-u", self.redis.url)
        self.db = psycopg.connect(self.dsn, autocommit=True)

    def cachectl(self, *words: object) -> None:
        run(CACHECTL, *words, *self.servers, "--yes")

    def follow_users(self, capacity: int) -> None:
        if self.ask("SELECT to_regclass('users')"):
            self.cachectl("follow", "uninstall", "--table", "users")
        self.db.execute("DROP TABLE IF EXISTS users")
        self.db.execute("CREATE TABLE users (id bigint PRIMARY KEY, email text)")
        self.db.execute("ALTER TABLE users REPLICA IDENTITY FULL")
        self.cachectl("follow", "install", "--table", "users", "--source", self.source, *_DUTIES)
        self.cachectl("bloom", "build", "--table", "users", "--capacity", capacity)

    @contextlib.contextmanager
    def follower(self) -> Iterator[int]:
        process = subprocess.Popen(
            [CACHECTL, "follow", "run", *self.servers], stderr=subprocess.PIPE
        )
        try:
            wait_until(lambda: self.ask("SELECT leader FROM cachectl.state"), "the follower")
            yield process.pid
        finally:
            process.terminate()
            process.communicate()

    def has_caught_up(self, since: object) -> bool:
        query = "SELECT caught_up_at > %s FROM cachectl.state"
        return bool(self.db.execute(query, [since]).fetchone()[0])

    def ask(self, query: str) -> object:
        return self.db.execute(query).fetchone()[0]


def latency(bench: Bench, rate: int = 1000, seconds: int = 20) -> None:
    """From just before each commit is sent until the bus announces that its key is gone."""
    count, sent, heard = rate * seconds, {}, {}
    bench.follow_users(10 * count)
    listener = bench.redis.client().pubsub(ignore_subscribe_messages=True)
    listener.subscribe("cachectl:bus:0")

    def listen() -> None:
        for message in listener.listen():
            now = time.perf_counter()
            heard.update((key, now) for key in json.loads(message["data"])["keys"] if key in sent)
            if len(heard) == count:
                return

    def write(first: int, step: int) -> None:
        with psycopg.connect(bench.dsn, autocommit=True) as db:
            for number in range(first, count, step):
                time.sleep(max(began + number / rate - time.perf_counter(), 0))
                sent[f"user:{number}"] = time.perf_counter()
                db.execute(_INSERT.replace("%s", "%s::bigint"), [number, number])

    with bench.follower():
        threads = [threading.Thread(target=write, args=(first, 8)) for first in range(8)]
        threads.append(threading.Thread(target=listen))
        began = time.perf_counter()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    cuts = statistics.quantiles(((heard[key] - sent[key]) * 1000 for key in sent), n=100)
    achieved = count / (max(sent.values()) - began)
    print(
        f"{achieved:,.0f} writes/s: commit to eviction p50 {cuts[49]:.0f} ms, p99 {cuts[98]:.0f} ms"
    )


def drain(bench: Bench, rows: int) -> None:
    bench.follow_users(2 * rows)
    bench.db.execute(_INSERT % (1, rows))
    began, peak_kb, since = time.perf_counter(), 0, bench.ask("SELECT now()")
    with bench.follower() as pid:
        while not bench.has_caught_up(since):
            peak_kb = max(
                peak_kb, int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)]))
            )
            time.sleep(0.1)
        took_s = time.perf_counter() - began
    run(CACHECTL, "bloom", "verify", "users", *bench.servers)
    print(f"backlog of {rows:,}: {rows / took_s:,.0f} rows/s, {peak_kb / 1000:.0f} MB", flush=True)


def overhead(bench: Bench) -> None:
    def pgbench(*options: object, script: str = "") -> float:
        result = run(postgres_program("pgbench"), "-n", *options, bench.dsn, stdin=script)
        return float(re.search(r"tps = ([\d.]+)", result.output)[1])

    subprocess.run(
        [postgres_program("pgbench"), "-iqs10", bench.dsn], capture_output=True, check=True
    )
    bench.db.execute("CREATE TABLE events (id bigserial PRIMARY KEY, note text)")
    loads = {
        "pgbench TPC-B": ("pgbench_accounts", "account:{aid}", (), ""),
        "one-row inserts": (
            "events",
            "event:{id}",
            ("-f", "-"),
            "INSERT INTO events DEFAULT VALUES",
        ),
    }
    for label, (table, template, options, script) in loads.items():
        options, rounds = ("-c", 8, "-T", 4, *options), []
        for _ in range(3):
            bare = pgbench(*options, script=script)
            duties = ("--bloom", table, "--evict", template, "--source", bench.source)
            bench.cachectl("follow", "install", "--table", table, *duties)
            stopped, since = pgbench(*options, script=script), bench.ask("SELECT now()")
            with bench.follower():
                wait_until(lambda since=since: bench.has_caught_up(since), "the drain")
                rounds.append((bare, stopped, pgbench(*options, script=script)))
            bench.cachectl("follow", "uninstall", "--table", table)
        bare, stopped, both = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{label}: {bare:,.0f} tps bare, {stopped / bare:.2f}× with the follower stopped, "
            f"{both / bare:.2f}× with it on the same cores",
            flush=True,
        )


def absences(bench: Bench, rate: int = 20_000, seconds: int = 5) -> None:
    """Ids that do not exist: one at a time, then a flood in batches of 100 from four threads."""
    bench.follow_users(100_000)
    users, ids = BloomGuard("users"), itertools.count()
    statements = "SELECT xact_commit FROM pg_stat_database WHERE datname = current_database()"
    with bench.follower(), Cache(bench.redis.url) as cache:

        def ask(count: int) -> float:
            keys, began = [f"{next(ids)}" for _ in range(count)], time.perf_counter()
            cache.get_or_load_many(keys, lambda _: {}, 60, guard=users.id, family="users")
            return time.perf_counter() - began

        def flood(until: float) -> None:
            while time.monotonic() < until:
                time.sleep(max(400 / rate - ask(100), 0))

        wait_until(lambda: ask(1) and cache.stats().total.turned_away, "a lease")
        times = sorted(time.sleep(0.002) or ask(1) for _ in range(1000))
        print(f"an absent id: p50 {times[500] * 1000:.1f} ms, p99 {times[990] * 1000:.1f} ms")
        before, commits = cache.stats().total, bench.ask(statements)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(flood, [time.monotonic() + seconds] * 4))
        after = cache.stats().total
        print(
            f"a flood: {(after.turned_away - before.turned_away) / seconds:,.0f} turned away a "
            f"second, {after.loads - before.loads} loads, "
            f"{(bench.ask(statements) - commits) / seconds:.0f} transactions a second"
        )


def local_copy(bench: Bench, rows: int = 1_000_000, count: int = 200_000) -> None:
    """A cached function's whole call, for absent ids that a copy in the process turns away."""
    bench.follow_users(rows)
    bench.db.execute(_INSERT % (1, rows))
    with bench.follower(), Cache(bench.redis.url) as cache:

        @cache.cached("user:{id}", ttl=60, guard=BloomGuard("users", local=True))
        def user(id: int) -> int | None:
            return id

        def timed_us(ids: Sequence[int]) -> float:
            began = time.perf_counter()
            for id in ids:
                user(id)
            return (time.perf_counter() - began) / len(ids) * 1e6

        strangers = itertools.count(2 * rows)
        wait_until(lambda: user(next(strangers)) is None, "a lease", 120)
        time.sleep(2)
        absent = [id for id in itertools.islice(strangers, count) if user(id) is None]
        took_us = statistics.median(timed_us(absent) for _ in range(5))
        print(f"an absent id, by a copy in the process: {took_us:.2f} µs")


def star(bench: Bench, others: int = 1_000_000) -> None:
    """From a commit until a key that only a walk can find is gone."""
    bench.follow_users(10_000)
    bench.cachectl("follow", "install", "--table", "users", "--evict", "card:*:users:{id}")
    client, times = bench.redis.client(), []
    for start in range(0, others, 10_000):
        client.mset({f"other:{number}": 1 for number in range(start, start + 10_000)})
    with bench.follower():
        for id in range(9):
            client.set(key := f"card:9f2c:users:{id}", 1)
            began = time.perf_counter()
            bench.db.execute(_INSERT % (id, id))
            wait_until(lambda key=key: not client.exists(key), "the walk", 120)
            times.append(time.perf_counter() - began)
    print(f"a * among {others:,} keys: p50 {statistics.median(times):.1f} s, {max(times):.1f} s")


def ddl(bench: Bench, partitions: int = 200) -> None:
    """What the event trigger adds to an ALTER TABLE of a table that is not followed."""

    def altering_ms() -> float:
        began = time.perf_counter()
        for _ in range(50):
            bench.db.execute("ALTER TABLE other SET (fillfactor = 90)")
        return (time.perf_counter() - began) / 50 * 1000

    bench.db.execute("CREATE TABLE other (); SET synchronous_commit = off")
    bench.db.execute("CREATE TABLE logs (id int PRIMARY KEY) PARTITION BY LIST (id)")
    for id in range(partitions):
        bench.db.execute(f"CREATE TABLE logs_{id} PARTITION OF logs FOR VALUES IN ({id})")
    bare = altering_ms()
    bench.follow_users(10_000)
    plain = altering_ms()
    duties = ("--evict", "log:{id}", "--source", bench.source)
    bench.cachectl("follow", "install", "--table", "logs", *duties)
    print(
        f"ALTER TABLE: {bare:.1f} ms bare, {plain:.1f} ms with one table followed, "
        f"{altering_ms():.1f} ms with one of {partitions} partitions too"
    )


def drains(bench: Bench) -> None:
    for rows in (200_000, 2_000_000):
        drain(bench, rows)


def main() -> None:
    """Arguments can name the sources and the parts to run."""
    parts = [absences, local_copy, latency, drains, overhead, star, ddl]
    parts = [part for part in parts if part.__name__ in sys.argv] or parts
    for source in [name for name in _SOURCES if name in sys.argv] or _SOURCES:
        print(f"-- {source}")
        for part in parts:
            with Sandbox() as sandbox:
                part(Bench(sandbox, source))


if __name__ == "__main__":
    main()
