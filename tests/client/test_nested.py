"""A cached call inside a loader: the outer entry depends on all that the inner one does."""

import pytest

from cachectl.client.reads import loader
from tests.client.support import Origin, start


@pytest.fixture(params=["standalone", "cluster"])
def shops(request, open_sync, url):
    """Makes the same two functions for any number of processes."""
    if request.param == "cluster":
        cluster = request.getfixturevalue("two_shards")
        for primary in cluster.primaries:
            primary.client().flushall()
        url = cluster.url
    row = Origin(10)

    def shop(**settings):
        cache = open_sync(url, **{"local_ttl": 900, "tracking": False} | settings)

        @cache.cached("price:{id}", ttl=900, tags=["prices"])
        def price(id: int) -> int:
            return row()

        @cache.cached("page:{id}", ttl=9000)
        def page(id: int) -> str:
            return f"costs {price(id)}"

        return cache, price, page

    return shop, row


@pytest.mark.parametrize("inner", ["a miss", "a hit in Redis", "a copy"])
def test_an_entry_has_the_tags_of_all_that_its_load_read(shops, inner):
    shop, row = shops
    (cache, price, page), (writer, writers_price, others_page) = shop(), shop()
    {"a miss": str, "a hit in Redis": writers_price, "a copy": price}[inner](1)
    assert page(1) == others_page(1) == "costs 10"
    row.value = 20
    writer.invalidate_tags("prices")
    assert others_page(1) == shop()[2](1) == "costs 20"
    assert (row.loads, cache.stats().total.load_errors) == (2, 0)


def test_a_page_is_not_built_from_an_outdated_copy(shops):
    shop, row = shops
    (_, price, page), (writer, _, others_page) = shop(bus=False), shop()  # it hears of nothing
    price(1)
    row.value = 20
    writer.invalidate(page.key(1), price.key(1))
    assert price(1) == 10
    assert page(1) == others_page(1) == "costs 20"


def test_a_tag_that_goes_during_the_outer_load_keeps_it_from_being_used(shops):
    shop, row = shops
    (cache, price, _), (writer, _, _), slow = shop(), shop(), Origin(held=True)
    loading = start(cache.get_or_load, "basket", lambda: [price(1), slow()], 900)
    slow.await_load()
    row.value = 20
    writer.invalidate_tags("prices")
    slow.release()
    assert loading.result() == [10, "old"]
    assert writer.get_or_load("basket", lambda: "built again", 900) == "built again"


def test_an_inner_call_that_raised_passes_on_its_tags_too(shops):
    shop, row = shops
    cache, price, _ = shop()

    def offer():
        try:
            return price(1)
        except KeyError:
            return "sold out"

    row.value = KeyError()
    assert cache.get_or_load("offer", offer, 900) == "sold out"
    row.value = 20
    cache.invalidate_tags("prices")
    assert cache.get_or_load("offer", offer, 900) == 20


def test_a_batch_of_a_functions_keys_is_as_if_the_function_had_loaded_them(shops):
    shop, row = shops
    cache, price, _ = shop()

    def batch():
        keys = [price.key(1), price.key(2)]
        return [*cache.get_or_load_many(keys, lambda k: dict.fromkeys(k, row.value), 900).values()]

    assert (batch(), shop()[1](2), row.loads) == ([10, 10], 10, 0)
    row.value = 20
    cache.invalidate_tags("prices")
    assert batch() == [20, 20]


def test_an_inherited_tag_lasts_as_long_as_the_outer_entry(open_sync, admin):
    cache = open_sync()
    cache.get_or_load("outer", lambda: cache.get_or_load("inner", int, 9, tags=["t"]), 9000)
    (record,) = admin.keys("cachectl:tag:*")
    assert admin.ttl(record) >= admin.ttl("outer") > 8000


def test_past_the_limit_of_tags_the_value_is_returned_and_not_stored(
    open_sync, admin, monkeypatch, caplog
):
    monkeypatch.setattr(loader, "MOST_INHERITED_TAGS", 3)
    cache = open_sync()
    row = cache.cached("row:{id}", ttl=900, tags=["row:{id}"])(lambda id: id)
    assert cache.get_or_load("rows", lambda: [*map(row, range(4))], 900) == [0, 1, 2, 3]
    assert (admin.exists("rows"), ".uncached" in caplog.text) == (0, True)
