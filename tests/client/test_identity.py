"""One row has one key, and one key answers for one call."""

import asyncio
import collections
import dataclasses
import datetime
import enum
import functools
import inspect
import pickle
import threading
import uuid
import weakref
import zoneinfo
from types import SimpleNamespace

import fakeredis
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.client import AsyncCache, BloomGuard, Cache, CacheUsageError, Key
from cachectl.follow.keys import parse
from tests.bloom.support import Shop
from tests.client.support import CALM, Origin, start

ID = uuid.UUID("0b9f2c1e-7d3a-4f6b-9c8d-1a2b3c4d5e6f")
SPELLINGS = {
    "i": [7, "7", "007", "+7", " 7", "0x7"],
    "u": [ID, str(ID), ID.hex, str(ID).upper(), f"{{{ID}}}"],
}


@pytest.fixture(params=[0, 60], ids=["redis", "in-process"])
def cache(request, open_sync):
    return open_sync(local_ttl=request.param)


@dataclasses.dataclass
class Filter:
    category: str
    page: int = 1


class Query(pydantic.BaseModel):
    category: str
    page: int = 1


class Plain:
    def __init__(self, category, page=1):
        self.category, self.page = category, page


Pair = collections.namedtuple("Pair", "category page", defaults=[1])
Colour = enum.Enum("Colour", "RED BLUE")


@pytest.mark.parametrize(
    ("kind", "annotation"),
    [("i", each) for each in (None, int, int | str, int | None)]
    + [("u", each) for each in (None, uuid.UUID, str, uuid.UUID | str)],
)
def test_any_spelling_of_an_id_is_fresh_after_any_eviction(cache, admin, kind, annotation):
    origin, usual = Origin(0), str(SPELLINGS[kind][0])

    def get(id):
        return origin()

    get.__annotations__ = {"id": annotation} if annotation else {}
    get = cache.cached("row:{id}", ttl=900)(get)
    evictions = [functools.partial(get.invalidate, each) for each in SPELLINGS[kind]]
    evictions.append(lambda: cache.invalidate(f"row:{usual}"))
    as_followed = map(Key, parse("row:{id}").heads({"id": usual}, {"id": kind}))
    evictions.append(functools.partial(cache.clone(**CALM).invalidate, *as_followed))
    for evict in evictions[: None if not cache.settings.local_ttl else -1]:
        assert {get(each) for each in SPELLINGS[kind]} == {origin.value}
        origin.value += 1
        evict()
    assert {get(each) for each in SPELLINGS[kind]} == {origin.value}


def test_an_annotation_decides_what_an_id_is(cache):
    @cache.cached("n:{id}", ttl=900)
    def number(id: int): ...

    @cache.cached("zip:{code}", ttl=900)
    def town(code: str):
        return code

    assert number.key("007") == number.key(7.0) == "n:7"
    assert [town(code) for code in ("01234", "1234") * 2] == ["01234", "1234"] * 2
    assert cache.stats().total.loads == 2


@pytest.mark.parametrize(("column", "loads"), [("id", 2), ("email", 1)])
def test_a_guard_knows_whether_an_id_is_text(postgres, server, cachectl, column, loads):
    with Shop(postgres, server, cachectl) as shop, Cache(server.url, **CALM) as cache:
        shop.sql("UPDATE users SET email = '007' WHERE id = 7")
        shop.run("bloom", "build", "--table", "users", "--column", column, "--name", "users", "-y")
        guard = BloomGuard("users", adds_every_id=True)

        @cache.cached("user:{id}", ttl=900, guard=guard, not_found=LookupError)
        def get(id: str) -> str:
            return "row"

        assert (get("007"), get("007"), cache.stats().total.loads) == ("row", "row", loads)
        with pytest.raises(LookupError):
            get("500")
        with cache.invalidating(get.key("500")), cache.clone() as other:
            assert other.get_or_load("x", lambda: "row", 9, guard=guard.id("500")) == "row"
        assert get("500") == "row"


def test_two_functions_never_answer_for_each_other(cache, caplog):
    @cache.cached("user:{id}", ttl=900)
    def name(id):
        return "name"

    @cache.cached("{kind}:{id}", ttl=900)
    def nothing(id, kind="user"): ...

    assert [get(1) for get in [name, nothing] * 2] == ["name", None] * 2
    assert "Give each its own template, or give both the same name=" in caplog.text


def test_two_functions_of_one_name_are_refused(cache):
    def make(column):
        return cache.cached("user:{id}", ttl=900)(lambda id: column)

    assert make("name")(1) == make("name")(1) == "name"
    with pytest.raises(CacheUsageError, match="two different functions"):
        make("email")
    cache.cached("order:{id}", ttl=900)(lambda id: "one")
    with pytest.raises(CacheUsageError, match="two different functions"):
        cache.cached("order:{id}", ttl=900)(lambda id: "two")


def test_workers_that_close_over_different_replicas_share_entries(open_sync):
    loads = []

    def worker(dsn):
        return open_sync().cached("user:{id}", ttl=900)(lambda id: loads.append(dsn) or "Ada")

    assert {get(1) for get in [worker("replica-1"), worker("replica-2")] * 5} == {"Ada"}
    assert loads == ["replica-1"]


def test_nor_do_they_share_a_load_under_way(cache):
    slow = Origin(ValueError(), held=True)
    first = cache.cached("k:{id}", ttl=900, name="first")(lambda id: slow())
    second = cache.cached("k:{id}", ttl=900, name="second")(lambda id: "second")
    failing = start(first, 1)
    slow.await_load()
    first.invalidate(1)
    assert second(1) == "second"
    slow.release()
    assert isinstance(failing.exception(), ValueError)


def test_closures_over_other_objects_are_refused_unless_named(cache):
    def make(rows, **options):
        return cache.cached("user:{id}", ttl=900, **options)(lambda id: rows[id])

    names = {1: "Ada"}
    assert make(names)(1) == make(names)(1) == "Ada"
    with pytest.raises(CacheUsageError, match="name="):
        make({1: "ada@example.com"})
    assert make({1: "ada@example.com"}, name="email")(1) == "ada@example.com"
    assert make({}, name="email")(1) == "ada@example.com"


@pytest.mark.parametrize("cls", [Filter, Query, Plain, Pair, SimpleNamespace])
def test_a_field_that_the_key_leaves_out_is_refused(cache, cls):
    def page(f: cls):
        return f.page

    one, two = cls(category="a", page=1), cls(category="a", page=2)
    with pytest.raises(CacheUsageError, match=r"leaves out the field 'f\.page'"):
        cache.cached("list:{f.category}", ttl=900)(page)(one)
    for template in ("list:{f}", "list:{f.category}:{f.page}"):
        cached = cache.cached(template, ttl=900)(page)
        assert [cached(f) for f in (one, two, one)] == [1, 2, 1]
        assert cached.key(one) == cached.key(cls(category="a", page=1))
    assert cache.cached("list:{f.category}", ttl=9, ignore=["f.page"])(page).key(one) == "list:a"


def test_an_id_stands_for_its_object(cache):
    greet = cache.cached("greeting:{user.id}", ttl=900)(lambda user: f"Hello, {user.id}")
    visits = [SimpleNamespace(id=7, last_seen=second) for second in range(5)]
    assert ({*map(greet, visits)}, cache.stats().total.loads) == ({"Hello, 7"}, 1)


def test_a_part_of_a_date_does_not_stand_for_it(cache):
    with pytest.raises(CacheUsageError, match=r"leaves out the field 'day\.month'"):
        cache.cached("sales:{day.year}", ttl=900)(lambda day: day.month)(datetime.date(2026, 5, 1))


def test_a_field_of_self_is_in_the_key_or_ignored(cache):
    def prices(template, **options):
        class Prices:
            def __init__(self, tenant):
                self.shop, self.tenant = "north", tenant

            @cache.cached(template, ttl=900, **options)
            def of(self, id: int) -> str:
                return self.tenant

        return [Prices(tenant).of(1) for tenant in "aba"]

    with pytest.raises(CacheUsageError, match=r"leaves out the field 'self\.tenant'"):
        prices("price:{self.shop}:{id}")
    assert prices("price:{self.shop}:{self.tenant}:{id}") == [*"aba"]
    assert prices("any:{self.shop}:{id}", ignore=["self.tenant"]) == [*"aaa"]


@pytest.mark.parametrize(
    "value", [object(), threading.Lock(), iter([1]), [lambda: 1], Plain(threading.Lock())]
)
def test_what_has_no_spelling_is_refused(cache, value):
    with pytest.raises(CacheUsageError, match="cannot be part of a key"):
        cache.cached("k:{x}", ttl=900)(lambda x: 1)(value)


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 2),
    st.sampled_from([0.5, 1.0, b"", b"1", *Colour, datetime.timedelta(1), range(2)]),
    st.text(":%s1,-", max_size=2),
)
arguments = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.tuples(inner),
        st.builds(Filter, inner, inner),
        st.builds(lambda value: {"k": value}, inner),
    ),
    max_leaves=4,
)
calls = st.tuples(
    st.lists(arguments, min_size=1, max_size=3), st.dictionaries(st.just("z"), arguments)
)


@given(st.lists(calls, max_size=8), st.sampled_from(":-/"))
def test_any_call_gets_its_own_answer(made, separator):
    def echo(a, /, b=0, *rest, c=None, **more):
        return repr((a, b, rest, c, more))

    with Cache(fakeredis.FakeRedis(), bus=False, publish_interval=0) as cache:
        template = separator.join(["k", "{a}", "{b}", "{rest}", "{c}", "{more}"])
        cached = cache.cached(template, ttl=900)(echo)
        for args, kwargs in made * 2:
            assert cached(*args, **kwargs) == echo(*args, **kwargs)


@pytest.mark.parametrize("pattern", ["list:*", "*", "list:*:page", "list*", "list:{n}"])
def test_a_pattern_is_no_silent_success(cache, admin, pattern):
    cache.cached("list:{n}", ttl=900)(lambda n: n)(1)
    with pytest.raises(CacheUsageError, match="pattern"):
        cache.invalidate("list:1", pattern)
    assert not admin.exists("list:1")
    with pytest.raises(CacheUsageError, match="pattern"), cache.invalidating(pattern):
        raise AssertionError("the write must not run")


def test_nor_is_a_pattern_of_tags_or_a_forgotten_f(cache):
    orders = cache.cached("orders:{uid}:{page}", ttl=900, tags=["owner:{uid}"])(lambda uid, page: 1)
    assert orders(1, 0) == 1
    for tag in ("owner:*", "owner:{uid}"):
        with pytest.raises(CacheUsageError, match="pattern"):
            cache.invalidate_tags(tag)
    with pytest.raises(CacheUsageError, match="f-string"):
        cache.invalidate("orders:{uid}:0")
    assert cache.invalidate("{user7}:cart", "cart:{user7}")  # a cluster's hash tags


def test_a_key_may_hold_a_star(cache):
    search = cache.cached("search:{q}", ttl=900)(lambda q: q)
    assert search.invalidate("*")
    assert cache.invalidate(pickle.loads(pickle.dumps(search.key("*"))), Key("a:*"), "a*b")


def test_a_method_binds_its_instance(cache):
    rows = {"a": 1, "b": 2, "c": 3}

    class Repository:
        sign = 1

        def __init__(self, tenant):
            self.tenant, self.lock = tenant, threading.Lock()

        @cache.cached("row:{self.tenant}:{id}", ttl=900, ignore=["db", "self.lock"])
        def get(self, db, id: int) -> int:
            """Its text."""
            return self.sign * rows[self.tenant]

    class Negated(Repository):
        sign = -1

    a, b = Repository("a"), Repository("b")
    assert (a.get(None, 1), b.get(None, 1), Negated("c").get(None, 1)) == (1, 2, -3)
    with pytest.raises(CacheUsageError, match=r"self\.__class__\.__name__"):
        Negated("b").get(None, 1)
    assert a.get.key(1) == a.get.key(a, 1) == Repository.get.key(a, id=1) == "row:a:1"
    rows["a"] = 5
    assert (a.get(None, 1), a.get.uncached(None, 1), a.get(None, 1)) == (1, 5, 1)
    assert a.get.invalidate(1)
    assert a.get(None, 1) == 5
    assert (a.get.__name__, a.get.__doc__) == ("get", "Its text.")
    assert list(inspect.signature(a.get).parameters) == ["db", "id"]


def test_an_async_method_is_still_a_coroutine_function(url):
    cache = AsyncCache(url, **CALM)

    class Repository:
        @cache.cached("row:{id}", ttl=900, ignore=["self"])
        async def get(self, id: int) -> int:
            return id

    async def main():
        async with cache:
            get = Repository().get
            return await get(1), await get.uncached(2), await get.invalidate(1)

    assert inspect.iscoroutinefunction(Repository().get)
    assert asyncio.run(main()) == (1, 2, True)


NINE = datetime.datetime(2026, 1, 1, 9)
Size = enum.Enum("Size", "SMALL")


@pytest.mark.parametrize(
    "pair",
    [
        ({"price": 1, "name": 2}, {"name": 2, "price": 1}),
        [NINE.replace(tzinfo=zoneinfo.ZoneInfo(z)) for z in ("Europe/Berlin", "Africa/Lagos")],
    ],
)
def test_equal_arguments_that_can_be_told_apart_hit_and_are_evicted_together(cache, pair):
    echo = cache.cached("k:{x}", ttl=900)(lambda x: repr(x))
    assert [echo(each) for each in [*pair] * 3] == [*map(repr, pair)] * 3
    assert cache.stats().total.loads == 2
    echo.invalidate(pair[0])
    assert (echo(pair[1]), cache.stats().total.loads) == (repr(pair[1]), 3)


def test_two_enums_with_one_value_are_refused(cache):
    echo = cache.cached("k:{x}", ttl=900)(lambda x: repr(x))
    assert echo(Colour.RED) == repr(Colour.RED)
    with pytest.raises(CacheUsageError, match="Colour and Size"):
        echo(Size.SMALL)


def test_factories_of_classes_and_of_late_closures(cache):
    def repository(name):
        class Repository:
            table = name

            @cache.cached("row:{id}", ttl=900, ignore=["self"])
            def get(self, id: int):
                return self.table

        return Repository()

    def late(name):
        get = cache.cached("late:{id}", ttl=900)(lambda id: tenant)
        tenant = name
        return get

    assert [repository(name).get(1) for name in "aa"] == [*"aa"]
    with pytest.raises(CacheUsageError, match="gives one key"):
        repository("b").get(1)
    assert late("a")(1) == "a"
    with pytest.raises(CacheUsageError, match="name="):
        late("b")
    one = repository("a")
    assert (one.get.__self__, weakref.WeakMethod(one.get)()) == (one, one.get)


def test_an_eviction_also_takes_the_spelling_that_it_was_given(cache, admin):
    @cache.cached("row:{id}", ttl=900)
    def get(id: uuid.UUID): ...

    admin.set(f"row:{str(ID).upper()}", 1)
    get.invalidate(str(ID).upper())
    assert not admin.keys("row:*")


def test_records_of_two_classes_with_one_id_never_share_a_value(open_sync):
    user, order = (dataclasses.make_dataclass(name, ["id"])(7) for name in ("User", "Order"))

    def label(row):
        return type(row).__name__

    here, elsewhere = (open_sync().cached("label:{row.id}", ttl=900)(label) for _ in range(2))
    assert [here(user), elsewhere(order), here(user)] == ["User", "Order", "User"]
    with pytest.raises(CacheUsageError, match="rows of User and Order"):
        here(order)
