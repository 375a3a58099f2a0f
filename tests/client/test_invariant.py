"""Readers, writers and faults at random: no read is older than an eviction that preceded it."""

import contextlib
import random
import threading
import time

import pytest

from cachectl.client import InvalidationFailed
from tests.client.support import start

KEYS = [f"row:{n}" for n in range(3)]
WRITES_EACH = 120


class World:
    """Rows hold a version. `floors[cache][key]` is the least version that the cache may return."""

    def __init__(self, caches):
        self.caches = caches
        self.rows = dict.fromkeys(KEYS, 0)
        self.floors = {cache: dict.fromkeys(KEYS, 0) for cache in caches}
        self.lock = threading.Lock()
        self.done = threading.Event()

    def write(self, rng):
        for _ in range(WRITES_EACH):
            cache, key = rng.choice(self.caches), rng.choice(KEYS)
            with self.lock:
                self.rows[key] += 1
                version = self.rows[key]
            bound = [cache]  # even when the eviction fails
            with contextlib.suppress(InvalidationFailed):
                cache.invalidate(key)
                bound += self.caches[2:]  # they have no tier, which hears a moment later
            with self.lock:
                for each in bound:
                    self.floors[each][key] = max(self.floors[each][key], version)
            time.sleep(rng.random() * 0.02)

    def read(self, rng, cache):
        def load(keys):
            rows = {key: self.rows[key] for key in keys}
            time.sleep(rng.random() * 0.005)
            return rows

        while not self.done.is_set():
            floors = dict(self.floors[cache])
            if rng.random() < 0.3:
                found = cache.get_or_load_many(rng.sample(KEYS, 2), load, 300)
            else:
                key = rng.choice(KEYS)
                found = {key: cache.get_or_load(key, lambda key=key: load([key])[key], 300)}
            for key, version in found.items():
                assert version >= floors[key], f"{key} went back in time"
            time.sleep(rng.random() * 0.002)

    def disturb(self, rng, proxy, admin):
        while not self.done.wait(rng.random() * 0.3):
            rng.choice(
                [
                    proxy.kill,
                    proxy.freeze,
                    admin.script_flush,
                    lambda: admin.client_kill_filter(_type="pubsub"),
                    lambda: admin.delete(rng.choice(KEYS)),
                ]
            )()
            self.done.wait(rng.random() * 0.12)
            proxy.restore()


@pytest.mark.parametrize("seed", [1, 2])
def test_no_read_is_older_than_a_finished_eviction(open_cache, proxy, admin, seed):
    # β is so high that refreshes race with the writes too.
    brisk = {"beta": 50_000, "lease": 0.2, "breaker_cooldown": 0.02}
    shaky = brisk | {"redis_timeout": 0.08, "local_ttl": 600}
    world = World(
        [
            open_cache(proxy.url, **shaky),
            open_cache(proxy.url, **shaky),
            open_cache(local_ttl=0, **brisk),
            open_cache(local_ttl=0, bus=False, **brisk),
        ]
    )
    seeds = random.Random(seed)

    def rng():
        return random.Random(seeds.random())

    others = [start(world.read, rng(), cache) for cache in world.caches * 2]
    others.append(start(world.disturb, rng(), proxy, admin))
    try:
        for writer in [start(world.write, rng()) for _ in range(2)]:
            writer.result()
    finally:
        world.done.set()
    for each in others:
        each.result()
    totals = [cache.stats().total for cache in world.caches]
    assert sum(total.hits for total in totals) > 0
    assert sum(total.stale_sets_refused for total in totals) > 0
