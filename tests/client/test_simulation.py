"""Processes read and write a real table through the cache, while writers die and Redis restarts."""

import contextlib
import json
import random
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path

import pytest
import redis

from cachectl.client import InvalidationFailed
from cachectl.client.databases.watch import Watch
from cachectl.sandbox.processes import wait_until
from tests.bloom.support import Shop
from tests.client import simulation
from tests.client.simulation import (
    A_MOMENT_S,
    ROWS,
    UNCOMMITTED,
    Application,
    bump,
    changed_by,
    violations,
)
from tests.client.support import start
from tests.client.test_full_server import churn


class Run:
    def __init__(self, shop, seed, settings):
        shop.sql("CREATE TABLE rows AS SELECT generate_series(0, 99) AS id, 0 AS version")
        self.shop, self.rng, self.db = shop, random.Random(seed), shop.session(autocommit=False)
        self.app = Application(shop.url, shop.dsn, str(Path("history").absolute()), settings)
        self.cache = shop.enter_context(self.app.open())
        self.app.note(started=True)
        for local_ttl in (0, 900):
            self.spawn("reader", seed + local_ttl, local_ttl)
        self.writers = self.spawn("writers")

    def spawn(self, role, *arguments):
        words = [
            sys.executable,
            simulation.__file__,
            json.dumps([role, asdict(self.app), *arguments]),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return self.shop.enter_context(subprocess.Popen(words, **pipes))

    def events(self):
        return list(map(json.loads, Path(self.app.history).read_text().split("\n")[:-1]))

    def let_all_be_read(self, after_s=0):
        since = time.monotonic() + after_s
        time.sleep(after_s)

        def read():
            return {(e["read"], e["tier"]) for e in self.events() if e.get("began", 0) > since}

        wait_until(lambda: time.sleep(0.1) or len(read()) == 2 * len(ROWS), "the readers")

    def evict(self, id):
        keys, tags = changed_by(id)
        return self.cache.invalidate(*keys) if keys else self.cache.invalidate_tags(*tags)

    def in_a_block(self, id):
        keys, tags = changed_by(id)
        with self.cache.invalidating(*keys, tags=tags):
            version = bump(self.db, id)
            self.db.commit()
            marked = self.cache.settings.mark_writes
            if marked:
                self.app.note(wrote=id, version=version, replayed=True)
        if not marked:
            self.app.note(wrote=id, version=version, replayed=True)

    def during_a_load(self, id):
        self.evict(id)
        self.shop.redis.delete(f"row:{id}")
        give_up_at = time.monotonic() + 1  # a full server may take no lock
        while not self.shop.redis.exists(f"row:{id}") and time.monotonic() < give_up_at:
            time.sleep(0.001)
        time.sleep(0.004)
        self.then_evicting(id)

    def then_evicting(self, id):
        version = bump(self.db, id)
        self.db.commit()
        with contextlib.suppress(InvalidationFailed):
            self.evict(id)
        self.app.note(wrote=id, version=version, replayed=True)

    def with_a_plain_del(self, id):
        version = bump(self.db, id)
        self.db.commit()
        self.shop.redis.delete(f"row:{id}", f"page:{id}")
        self.app.note(wrote=id, version=version, replayed=False)

    def rolled_back(self, id):
        self.db.execute("UPDATE rows SET version = %s WHERE id = %s", [UNCOMMITTED, id])
        self.evict(id)
        self.app.page(self.db, id)
        self.db.rollback()

    def killed(self, id):
        point = self.rng.choice(["before the commit", *["after the commit"] * 3])
        print(json.dumps([id, point]), file=self.writers.stdin, flush=True)
        assert self.writers.stdout.readline()

    def write(self, rows, kills=True):
        ways = [self.in_a_block, self.with_a_plain_del, self.rolled_back]
        ways += [self.killed if kills else self.in_a_block, *[self.during_a_load] * 2]
        for place, id in enumerate(rows):
            ways[place % len(ways)](id)

    def history(self):
        rows, server = self.rng.sample(ROWS, len(ROWS)), self.shop.server
        self.let_all_be_read()
        self.app.note(redis="dumped")
        self.shop.redis.save()
        self.write(rows[:12])
        self.app.note(redis="killed")
        server.kill()
        self.then_evicting(rows[12])
        server.start()
        wait_until(lambda: not self.cache.stats().pending_invalidations, "the writer's replay")
        self.app.note(redis="back")
        self.let_all_be_read()
        self.write(rows[12:])
        self.let_all_be_read(A_MOMENT_S)
        return self.events()

    def history_while_full(self, policy):
        client, done = self.shop.redis, threading.Event()
        client.config_set("maxmemory", client.info("memory")["used_memory"] + 3_000_000)

        def keep_full():
            while not done.wait(0.05):
                with contextlib.suppress(redis.OutOfMemoryError):
                    churn(client, 3000 if client.dbsize() < 1000 else 30)

        churning = start(keep_full)
        self.let_all_be_read()
        # Nothing can keep a mark from a policy that picks at random.
        self.write(self.rng.sample(ROWS, 18), kills="random" not in policy)
        self.let_all_be_read(A_MOMENT_S)
        done.set()
        churning.result()
        assert client.info("stats")["evicted_keys"] or policy == "noeviction"
        return self.events()


@pytest.fixture
def simulate(postgres, server, cachectl):
    with Shop(postgres, server, cachectl) as shop:
        yield lambda seed, **settings: violations(Run(shop, seed, settings).history())


@pytest.mark.parametrize("seed", [1, 2])
def test_no_read_is_stale(simulate, seed):
    assert simulate(seed) == []


@pytest.mark.parametrize(
    "policy",
    ["noeviction", "volatile-ttl"]
    + [f"{keys}-{order}" for keys in ("allkeys", "volatile") for order in ("lru", "lfu", "random")],
)
def test_nor_on_a_full_server(postgres, sandbox, cachectl, policy):
    with Shop(postgres, sandbox.redis(f"maxmemory-policy {policy}"), cachectl) as shop:
        assert violations(Run(shop, 3, {}).history_while_full(policy)) == []


@pytest.mark.parametrize(
    "off",
    [
        {"mark_writes": False},
        {"refuse_stale_sets": False},
        {"replay_window": 0},
        {"tracking": False},
    ],
    ids=str,
)
def test_each_protection_is_needed(simulate, off):
    assert simulate(1, **off)


def test_so_is_the_look_at_the_callers_transaction(simulate, monkeypatch):
    async def blind(_):
        return False

    monkeypatch.setattr(Watch, "saw_private_rows", blind)
    assert UNCOMMITTED in {read["version"] for read in simulate(1)}
