"""A load that uses its caller's session ends with that caller, and shares no private row."""

import asyncio
import contextvars
import functools
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import asyncpg
import flask
import psycopg
import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio
from werkzeug.local import LocalProxy

from cachectl.client import AsyncCache, LoadTimeout
from cachectl.sandbox.processes import wait_until
from tests.bloom.support import Shop
from tests.client.support import CALM, Origin, never, start

PLAN = "SELECT plan FROM users WHERE id = 7"
WRITE = "UPDATE users SET plan = 'uncommitted' WHERE id = 7"


class Base(orm.DeclarativeBase): ...


class Member(Base):
    __tablename__ = "users"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    plan: orm.Mapped[str]


@pytest.fixture
def shop(postgres, shared_server, admin, cachectl):
    with Shop(postgres, shared_server, cachectl) as made:
        made.address = conninfo_to_dict(made.dsn)
        made.sqlalchemy = "://{user}:{password}@{host}:{port}/{dbname}".format(**made.address)
        yield made


@pytest.fixture
def engine(shop):
    made = sqlalchemy.create_engine(f"postgresql+psycopg{shop.sqlalchemy}")
    yield made
    made.dispose()


class Repository:
    def __init__(self, db):
        self._db = db

    @property
    def db(self):
        return self._db

    def plan(self):
        return self.db.execute(PLAN).fetchone()[0]


def holders_of(db):
    """Loaders that hold a bare connection, in each of the documented places."""
    variable, local = contextvars.ContextVar("db"), threading.local()
    variable.set(db)
    local.db = flask.g.db = db
    repository, shards, by_region = Repository(db), [db], {"eu-1": db}
    return {
        "a closure": lambda: Repository(db).plan(),
        "a default": lambda held=db: Repository(held).plan(),
        "a keyword's default": lambda *, held=db: Repository(held).plan(),
        "an argument": functools.partial(lambda held: Repository(held).plan(), db),
        "self": repository.plan,
        "an object": lambda: repository.plan(),
        "a list": lambda: Repository(shards[0]).plan(),
        "a dict": lambda: Repository(by_region["eu-1"]).plan(),
        "a context variable": lambda: Repository(variable.get()).plan(),
        "a thread's variable": lambda: Repository(local.db).plan(),
        "Flask's g": lambda: Repository(flask.g.db).plan(),
    }


def test_a_bare_connection_is_found_where_the_guide_says(shop, open_sync, admin):
    cache, db = open_sync(), shop.session(autocommit=False)
    db.execute(WRITE)
    with flask.Flask("shop").app_context():
        for place, loader in holders_of(db).items():
            assert cache.get_or_load(f"in:{place}", loader, 900) == "uncommitted"
    assert admin.keys("in:*") == []


def hiding_places(session):
    """Ways to come by a session that no search of a loader's variables would find."""

    class Container:
        def __getitem__(self, _):
            return Repository(session)

        def __getattr__(self, _):
            return session

    def sessions():
        while True:
            yield session

    deep = functools.reduce(lambda inner, _: SimpleNamespace(inner=inner), range(6), session)
    repos, queued, proxy = (
        {n: Repository(session) for n in range(99)},
        sessions(),
        weakref.ref(session),
    )
    remembered = functools.cache(lambda: session)
    return {
        "a container": lambda: Container()[Repository].db,
        "a computed attribute": lambda: Container().anything,
        "a lookup by tenant": lambda: repos[98].db,
        "six layers down": lambda: deep.inner.inner.inner.inner.inner.inner,
        "a generator": lambda: next(queued),
        "a weak reference": lambda: proxy(),
        "a remembered call": lambda: remembered(),
        "a proxy": lambda: LocalProxy(remembered),
    }


def test_a_session_is_found_wherever_it_is_kept(engine, open_sync, admin):
    cache, plan = open_sync(), sqlalchemy.text(PLAN)
    with orm.Session(engine) as session:
        session.execute(sqlalchemy.text(WRITE))
        loaders = {p: lambda f=find: f().scalar(plan) for p, find in hiding_places(session).items()}
        for place, loader in loaders.items():
            assert cache.get_or_load(f"in:{place}", loader, 900) == "uncommitted"
        assert admin.keys("in:*") == []
        session.rollback()
        for place, loader in loaders.items():
            assert cache.get_or_load(f"in:{place}", loader, 900) == "free"
        assert len(admin.keys("in:*")) == len(loaders)


def test_a_session_that_is_named_but_not_used_is_left_alone(engine, open_sync, admin):
    cache, unopened = open_sync(), LocalProxy(never)
    with orm.Session(engine) as session:
        session.execute(sqlalchemy.text(WRITE))

        @cache.cached("rate:{currency}", ttl=900)
        def rate(currency: str) -> int:
            return 1 if currency == "EUR" else session.scalar(unopened.query)

        assert (rate("EUR"), admin.exists("rate:EUR")) == (1, 1)


def test_a_refresh_keeps_its_callers_search_path(shop, engine, open_sync):
    shop.sql("CREATE SCHEMA acme; CREATE TABLE acme.users AS SELECT 7 AS id, 'acme' AS plan")
    cache, session = open_sync(beta=1e7), orm.scoped_session(orm.sessionmaker(engine))
    find = hiding_places(session)["a container"]
    session.execute(sqlalchemy.text("SET search_path = acme"))
    while cache.stats().total.refreshes < 3:
        assert cache.get_or_load("plan", lambda: find().scalar(sqlalchemy.text(PLAN)), 9) == "acme"
    assert open_sync(beta=0).get_or_load("plan", never, 9) == "acme"
    session.remove()


def test_a_transaction_that_has_written_stores_nothing(shop, open_sync):
    cache, db = open_sync(), shop.session(autocommit=False)
    db.execute(WRITE)
    assert cache.get_or_load("plan", Repository(db).plan, 900) == "uncommitted"
    db.rollback()
    db.execute("SELECT 1")  # an open transaction that has only read is no obstacle
    assert cache.get_or_load("plan", Repository(db).plan, 900) == "free"
    assert open_sync().get_or_load("plan", never, 900) == "free"
    assert cache.stats().total.unshared_loads == 1


def test_nor_does_a_load_around_it_and_no_waiter_gets_its_value(shop, open_sync):
    cache, db, gate = open_sync(), shop.session(autocommit=False), Origin(held=True)
    db.execute(WRITE)
    hidden = [Repository(db).plan]

    def outer():
        return gate() and cache.get_or_load("inner", hidden[0], 900)

    writer = start(cache.get_or_load, "outer", outer, 900)
    gate.await_load()
    waiter = start(cache.get_or_load, "outer", lambda: "committed", 900)
    gate.release()
    assert (writer.result(), waiter.result()) == ("uncommitted", "committed")


def test_an_old_snapshot_is_not_stored(shop, open_sync):
    cache, db = open_sync(), shop.session(autocommit=False)
    db.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    db.execute("SELECT 1")
    shop.sql("UPDATE users SET plan = 'paid'")
    assert cache.get_or_load("plan", Repository(db).plan, 900) == "free"
    db.rollback()
    assert cache.get_or_load("plan", Repository(db).plan, 900) == "paid"
    assert cache.get_or_load("plan", never, 900) == "paid"


@pytest.mark.parametrize("scoped", [False, True])
@pytest.mark.parametrize("by_query", [False, True])
def test_sqlalchemy(shop, engine, open_sync, admin, scoped, by_query):
    cache, make = open_sync(), orm.sessionmaker(engine)
    session = orm.scoped_session(make) if scoped else make()

    @cache.cached("plan:{id}", ttl=900)
    def plan(id: int) -> str:
        query = sqlalchemy.select(Member).filter_by(id=id)
        return (session.scalar(query) if by_query else session.get(Member, id)).plan

    held = session.get(Member, 7)
    shop.sql("UPDATE users SET plan = 'paid'")
    assert (plan(7), plan(8)) == ("free", "paid")
    assert admin.keys("plan:*") == [b"plan:8"]
    held.plan = "uncommitted"
    assert plan(7) == "uncommitted"
    session.flush()
    assert plan(9) == "paid"
    assert admin.keys("plan:*") == [b"plan:8"]
    session.rollback()
    assert plan(7) == "paid"
    assert admin.exists("plan:7")
    session.close()


def test_a_row_that_is_passed_in_shows_no_uncommitted_change(engine, open_sync, admin):
    @open_sync().cached("plan:{member.id}", ttl=900)
    def plan(member: Member) -> str:
        return member.plan

    with orm.Session(engine) as session:
        member = session.get(Member, 7)
        member.plan = "uncommitted"
        assert (plan(member), admin.exists("plan:7")) == ("uncommitted", 0)
        session.flush()
        assert (plan(member), admin.exists("plan:7")) == ("uncommitted", 0)
        session.rollback()
        session.refresh(member)
    assert (plan(member), admin.exists("plan:7")) == ("free", 1)


def test_a_transaction_that_cannot_be_asked_stores_nothing(shop, open_sync, admin):
    cache, db = open_sync(), shop.session(autocommit=False)

    def load():
        plan = Repository(db).plan()
        shop.sql("SELECT pg_terminate_backend(%s, 20000)", db.info.backend_pid)
        return plan

    db.execute(WRITE)
    assert (cache.get_or_load("plan", load, 900), admin.exists("plan")) == ("uncommitted", 0)


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_an_async_session(shop, url, admin, driver):
    engine = sqlalchemy_asyncio.create_async_engine(f"postgresql+{driver}{shop.sqlalchemy}")
    cache, make = AsyncCache(url, **CALM), sqlalchemy_asyncio.async_sessionmaker(engine)
    slow = f"{PLAN} AND pg_sleep(30) IS NOT NULL"

    @cache.cached("plan", ttl=900, ignore=["session", "query"])
    async def plan(session, query):
        return await session.scalar(sqlalchemy.text(query))

    async def request(query, before=PLAN):
        async with make() as session:
            await session.execute(sqlalchemy.text(before))
            return await plan(session, query)

    async def slow_request(number):
        """Once its query is running."""
        query = f"{slow} AND {number} = {number}"
        running = "SELECT 1 FROM pg_stat_activity WHERE query = %s AND wait_event = 'PgSleep'"
        task = asyncio.create_task(request(query))
        while not shop.sql(running, query):
            await asyncio.sleep(0.01)
        return task

    async def main():
        async with cache:
            assert await request(PLAN, WRITE) == "uncommitted"
            for number in range(3):
                (task := await slow_request(number)).cancel()
                await asyncio.wait([task])
            assert engine.pool.checkedout() == 0
            leader = await slow_request(3)
            waiter = asyncio.create_task(request(PLAN))
            while not any(f.waiters for each in cache._core.local._flights.values() for f in each):
                await asyncio.sleep(0.01)
            leader.cancel()
            assert await waiter == await plan(None, None) == "free"
        await engine.dispose()

    asyncio.run(main())


def test_asyncpg_alone(shop, url):
    async def main():
        address = {name: shop.address[name] for name in ("host", "port", "user", "password")}
        async with (
            AsyncCache(url, **CALM) as cache,
            asyncpg.create_pool(database=shop.name, min_size=1, **address) as pool,
            pool.acquire() as db,
        ):
            await db.execute(f"BEGIN; {WRITE}")
            assert await cache.get_or_load("k", lambda: db.fetchval(PLAN), 900) == "uncommitted"
            await db.execute("ROLLBACK")
            with pytest.raises(LoadTimeout):
                await cache.get_or_load(
                    "k", lambda: db.fetch("SELECT pg_sleep(30)"), 9, timeout=0.1
                )
            assert await cache.get_or_load("k", lambda: db.fetchval(PLAN), 900) == "free"

    asyncio.run(main())


DJANGO = """
import gc, sys, time, django
from django.conf import settings
from django.db import connection, models, transaction
from asgiref.sync import async_to_sync, sync_to_async
from cachectl.client import AsyncCache, Cache

url, *address = sys.argv[1:]
database = dict(zip(["NAME", "USER", "PASSWORD", "HOST", "PORT"], address))
settings.configure(DATABASES={"default": database | {"ENGINE": "django.db.backends.postgresql"}})
django.setup()
gc.disable()

class Member(models.Model):
    plan = models.TextField()
    class Meta:
        app_label, db_table = "shop", "users"

cache = Cache(url, local_ttl=0, beta=1e7, redis_timeout=20)

@cache.cached("plan:{id}", ttl=900, not_found=Member.DoesNotExist)
def plan(id: int) -> str:
    return Member.objects.get(id=id).plan

with transaction.atomic():
    Member.objects.update(plan="uncommitted")
    assert plan(7) == "uncommitted"
    transaction.set_rollback(True)
with transaction.atomic():
    assert plan(7) == "free"
assert cache.stats().total.unshared_loads == 1
for _ in range(2):
    try:
        sys.exit(plan(999))
    except Member.DoesNotExist:
        pass
behind = cache.cached("behind:{id}", ttl=900, background_refresh=True)(plan.uncached)
while cache.stats().total.refreshes < 24:
    behind(7)
later = AsyncCache(url, redis_timeout=20)
async def awaited():
    return await later.get_or_load("async", sync_to_async(lambda: plan.uncached(8)), 900)
with transaction.atomic():
    Member.objects.update(plan="uncommitted")
    assert async_to_sync(awaited)() == "uncommitted"
    transaction.set_rollback(True)
assert async_to_sync(awaited)() == "free"
print("done", flush=True)
sys.stdin.read()
"""


def test_django(shop, url):
    address = [shop.address[name] for name in ("dbname", "user", "password", "host", "port")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DJANGO, url, *address], **pipes) as app:
        assert app.stdout.readline() == "done\n"
        count = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        wait_until(lambda: shop.sql(count) == [2], "only its main connection, and ours")


def test_a_key_whose_loader_hangs_takes_few_slots(open_cache):
    cache, hung = open_cache(max_loads=8), Origin(held=True)
    readers = []
    for _ in range(12):
        cache.invalidate("hung")
        readers.append(start(cache.get_or_load, "hung", hung, 900))
        wait_until(lambda: hung.loads >= min(len(readers), 4), "a load")
    assert cache.get_or_load("healthy", lambda: "row", 900) == "row"
    with pytest.raises(LoadTimeout, match="max_loads=8"):
        cache.get_or_load("hung", never, 900, timeout=0.05)
    assert hung.loads == 4
    hung.release()
    assert {reader.result() for reader in readers} == {"old"}
