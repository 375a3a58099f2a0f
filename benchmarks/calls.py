"""Each call of the library, small and large, against redis-py doing the least that it could.

Run: python -m benchmarks.calls
"""

import asyncio
import itertools
import json

import redis.asyncio

from benchmarks.shapes import compare, product
from cachectl.client import AsyncCache, Cache, PickleCodec
from cachectl.sandbox import Sandbox

TTL_S = 300
_ROUNDS = 5
_numbers = itertools.count()


def fresh(count, family="row"):
    return [f"{family}:{next(_numbers)}" for _ in range(count)]


def load_all(keys):
    return dict.fromkeys(keys, product(1))


def bare_many(client, keys):
    with client.pipeline(transaction=False) as pipeline:
        for key in keys:
            pipeline.get(key)
        found = dict(zip(keys, pipeline.execute(), strict=True))
        for key, value in load_all([key for key in keys if found[key] is None]).items():
            pipeline.set(key, json.dumps(value), ex=TTL_S)
        pipeline.execute()
    return [json.loads(value) for value in found.values() if value]


def versus(title, theirs, ours):
    theirs(), ours()
    compare(title, None, theirs, ours, rounds=_ROUNDS)


def batches(client, cache, count):
    own, bare = fresh(count), fresh(count)

    def ours(keys):
        return cache.get_or_load_many(keys, load_all, TTL_S)

    versus(f"{count:,} hits", lambda: bare_many(client, bare), lambda: ours(own))
    versus(f"{count:,} misses", lambda: bare_many(client, fresh(count)), lambda: ours(fresh(count)))


def evictions(client, cache, count):
    def bare():
        client.delete(*fresh(count))

    def around_a_write():
        with cache.invalidating(*fresh(count)):
            pass

    versus(f"invalidate {count:,}", bare, lambda: cache.invalidate(*fresh(count)))
    versus(f"invalidate_tags {count:,}", bare, lambda: cache.invalidate_tags(*fresh(count)))
    versus(f"invalidating {count:,}", lambda: (bare(), bare()), around_a_write)


def tagged(client, cache, count):
    (key,), tags = fresh(1), fresh(count)
    versus(
        f"a hit with {count:,} tags",
        lambda: client.mget(key, *tags),
        lambda: cache.get_or_load(key, int, TTL_S, tags=tags),
    )


def counters(client, cache, count):
    views, keys = cache.counter(*fresh(1), lambda *_: None, every=900, buffered=True), fresh(count)

    def bare():
        with client.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.hincrby("views", key)
            pipeline.hgetall("views").delete("views").execute()

    def ours():
        for key in keys:
            views.add(key)
        views.flush()

    versus(f"count and flush {count:,}", bare, ours)


def large_values(client, cache):
    page = "<p>Some of a rendered page, with a café in it.</p>\n" * 20_000
    caches = {
        "1 MB of text": cache,
        "the same, pickled": cache.clone(codec=PickleCodec("s" * 32)),
    }
    for title, each in caches.items():
        versus(
            f"{title}: a miss",
            lambda: client.set(*fresh(1), page, ex=TTL_S),
            lambda each=each: each.get_or_load(*fresh(1), lambda: page, TTL_S),
        )
        client.set("page", page)
        versus(
            f"{title}: a hit",
            lambda: client.get("page").decode(),
            lambda each=each, title=title: each.get_or_load(title, lambda: page, TTL_S),
        )


def many_functions(client, cache):
    for number in range(300):
        cache.cached(f"table{number}:{{id}}", ttl=TTL_S)(lambda id: id)
    for count in (1, 1000):
        versus(
            f"invalidate {count:,}, 300 functions",
            lambda count=count: client.delete(*fresh(count)),
            lambda count=count: cache.invalidate(*fresh(count, "table7")),
        )


def tasks(url, count):
    client = redis.asyncio.Redis(connection_pool=redis.asyncio.BlockingConnectionPool.from_url(url))
    cache, keys = AsyncCache(url, local_ttl=0, redis_timeout=5), fresh(count)

    async def load():
        return 1

    async def each(call):
        await asyncio.gather(*map(call, keys))

    with asyncio.Runner() as runner:
        versus(
            f"{count:,} tasks, each a hit",
            lambda: runner.run(each(client.get)),
            lambda: runner.run(each(lambda key: cache.get_or_load(key, load, TTL_S))),
        )
        runner.run(cache.close())


def main():
    with Sandbox() as sandbox:
        server, cluster = sandbox.redis(), sandbox.cluster()
        client = redis.Redis.from_url(server.url)
        with Cache(server.url, local_ttl=0, strict=True, redis_timeout=5) as cache:
            for job in (batches, evictions, counters):
                for count in (10, 10_000):
                    job(client, cache, count)
            tagged(client, cache, 1)
            tagged(client, cache, 100)
            large_values(client, cache)
            many_functions(client, cache)
        tasks(server.url, 2000)
        print("On a cluster")
        with Cache(cluster.url, local_ttl=0, strict=True, redis_timeout=5) as cache:
            for job in (batches, evictions):
                job(redis.RedisCluster.from_url(cluster.url), cache, 1000)


if __name__ == "__main__":
    main()
