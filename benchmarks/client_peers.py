"""Each library as `get(key, load)`, with its stampede lock on and 250 ms timeouts."""

import contextlib
import json

import cashews
import dogpile.cache
import redis

from cachectl.client import AsyncCache, Cache

TTL_S = 3600
TIMEOUTS = {"socket_timeout": 0.25, "socket_connect_timeout": 0.25}


def plain(url):
    client = redis.Redis.from_url(url, **TIMEOUTS)

    def get(key, load):
        try:
            if (raw := client.get(key)) is not None:
                return json.loads(raw)
        except redis.RedisError:
            return load()
        value = load()
        with contextlib.suppress(redis.RedisError):
            client.set(key, json.dumps(value), ex=TTL_S)
        return value

    return get


def dogpile_region(url):
    arguments = {
        "connection_pool": redis.ConnectionPool.from_url(url, **TIMEOUTS),
        "distributed_lock": True,
        "thread_local_lock": False,
        "lock_timeout": 2,
        "lock_sleep": 0.01,
    }
    return dogpile.cache.make_region().configure("dogpile.cache.redis", TTL_S, arguments)


def dogpile_redis(url):
    region = dogpile_region(url)
    return lambda key, load: region.get_or_create(key, load)


def dogpile_memory(url):
    region = dogpile.cache.make_region().configure("dogpile.cache.memory", TTL_S)
    return lambda key, load: region.get_or_create(key, load)


def with_cashews(url, lock=True):
    cache = cashews.Cache()
    cache.setup(url, **({} if url == "mem://" else TIMEOUTS))

    @cache(ttl=TTL_S, key="{key}", lock=lock)
    async def get(key, load):
        return await load()

    return get


def ours(url, kind=Cache, **settings):
    cache = kind(url, **settings)
    return lambda key, load: cache.get_or_load(key, load, TTL_S)


def ours_async(url, **settings):
    return ours(url, AsyncCache, **settings)


def ours_decorated(url):
    @Cache(url).cached("decorated:{id}", TTL_S, ignore=["load"])
    def get(id: int, load):
        return load()

    return lambda key, load: get(7, load)


# The builder, and whether its `get` is awaited.
PEERS = {
    "plain redis-py": (plain, False),
    "dogpile.cache": (dogpile_redis, False),
    "cashews": (with_cashews, True),
    "cachectl": (ours, False),
    "cachectl asyncio": (ours_async, True),
    "cachectl decorator": (ours_decorated, False),
}
