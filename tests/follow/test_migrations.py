"""Generated migrations, with Postgres as the judge of every key and every guard's answer.

MIGRATION_SEEDS=10 runs more and longer ones, as `make test-versions` does.
"""

import contextlib
import json
import os
import random
import subprocess
from unittest import mock

import psycopg
import pytest

from cachectl.client import BloomGuard, Cache
from cachectl.follow.evictor import Evictor
from cachectl.follow.follower import Follower
from cachectl.sandbox.processes import wait_until
from tests.bloom.support import STRANGER
from tests.client.support import CALM
from tests.follow.migrations import IDS, Migrations
from tests.follow.support import PATIENT, both_sources, launch

SEEDS = range(int(os.environ.get("MIGRATION_SEEDS", "1")))
LENGTH = 7 if len(SEEDS) == 1 else 15
ITEMS = BloomGuard("items")
CONFIRMED = "cachectl:bloom:{items}:confirmed"
UNTOUCHED = f"item:{STRANGER}"  # only a sweep takes it


class Application:
    """Caches each row, and each absence, whenever it can read the table."""

    def __init__(self, shop):
        self.shop = shop

    def rows(self):
        with contextlib.suppress(psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn):
            return dict(self.shop.db.execute("SELECT id, to_jsonb(items) FROM items"))
        return None

    def fill(self):
        if (rows := self.rows()) is not None:
            pipe = self.shop.redis.pipeline(transaction=False)
            for id in IDS:
                pipe.set(f"item:{id}", json.dumps(rows.get(id)), nx=True)
            pipe.execute()

    def stale_ids(self):
        """A value is stale if a column that it shares with the table now reads differently."""
        rows, values = self.rows(), self.shop.redis.mget([f"item:{id}" for id in IDS])
        held = {id: json.loads(value) for id, value in zip(IDS, values, strict=True) if value}
        return [id for id, was in held.items() if _differs(was, rows.get(id))]

    def turned_away(self, ids):
        with Cache(self.shop.url, **CALM) as cache:
            keys = [f"probe:{id}" for id in ids]
            found = cache.get_or_load_many(
                keys, lambda keys: dict.fromkeys(keys, 1), 60, guard=lambda k: ITEMS.id(k[6:])
            )
        if keys:
            self.shop.redis.delete(*keys)
        return [id for id in ids if not found[f"probe:{id}"]]


def _differs(was, now):
    if was is None or now is None:
        return was != now
    return any(was[name] != now[name] for name in was.keys() & now.keys())


class InSteps:
    """Takes its steps in the test's thread, so a seed always runs the same way."""

    def __init__(self, shop, follower, rng):
        self.shop, self.follower, self.rng, self.running = shop, follower, rng, True

    def stop(self):
        self.running = False
        self.follower.inner.resign()
        self.shop.sql("UPDATE cachectl.state SET seen_at = seen_at - interval '1h'")

    def kill(self):
        """In the middle of its next turn."""
        where = self.rng.choice([(Evictor, "evict"), (Follower, "_heartbeat")])
        self.follower.inner._check_at = 0
        dying = mock.patch.object(*where, side_effect=InterruptedError)
        with dying, contextlib.suppress(InterruptedError):
            self.follower.inner.poll()
        self.stop()

    @contextlib.contextmanager
    def answering(self):
        """With no regular check due, as just after one."""
        self.shop.redis.delete(CONFIRMED)
        if self.running:
            self.follower.inner._check_at = float("inf")
            while self.follower.inner.poll_and_confirm():
                pass
        confirmed = self.shop.redis.set(CONFIRMED, 2**50, xx=True)
        yield bool(confirmed)
        if self.running and self.rng.random() < 0.3:
            self.follower.check()

    def catch_up(self):
        if not self.running:
            self.follower.reconnect()
        self.running = True
        self.follower.settle()
        self.shop.redis.set(CONFIRMED, 2**50)


class InAProcess:
    def __init__(self, shop):
        self.shop, self.process = shop, None

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def answering(self):
        return contextlib.nullcontext(self.process.poll() is None)

    def catch_up(self):
        if not self.process or self.process.poll() is not None:
            self.process = launch(self.shop, stderr=subprocess.DEVNULL)
        idle = "SELECT caught_up_at > %s AND NOT EXISTS (TABLE cachectl.sweeps) FROM cachectl.state"
        for _ in range(2):  # by the second, a check has begun after the migration and has ended
            (now,) = self.shop.sql("SELECT now()")
            wait_until(lambda now=now: self.shop.sql(idle, now)[0], "the follower", 90)
        wait_until(lambda: self.shop.run("follow", "status").code == 0, "health", 90)


def run_migrations(shop, rng, follower, event_trigger, partitioned, count):
    migrations, app = Migrations(shop, rng, partitioned, event_trigger), Application(shop)
    for statement in migrations.create():
        shop.sql(statement)
    duties = ("--bloom", "items", "--evict", "item:{id}", "--source", shop.source)
    watching = () if event_trigger else ("--no-event-trigger",)
    shop.json("follow", "install", "--table", "items", *duties, *watching, *PATIENT)
    shop.build(*(["--counting"] if rng.random() < 0.5 else []), table="items")
    follower.catch_up()
    for _ in range(count):
        migration, state = migrations.draw(), rng.choice(["running", "stopped", "killed"])
        statements = migration.statements
        commits = ["; ".join(statements)] if rng.random() < 0.3 else statements
        story = f"with the follower {state}: {commits}"
        kill_after = rng.randrange(len(commits)) if state == "killed" else None
        shop.redis.set(UNTOUCHED, "null")
        app.fill()
        if state == "stopped":
            follower.stop()
        for place, commit in enumerate(commits):
            shop.sql(commit)
            if place == kill_after:
                follower.kill()
            with follower.answering() as answers:
                if answers:
                    assert app.turned_away(list(app.rows() or ())) == [], story
            app.fill()
        follower.catch_up()
        assert app.stale_ids() == [], story
        assert not migration.harmless or shop.redis.exists(UNTOUCHED), f"a needless sweep {story}"
        assert app.turned_away(list(app.rows())) == [], story
        wait_until(lambda: app.turned_away([STRANGER]), f"a guard that works {story}")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("partitioned", [False, True], ids=["plain", "partitioned"])
@pytest.mark.parametrize("event_trigger", [False, True], ids=["unwatched", "watched"])
@both_sources
def test_no_key_is_stale_and_no_row_absent(shop, follower, event_trigger, partitioned, seed):
    rng = random.Random(f"{seed} {shop.source} {event_trigger} {partitioned}")
    run_migrations(shop, rng, InSteps(shop, follower, rng), event_trigger, partitioned, LENGTH)


@pytest.mark.system
@pytest.mark.parametrize("seed", SEEDS)
@both_sources
def test_nor_with_a_process_that_is_stopped_and_killed(shop, seed):
    rng = random.Random(f"{seed} {shop.source}")
    run_migrations(shop, rng, InAProcess(shop), True, rng.random() < 0.5, 5)
