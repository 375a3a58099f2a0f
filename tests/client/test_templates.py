"""The decorator and its keys."""

import datetime
import enum
import uuid
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.client import AsyncCache, CacheUsageError
from cachectl.client.keys.templates import KeyTemplate
from tests.client.support import Address, User

tricky_text = st.text(alphabet="ab:-_%3As7.xé", max_size=4) | st.sampled_from(["none", "%none"])
arguments = st.one_of(
    tricky_text, st.integers(-8, 8), st.none(), st.booleans(), st.binary(max_size=1), st.floats()
)


class Colour(enum.Enum):
    RED = "red"


@pytest.mark.parametrize("template", ["{a}:{b}", "k:{a}-{b}", "{a}_x_{b}.json", "{a}7.{b}"])
@given(st.lists(st.tuples(arguments, arguments), min_size=20, unique_by=repr))
def test_different_calls_never_share_a_key(template, calls):
    keys = KeyTemplate(template, lambda a, b: None, ())
    assert len({keys.key(call, {}) for call in calls}) == len(calls)


def test_calls_that_look_alike_differ():
    keys = KeyTemplate("{a}:{b}", lambda a, b: None, ())
    calls = [("a:b", "c"), ("a", "b:c"), ("a%3Ab", "c"), (7, None), ("7", None), (7, "None")]
    assert len({keys.key(call, {}) for call in calls}) == len(calls)


@pytest.mark.parametrize(
    ("value", "key"),
    [
        (7, "k:{7}"),
        ("7", "k:{7}"),
        ("zoë@example.com", "k:{zoë@example.com}"),
        (uuid.UUID(int=1), "k:{00000000-0000-0000-0000-000000000001}"),
        (datetime.date(2024, 2, 29), "k:{2024-02-29}"),
        (Colour.RED, "k:{red}"),
    ],
)
def test_ordinary_values_are_spelled_as_usual(value, key):
    def function(id: str): ...

    assert KeyTemplate("k:{{{id}}}", function, ()).key([value], {}) == key


def test_a_decorated_function_returns_its_dataclass_and_can_be_evicted(open_sync, admin):
    cache, names = open_sync(local_ttl=0), {7: "Ada"}

    @cache.cached("user:{id}:{lang}", ttl=300, ignore=["db"])
    def get_user(db, id: int, *, lang: str = "en") -> User | None:
        """Finds a user."""
        return User(id, db[id], [Address(lang)]) if id in db else None

    ada = User(7, "Ada", [Address("en")])
    assert get_user(names, 7) == get_user({}, id=7, lang="en") == ada
    assert get_user(names, 8) is None
    assert admin.exists("user:7:en", get_user.key(id=8)) == 2
    get_user.invalidate(id=7)
    assert get_user({7: "Eve"}, 7).name == "Eve"
    assert (get_user.__name__, get_user.__doc__) == ("get_user", "Finds a user.")
    assert list(cache.stats().families) == ["user:*:*"]
    with pytest.raises(TypeError, match="missing the argument 'id'"):
        get_user.invalidate(names)


def test_methods_and_late_annotations(open_sync):
    cache = open_sync()

    @dataclass
    class Shop:
        tenant: str

        @cache.cached("{self.tenant}:address", ttl=300)
        def address(self) -> "list[Address]":
            return [Address(self.tenant)]

    assert [Shop(name).address() for name in "aba"] == [[Address(name)] for name in "aba"]
    assert cache.stats().total.loads == 2


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("user:{uid}:{lang}", "names no parameter. Did you mean 'id'"),
        ("user:{}", "names no parameter"),
        ("user", "leaves out the parameter 'id'"),
        ("user:{id}", "leaves out the parameter 'lang'"),
        ("user:{id}{lang}", "needs a separator"),
        ("user:{id:.2f}:{lang}", "has a format"),
        ("user:{id", "malformed"),
        ("", "needs a key template"),
    ],
)
def test_a_bad_template_fails_at_decoration(open_sync, template, complaint):
    with pytest.raises(CacheUsageError, match=complaint):
        open_sync().cached(template, ttl=300)(lambda id, lang: None)


def test_other_mistakes_with_the_decorator(open_sync, url):
    cache = open_sync()

    async def asynchronous(id): ...

    def ambiguous(id) -> User | Address: ...

    with pytest.raises(CacheUsageError, match="ttl must be above 0"):
        cache.cached("k:{id}", ttl=0)
    with pytest.raises(CacheUsageError, match="takes a plain function"):
        cache.cached("k:{id}", ttl=1)(asynchronous)
    with pytest.raises(CacheUsageError, match="an async one"):
        AsyncCache(url).cached("k:{id}", ttl=1)(ambiguous)
    with pytest.raises(CacheUsageError, match="object cannot be part of a key"):
        cache.cached("k:{id}", ttl=1)(lambda id: 1)(object())


def test_a_call_that_python_would_refuse_gets_no_key():
    template = KeyTemplate("k:{a}:{b}", lambda a, *, b: None, ())
    assert template.key((1,), {"b": 2}) == template.key((), {"b": 2, "a": 1}) == "k:1:2"
    for args, kwargs in [((1, 2), {}), ((1,), {"a": 1}), ((1,), {"c": 2}), ((1, 2), {"b": 2})]:
        with pytest.raises(TypeError):
            template.key(args, kwargs)
