"""Large values and evictions, beside dogpile.cache (which pickles) and django-redis.

Needs the `bench` extra. Run: python -m benchmarks.shapes
"""

import dataclasses
import datetime
import decimal
import itertools
import statistics
import time
import uuid
import zoneinfo

import pydantic
from django.conf import settings
from django_redis.cache import RedisCache

from benchmarks.client_peers import TTL_S, dogpile_region
from cachectl.client import Cache
from cachectl.django import CacheBackend
from cachectl.sandbox import Sandbox

NOON = datetime.datetime(2026, 5, 1, 12, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo"))


class Product(pydantic.BaseModel):
    id: int
    name: str
    price: float
    tags: list[str]


class Member(pydantic.BaseModel):
    id: int
    email: pydantic.EmailStr


@dataclasses.dataclass
class Event:
    id: int
    at: datetime.datetime


def product(n):
    return {"id": n, "name": f"Product number {n}", "price": n / 4, "tags": ["tea", f"lot {n % 9}"]}


def order(n):
    due = None if n % 3 else NOON.date()
    return {"id": uuid.UUID(int=n), "total": decimal.Decimal(n) / 4, "at": NOON, "due": due}


def values():
    """Each with its type, and the targets of its miss and its hit."""
    members = [Member(id=n, email=f"member{n}@example.com") for n in range(100)]
    events = [Event(n, NOON + datetime.timedelta(hours=n)) for n in range(1000)]
    return {
        "1 MB of dicts": ([*map(product, range(13_000))], None, 3, None),
        "1,000 models": ([Product(**product(n)) for n in range(1000)], list[Product], 3, None),
        "100 models with EmailStr": (members, list[Member], None, 1),
        "1,000 zoned times": (events, list[Event], None, 1),
        "1,000 rows of .values()": ([*map(order, range(1000))], None, None, None),
    }


def compare(title, target, theirs, ours, calls=1, prepare=lambda: None, rounds=15):
    """The median ratio of interleaved rounds."""
    pairs = []
    for _ in range(rounds):
        times = []
        for call in (theirs, ours):
            prepare()
            began = time.perf_counter()
            for _ in range(calls):
                call()
            times.append((time.perf_counter() - began) / calls)
        pairs.append(times)
    ratio = statistics.median(b / a for a, b in pairs)
    took_ms = statistics.median(b for _, b in pairs) * 1000
    goal = f"target {target}×" if target else ""
    print(f"  {title:36}{took_ms:9.2f} ms {ratio:6.2f}×  {goal}")


def reads(region, cache, title, value, type, miss_target, hit_target):
    numbers = itertools.count()

    def theirs(n):
        return region.get_or_create(f"theirs:{title}:{n}", lambda: value)

    def ours(n):
        return cache.get_or_load(f"ours:{title}:{n}", lambda: value, TTL_S, type=type)

    assert ours("hit") == ours("hit") == theirs("hit")
    compare(
        f"{title}: a miss", miss_target, lambda: theirs(next(numbers)), lambda: ours(next(numbers))
    )
    compare(f"{title}: a hit", hit_target, lambda: theirs("hit"), lambda: ours("hit"))


def evictions(region, cache, server):
    keys, client = [f"row:{n}" for n in range(1000)], server.client()

    def fill(prefix=""):
        client.mset({prefix + key: 1 for key in keys})

    compare("Evicting one key", 2, lambda: region.delete("k"), lambda: cache.invalidate("k"), 100)
    pair = lambda: region.delete_multi(keys), lambda: cache.invalidate(*keys)
    compare("Evicting 1,000", 2, *pair, prepare=fill)
    settings.configure()
    theirs, ours = RedisCache(server.url, {}), CacheBackend(server.url, {})
    pair = lambda: theirs.delete_many(keys), lambda: ours.delete_many(keys)
    compare("delete_many of 1,000", 2, *pair, prepare=lambda: fill(":1:"))


def main():
    with Sandbox() as sandbox:
        server = sandbox.redis()
        region = dogpile_region(server.url)
        with Cache(server.url, local_ttl=0, strict=True, redis_timeout=5) as cache:
            for title, case in values().items():
                reads(region, cache, title, *case)
        with Cache(server.url) as cache:
            evictions(region, cache, server)


if __name__ == "__main__":
    main()
