"""SQLAlchemy's transactions, and the page for FastAPI."""

import asyncio
import gc
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, event, orm, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from cachectl.client import AsyncCache, Cache, CacheUsageError
from cachectl.protocol.entries import MARKED
from cachectl.sandbox.processes import wait_until
from cachectl.sqlalchemy import invalidate_on_commit
from tests.client.support import CALM, lease_of
from tests.client.test_docs import blocks

WRITE = text("UPDATE users SET plan = 'paid'")


@pytest.fixture
def engine(shop):
    made = create_engine(f"postgresql+psycopg{shop.sqlalchemy}")
    yield made
    made.dispose()


@pytest.fixture
def cache(shop):
    return shop.enter_context(Cache(shop.url, lease=0.6, **CALM))


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_the_page(shop, driver):
    urls = {"redis_url": shop.url, "database_url": f"postgresql+{driver}{shop.sqlalchemy}"}
    scope = {"__name__": __name__, **urls}
    for example in blocks("fastapi.md", "python"):
        exec(example, scope)
    scope["test_a_price_change"]()
    assert not shop.redis.keys()
    for price in (20, 30):  # each is a lifespan
        with TestClient(scope["app"]) as client:
            client.put(f"/products/7?price={price}")
            for _ in range(2):
                assert client.get("/products").json() == [client.get("/products/7").json()]
                assert client.get("/products/7").json()["price"] == price
                assert client.get("/products/8").status_code == 404
    assert scope["cache"].stats().total.loads == 5


@pytest.mark.parametrize("end", ["commit", "rollback", "close"])
@pytest.mark.parametrize("scoped", [False, True])
def test_the_mark_lasts_as_long_as_the_transaction(shop, engine, cache, end, scoped):
    session = orm.scoped_session(orm.sessionmaker(engine)) if scoped else orm.Session(engine)
    session.execute(WRITE)
    with session.begin_nested():
        invalidate_on_commit(session, cache, "k")
    assert lease_of(shop.redis, "k") == MARKED
    assert cache.get_or_load("other", lambda: "uncommitted", 900) == "uncommitted"
    getattr(session, end)()
    assert not shop.redis.exists("k", "other")
    cache.get_or_load("k", lambda: 1, 900)
    session.execute(WRITE)
    session.commit()
    assert shop.redis.exists("k")


def test_a_call_before_the_transaction_or_after_it(shop, engine, cache):
    with orm.Session(engine) as session:
        cache.get_or_load("k", lambda: 1, 900)
        invalidate_on_commit(session, cache, "k")
        assert not shop.redis.exists("k")
        seen = []
        event.listen(session, "after_commit", lambda _: seen.append(lease_of(shop.redis, "k")))
        with session.begin():
            session.execute(WRITE)
    assert (seen, shop.redis.exists("k")) == ([MARKED], 0)


def test_a_session_that_is_dropped_leaves_no_mark(shop, engine, cache):
    session = orm.Session(engine)
    session.execute(WRITE)
    invalidate_on_commit(session, cache, "k")
    del session
    gc.collect()
    wait_until(lambda: not shop.redis.exists("k"), "the mark to go")


def test_an_async_commit_waits_for_a_mark_that_nobody_awaited(shop, engine):
    later, seen = create_async_engine(f"postgresql+asyncpg{shop.sqlalchemy}"), []
    event.listen(later.sync_engine, "commit", lambda _: seen.append(lease_of(shop.redis, "k")))

    async def main():
        async with AsyncCache(shop.url, **CALM) as cache, AsyncSession(later) as session:
            await session.execute(WRITE)
            invalidate_on_commit(session, cache, "k")
            await session.commit()
            assert (seen, shop.redis.exists("k")) == ([MARKED], 0)
            with pytest.raises(CacheUsageError, match="needs an AsyncSession"):
                invalidate_on_commit(orm.Session(engine), cache, "k")
        await later.dispose()

    asyncio.run(main())


def test_a_session_inside_a_connections_transaction(shop, engine, cache):
    with engine.begin() as connection, orm.Session(connection) as session:
        session.execute(WRITE)
        invalidate_on_commit(session, cache, "k")
        session.commit()
        assert lease_of(shop.redis, "k") == MARKED
    wait_until(lambda: not shop.redis.exists("k"), "the mark to go")


def test_a_call_from_the_sessions_own_event(shop):
    later, seen = create_async_engine(f"postgresql+asyncpg{shop.sqlalchemy}"), []
    event.listen(later.sync_engine, "commit", lambda _: seen.append(lease_of(shop.redis, "k")))

    async def main():
        async with AsyncCache(shop.url, **CALM) as cache, AsyncSession(later) as session:
            inner = session.sync_session
            event.listen(inner, "before_commit", lambda s: invalidate_on_commit(s, cache, "k"))
            await session.execute(WRITE)
            await session.commit()
        await later.dispose()

    asyncio.run(main())
    assert (seen, shop.redis.exists("k")) == ([MARKED], 0)


KILLED = """
import os, sys
from sqlalchemy import create_engine, event, orm, text
from cachectl.client import Cache
from cachectl.sqlalchemy import invalidate_on_commit
session = orm.Session(create_engine(sys.argv[1]))
event.listen(session, "after_commit", lambda _: os.kill(os.getpid(), 9))
session.execute(text("UPDATE users SET plan = 'paid'"))
invalidate_on_commit(session, Cache(sys.argv[2], redis_timeout=20), "k", tags=["plans"])
session.commit()
"""


def test_a_writer_that_dies_after_its_commit(shop):
    cache = shop.enter_context(Cache(shop.url, local_ttl=0, **CALM))

    def read():
        def plan():
            return shop.sql("SELECT plan FROM users")[0]

        return cache.get_or_load("k", plan, 900), cache.get_or_load("t", plan, 900, tags=["plans"])

    assert read() == ("free", "free")
    words = [sys.executable, "-c", KILLED, f"postgresql+psycopg{shop.sqlalchemy}", shop.url]
    assert subprocess.run(words).returncode == -9
    assert read() == ("paid", "paid")
