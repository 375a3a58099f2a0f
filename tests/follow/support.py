"""A follower that takes a step only when a test says so, and one in a process of its own."""

import pytest

from cachectl.bloom.draft import Publishing
from cachectl.follow.applier import Applier, FollowOptions
from cachectl.follow.follower import Follower
from cachectl.follow.metrics import FollowerMetrics
from cachectl.follow.outbox import Outbox
from cachectl.follow.rebuilds import Rebuilder
from cachectl.follow.wal.source import Wal
from cachectl.sandbox.processes import wait_until
from cachectl.servers.postgres import open_connection
from tests.support import spawn

DUTIES = ("--bloom", "users", "--evict", "user:{id}", "--evict", "user:email:{email}")
both_sources = pytest.mark.usefixtures("each_source")
PATIENT = ("--yes", "--lock-timeout", "1m")


def install(shop, *duties, table="users", dsn=None):
    """From the shop's source."""
    if shop.source == "wal":
        leaves = "SELECT relid FROM pg_partition_tree(%s) WHERE isleaf"
        for leaf in shop.sql(leaves, table) or [table]:
            shop.sql(f"ALTER TABLE {leaf} REPLICA IDENTITY FULL")
    options = (*(duties or DUTIES), "--source", shop.source, *PATIENT)
    return shop.json("follow", "install", "--table", table, *options, dsn=dsn)


def backlog(shop):
    return shop.sql("SELECT count(*) FROM cachectl.outbox WHERE table_id <> ''")[0]


def cache(shop, *keys):
    for key in keys:
        shop.redis.set(key, "cached")


def cached(shop):
    return {key.decode() for key in shop.redis.scan_iter() if not key.startswith(b"cachectl:")}


class _Requests(list):
    def request(self, table, kept, because):
        self.append((table, kept, because))


class Stepped:
    """Its lease outlasts the test, and it rebuilds only in `settle`."""

    sweep_keys_per_s = 10**9  # so that one check finishes a sweep

    def __init__(self, shop, name="stepped"):
        self.shop, self.name, self.requests, self.inner = shop, name, _Requests(), None

    def reconnect(self):
        shop = self.shop
        db, deployment = open_connection(shop.dsn), shop.enter_context(shop.connect())
        shop.callback(db.close)
        options = FollowOptions(
            poll_s=0.01, lease_s=600, max_load=1, sweep_keys_per_s=self.sweep_keys_per_s
        )
        metrics = FollowerMetrics()
        self.applier = Applier(db, deployment, options, self.requests, metrics)
        if self.inner:
            self.wal.release()
        self.wal = Wal(shop.dsn, db, metrics)
        shop.callback(self.wal.release)
        sources = (Outbox(db, metrics), self.wal)
        self.inner = Follower(self.name, db, sources, self.applier, options.lease_s, metrics)

    def check(self):
        """Read the catalog, and finish the outbox and sweeps. Returns its reasons to rebuild."""
        if self.inner is None:
            self.reconnect()
        self.requests.clear()
        self.inner._check_at = 0
        while self.inner.poll():
            self.inner._check_at = 0  # a batch that is not a check does not wait for the WAL
        while self.applier.sweeper.step():
            pass
        return [because for _, _, because in self.requests]

    def settle(self):
        reasons = self.check()
        for table, kept, _ in list(self.requests):
            Rebuilder(self.shop.dsn, self.shop.connect, Publishing(1), FollowerMetrics())._build(
                table, kept
            )
        assert self.check() == []
        return reasons


def launch(shop, *options, dsn=None, **streams):
    process = spawn(*shop.arguments("follow", "run", *options, dsn=dsn), **streams)
    shop.callback(process.communicate)
    shop.callback(process.kill)
    return process


def await_health(shop):
    wait_until(lambda: shop.run("follow", "status").code == 0, "a healthy follower", 90)
