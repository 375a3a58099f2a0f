"""Processes read and write a real table through the cache, while writers die and Redis restarts."""

import contextlib
import json
import random
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import pytest

from cachectl.client import InvalidationFailed
from cachectl.client.databases.watch import Watch
from cachectl.sandbox.processes import wait_until
from tests.bloom.support import Shop
from tests.client import simulation
from tests.client.simulation import A_MOMENT_S, ROWS, UNCOMMITTED, Application, bump, violations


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

    def in_a_block(self, id):
        with self.cache.invalidating(f"row:{id}"):
            version = bump(self.db, id)
            self.db.commit()
            marked = self.cache.settings.mark_writes
            if marked:
                self.app.note(wrote=id, version=version, replayed=True)
        if not marked:
            self.app.note(wrote=id, version=version, replayed=True)

    def during_a_load(self, id):
        self.cache.invalidate(f"row:{id}")
        while not self.shop.redis.exists(f"row:{id}"):
            time.sleep(0.001)
        time.sleep(0.004)
        self.then_evicting(id)

    def then_evicting(self, id):
        version = bump(self.db, id)
        self.db.commit()
        with contextlib.suppress(InvalidationFailed):
            self.cache.invalidate(f"row:{id}")
        self.app.note(wrote=id, version=version, replayed=True)

    def with_a_plain_del(self, id):
        version = bump(self.db, id)
        self.db.commit()
        self.shop.redis.delete(f"row:{id}")
        self.app.note(wrote=id, version=version, replayed=False)

    def rolled_back(self, id):
        self.db.execute("UPDATE rows SET version = %s WHERE id = %s", [UNCOMMITTED, id])
        self.cache.invalidate(f"row:{id}")
        self.app.version(self.db, id)
        self.db.rollback()

    def killed(self, id):
        point = self.rng.choice(["before the commit", *["after the commit"] * 3])
        print(json.dumps([id, point]), file=self.writers.stdin, flush=True)
        assert self.writers.stdout.readline()

    def write(self, rows):
        ways = [self.in_a_block, self.with_a_plain_del, self.rolled_back, self.killed]
        ways += [self.during_a_load] * 2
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


@pytest.fixture
def simulate(postgres, server, cachectl):
    with Shop(postgres, server, cachectl) as shop:
        yield lambda seed, **settings: violations(Run(shop, seed, settings).history())


@pytest.mark.parametrize("seed", [1, 2])
def test_no_read_is_stale(simulate, seed):
    assert simulate(seed) == []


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
