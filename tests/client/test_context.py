"""Fields of a key that are no arguments."""

import asyncio
import threading
from contextvars import ContextVar
from types import SimpleNamespace

import pytest

from cachectl.client import AsyncCache, Cache, CacheUsageError
from tests.client.support import CALM, Origin, start

request = threading.local()


def tenant() -> str:
    return request.tenant


@pytest.fixture(params=[0, 900], ids=["redis", "in-process"])
def cache(request, open_sync):
    return open_sync(local_ttl=request.param)


@pytest.fixture
def invoices(cache):
    @cache.cached("invoices:{tenant}:{id}", 900, context={"tenant": tenant}, tags=["of:{tenant}"])
    def invoices(id: int) -> str:
        return f"{request.tenant}'s {id}"

    return invoices


def for_each_tenant(call):
    found = []
    for request.tenant in ("acme", "7:x", "acme", "7:x"):
        found.append(call())
    return found


def test_each_tenant_has_its_own_entry(cache, invoices):
    assert for_each_tenant(lambda: invoices(1)) == ["acme's 1", "7:x's 1"] * 2
    assert (invoices.key(1), invoices.key(1, tenant="acme")) == (
        "invoices:7%3Ax:1",
        "invoices:acme:1",
    )
    loads = [cache.stats().families["invoices:*:*"].loads]
    for evict in (
        lambda: invoices.invalidate(1),
        lambda: invoices.invalidate(id=1, tenant="acme"),
        lambda: cache.invalidate_tags("of:acme"),
    ):
        evict()
        for_each_tenant(lambda: invoices(id=1))
        loads.append(cache.stats().total.loads)
    assert (loads, invoices.uncached(2)) == ([2, 3, 4, 5], "7:x's 2")
    with pytest.raises(TypeError, match="context="):
        invoices(1, tenant="acme")


def test_with_a_method_an_object_and_an_ignored_argument(cache):
    user = ContextVar("user")

    class Feed:
        @cache.cached("feed:{user.id}:{page}", 900, ignore=["self", "db"], context={"user": user})
        def page(self, db, page: int = 1):
            return [user.get().id, page]

    for id in (1, 2, 1):
        user.set(SimpleNamespace(id=id))
        assert Feed().page(object()) == [id, 1]
    assert Feed().page.key(page=3, user=SimpleNamespace(id=9)) == "feed:9:3"
    assert cache.stats().total.loads == 2


def test_each_task_has_its_own(url):
    cache, language = AsyncCache(url, **CALM), ContextVar("language")

    @cache.cached("greeting:{language}", ttl=900, context={"language": language.get})
    async def greeting() -> str:
        await asyncio.sleep(0.01)
        return language.get()

    async def visit(code):
        language.set(code)
        return await greeting()

    async def main():
        async with cache:
            return await asyncio.gather(*map(visit, ["en", "no"] * 5))

    assert (asyncio.run(main()), cache.stats().total.loads) == (["en", "no"] * 5, 2)


def test_a_function_around_it_is_stored_only_with_that_field(cache, invoices):
    careless = cache.cached("page:{id}", 900, name="a")(lambda id: invoices(id))
    careful = cache.cached("page:{tenant}:{id}", 900, name="b", context={"tenant": tenant})
    reads = [
        lambda: careless(1),
        lambda: cache.get_or_load("acmes", lambda: invoices(1), 900, family="page:*"),
        lambda: careful(lambda id: invoices(id))(1),
        # What looks like the tenant in a key may be something else.
        lambda: cache.get_or_load("page:acme", lambda: invoices(1), 900, family="page:*"),
        lambda: cache.cached("page:{tenant}", 900, name="c")(lambda tenant: invoices(1))("acme"),
    ]
    for read in reads:
        assert for_each_tenant(read) == ["acme's 1", "7:x's 1"] * 2
    assert cache.stats().families["page:*"].not_stored == {"missing_context": 16}
    assert cache.stats().total.not_stored == {"missing_context": 16}


def test_also_if_the_inner_cache_is_off(cache):
    off = Cache(None, enabled=False)
    name = off.cached("name:{tenant}", 900, context={"tenant": tenant})(lambda: tenant())
    assert for_each_tenant(lambda: cache.get_or_load("page", name, 900)) == ["acme", "7:x"] * 2


def test_nor_does_another_tenant_share_its_load(cache, invoices):
    gate = Origin(held=True)

    def visit(name):
        request.tenant = name
        return cache.get_or_load("page", lambda: gate() and invoices(1), 900)

    first = start(visit, "acme")
    gate.await_load()
    second = start(visit, "zenith")
    gate.release()
    assert (first.result(), second.result()) == ("acme's 1", "zenith's 1")


@pytest.mark.parametrize(
    ("template", "context", "complaint"),
    [
        ("k:{id}", {"tenant": tenant}, "leaves out the parameter 'tenant'"),
        ("k:{id}", {"id": tenant}, "both a parameter"),
        ("k:{id}:{tenant}", {"tenant": "acme"}, "without calling it"),
        ("k:{id}:{tenant}", [tenant], "takes a dict"),
        ("k:{id}:{tenant}", {"tennant": tenant}, "Did you mean 'tennant'"),
    ],
)
def test_mistakes_are_refused(open_sync, template, context, complaint):
    with pytest.raises(CacheUsageError, match=complaint):
        open_sync().cached(template, 900, context=context)(lambda id: id)
