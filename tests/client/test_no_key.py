"""A call that its data leaves without a key gets its function's answer, and is not cached."""

import asyncio
import dataclasses
from contextvars import ContextVar
from types import SimpleNamespace

import pytest
from django.utils.html import conditional_escape
from django.utils.safestring import SafeString
from sqlalchemy import ForeignKey
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from cachectl.client import AsyncCache, CacheUsageError
from tests.client.support import CALM


class Base(DeclarativeBase): ...


class Post(Base):
    __tablename__ = "posts"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]


class Poll(Post):
    __tablename__ = "polls"
    id: Mapped[int] = mapped_column(ForeignKey("posts.id"), primary_key=True)


class Comment(Base):
    __tablename__ = "comments"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]


@dataclasses.dataclass
class Draft:
    text: str
    id: int | None = None


class Anonymous:
    id = None


def cycle():
    items = []
    items.append(items)
    return items


CALLS = {
    "an empty key": ("{x}", ""),
    "a surrogate, as JSON can hold": ("k:{x}", "\ud800"),
    "too deep": ("k:{x}", cycle()),
    "an unsaved row": ("k:{x.id}", Post(text="hunter2")),
    "an unsaved record": ("k:{x.id}", Draft("hunter2")),
    "one further in": ("k:{x.post.id}", SimpleNamespace(post=Draft("hunter2"))),
    "no such attribute": ("k:{x.id}", object()),
}


@pytest.mark.parametrize(("template", "argument"), CALLS.values(), ids=CALLS)
def test_it_runs_its_function_and_says_why(open_sync, caplog, template, argument):
    cache, answers = open_sync(), iter(range(9))
    call = cache.cached(template, 900)(lambda x: next(answers))
    assert [call(argument), call(argument)] == [0, 1]
    assert (cache.stats().total.not_stored, cache.stats().total.misses) == ({"no_key": 2}, 2)
    assert ("(no_key)" in caplog.text, "hunter2" in caplog.text) == (True, False)
    assert [cache.get_or_load("page", lambda: call(argument), 900) for _ in "ab"] == [2, 3]


def test_a_context_that_is_not_set(url):
    cache, tenant = AsyncCache(url, **CALM), ContextVar("tenant")

    @cache.cached("menu:{tenant}", 900, context={"tenant": tenant})
    async def menu() -> str:
        return tenant.get("public")

    async def main():
        async with cache:
            found = [await menu(), await cache.get_or_load("page", menu, 900)]
            with pytest.raises(CacheUsageError, match="'tenant' in context= raised LookupError"):
                await menu.invalidate()
            tenant.set("acme")
            return [*found, await menu(), await cache.get_or_load("page", menu, 900)]

    assert asyncio.run(main()) == ["public", "public", "acme", "acme"]


def test_no_object_and_an_anonymous_one_each_have_an_entry(open_sync):
    cache = open_sync()
    seen = cache.cached("seen:{user.id}", 900, tags=["of:{user.id}"])(lambda user: user is None)
    assert [seen(user) for user in (None, Anonymous()) * 2] == [True, False] * 2
    cache.invalidate_tags("of:None")
    assert (seen(None), cache.stats().total.loads) == (True, 3)


def test_an_id_of_none_is_no_matter_if_the_key_has_every_field(open_sync):
    cache = open_sync()
    text = cache.cached("k:{draft.id}:{draft.text}", 900)(lambda draft: draft.text)
    assert ([text(Draft(each)) for each in "aba"], cache.stats().total.loads) == ([*"aba"], 2)


def test_rows_of_two_tables_are_refused_on_one_key(open_sync):
    cache, rows = open_sync(), [Post(id=1, text="a"), Poll(id=2, text="b"), Comment(id=1, text="c")]

    def texts(template, **options):
        text = cache.cached(template, 900, **options)(lambda row: row.text)
        return "".join(map(text, rows))

    with pytest.raises(CacheUsageError, match="rows of posts and comments"):
        texts("a:{row.id}")
    assert texts("b:{row.__class__.__name__}:{row.id}") == "abc"
    assert texts("c:{row.id}", ignore=["row.__class__"]) == "aba"


def test_markup_does_not_answer_for_text(open_sync):
    cache = open_sync()

    @cache.cached("escaped:{text}", 900)
    def escaped(text: str) -> str:
        return str.__str__(conditional_escape(text))

    texts = [SafeString("<b>"), "<b>", SafeString("<b>"), SafeString("main"), "main"]
    assert [*map(escaped, texts)] == ["<b>", "&lt;b&gt;", "<b>", "main", "main"]
    assert (cache.stats().total.loads, cache.stats().total.not_stored) == (2, {"no_key": 2})
    assert escaped.key(SafeString("<b>")) == escaped.key(text=SafeString("<b>")) == "escaped:<b>"
