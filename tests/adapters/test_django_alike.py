"""Django's own Redis backend is the oracle: the same calls meet the same faults in both."""

import contextlib
import pickle
import random

import pytest
import redis
from django.core.cache.backends.redis import RedisCache

from cachectl.client import RedisUnavailable
from cachectl.django import CacheBackend
from cachectl.sandbox.processes import HOST, free_port
from cachectl.sandbox.proxy import FaultProxy

KEYS = ["cart", "visits", "django.contrib.sessions.cache1234"]
VALUES = [None, 0, 7, -1, True, 1.5, "7", b"\xffCC", {"items": [1]}]
STALL_MS = 40
FAULTS = [None] * 6 + ["stall", "writes pause", "no memory", "read-only", "outage"]


def draw_call(rng):
    key, value, timeout = rng.choice(KEYS), rng.choice(VALUES), rng.choice([None, 0, 900, 9000])
    return rng.choice(
        [
            ("get", key, "absent"),
            ("get_many", KEYS),
            ("has_key", key),
            ("set", key, value, timeout),
            ("set", key, value, 900),
            ("set_many", dict.fromkeys(rng.sample(KEYS, 2), value), timeout or None),
            ("add", key, value, timeout or 900),
            ("get_or_set", key, value, timeout or 900),
            ("get_or_set", key, lambda: value, timeout or 900),
            # Not None, for which Django's own says False of a key that already has no TTL.
            ("touch", key, timeout or 0),
            ("incr", key, 2),
            ("delete", key),
            ("delete_many", rng.sample(KEYS, 2)),
        ]
    )


@contextlib.contextmanager
def suffering(fault, admin, proxy):
    if fault in ("stall", "writes pause"):
        admin.client_pause(STALL_MS, all=fault == "stall")
    elif fault == "no memory":
        admin.config_set("maxmemory", 1)
    elif fault == "read-only":
        admin.replicaof(HOST, free_port())
    elif fault == "outage":
        proxy.kill()
    yield
    proxy.restore()
    admin.config_set("maxmemory", 0)
    admin.replicaof("NO", "ONE")
    admin.delete("nothing")  # it waits for a pause to end


def outcome(backend, name, *arguments):
    try:
        return repr(getattr(backend, name)(*arguments))
    except (redis.RedisError, RedisUnavailable, TypeError, ValueError):
        return "raised"


def contents(client):
    """Each value, and its TTL to within the jitter of `get_or_set`."""
    found = {}
    for key in client.scan_iter(":1:*"):
        raw = client.get(key)
        value = pickle.loads(raw) if raw.startswith(b"\x80") else raw
        found[key] = repr(value), len(str(client.ttl(key) // 2))
    return found


@pytest.mark.parametrize("seed", [1, 2])
def test_both_answer_and_keep_the_same(server, seed):
    rng, admin = random.Random(seed), server.client()
    databases = [redis.Redis(HOST, server.port, db) for db in (0, 1)]
    with FaultProxy((HOST, server.port)) as proxy:
        url = f"redis://{HOST}:{proxy.port}"
        # Far below the stall, as 1 s is below a real one.
        options = {"redis_timeout": STALL_MS / 4000, "publish_interval": 0}
        theirs, ours = RedisCache(f"{url}/0", {}), CacheBackend(f"{url}/1", {"OPTIONS": options})
        calm = CacheBackend(f"{url}/1", {"OPTIONS": {"redis_timeout": 20, "breaker_failures": 0}})
        for step in range(200):
            call, fault, before = draw_call(rng), rng.choice(FAULTS), contents(databases[1])
            survives = call[0] == "get_or_set"  # it gives up soon, and makes the value itself
            outcomes = []
            for backend in (theirs, calm if survives and not fault else ours):
                with suffering(fault, admin, proxy):
                    outcomes.append(outcome(backend, *call))
            if survives and fault:
                assert outcomes[1] != "raised"
                assert before.items() <= contents(databases[1]).items(), (step, call, fault)
                if f":1:{call[1]}".encode() not in before:
                    ours.cache.close()  # so that nothing of that call is still on its way
                    for each in databases:
                        each.delete(f":1:{call[1]}")
            elif outcomes != ["raised", "False"]:  # a refusal is no fault with nothing to change
                assert outcomes[0] == outcomes[1], (step, call, fault)
            assert contents(databases[0]) == contents(databases[1]), (step, call, fault)
        for backend in (ours, calm):
            backend.cache.close()
