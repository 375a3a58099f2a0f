import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import fakeredis
import pytest

from cachectl.bloom.draft import put_values
from cachectl.client import AsyncCache, BloomGuard, Cache, CacheUsageError, InvalidationFailed
from cachectl.sandbox.processes import wait_until
from cachectl.sandbox.proxy import FaultProxy
from tests.bloom.support import KEY, STRANGER, after_the_scan, blocks
from tests.client.support import CALM, OnALoop, never
from tests.grants import limited_url
from tests.support import calls

DECLARED = BloomGuard("users", adds_every_id=True)


@pytest.fixture(params=[Cache, OnALoop], ids=["threads", "asyncio"])
def open_cache(request, shop):
    opened = []

    def opener(url=None, **settings):
        quiet = {"not_found_ttl": 0, "publish_interval": 0, "health_check_interval": 0}
        opened.append(request.param(url or shop.url, **CALM | quiet | settings))
        return opened[-1]

    shop.build()
    yield opener
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda cache: cache.close(), opened))


def loads(cache, id, guard=DECLARED):
    """Whether a miss on this id reaches the database."""
    asked = []
    cache.get_or_load(f"user:{id}", lambda: asked.append(id), 60, guard=guard.id(id))
    return bool(asked)


def lease(shop, left_s):
    shop.redis.setrange(KEY, 24, ((shop.redis.time()[0] + left_s) * 1000).to_bytes(8))


def test_absent_is_believed_only_under_a_lease_or_a_declaration(shop, open_cache, caplog):
    cache, guard = open_cache(), BloomGuard("users")
    assert [loads(cache, STRANGER, guard) for _ in range(3)] == [True] * 3
    assert caplog.text.count("nothing keeps it current") == 1
    lease(shop, 600)
    shop.redis.set(f"{KEY}:confirmed", 2**50)  # as from a follower that always answers
    assert [loads(cache, id, guard) for id in (7, "007", STRANGER, "x")] == [
        True,
        True,
        False,
        True,
    ]
    lease(shop, -1)
    assert loads(cache, STRANGER, guard)
    assert "follower is down or behind" in caplog.text
    assert shop.health().keeper == "nobody"
    assert not loads(cache, STRANGER)
    assert shop.build()["kept_current_by"] == "application"
    assert cache.stats().total.turned_away == 2


def test_one_round_trip_and_only_on_a_miss(shop, open_cache):
    cache = open_cache(local_ttl=0, bus=False, not_found_ttl=30)
    cache.get_or_load("user:7", lambda: "Ada", 60, guard=DECLARED.id(7))
    shop.redis.config_resetstat()
    assert cache.get_or_load("user:7", never, 60, guard=DECLARED.id(7)) == "Ada"
    assert calls(shop.redis, "bitfield_ro") == 0
    keys = [f"user:{STRANGER + n}" for n in range(50)]
    found = cache.get_or_load_many(keys, never, 60, guard=lambda key: DECLARED.id(key[5:]))
    assert found == dict.fromkeys(keys)
    assert (calls(shop.redis, "bitfield_ro"), calls(shop.redis, "evalsha")) == (1, 0)
    assert shop.redis.keys("user:*") == [b"user:7"]


@pytest.mark.parametrize(
    "harm",
    [
        lambda r: r.delete(KEY),
        lambda r: r.set(KEY, r.getrange(KEY, 0, 200)),
        lambda r: r.setrange(KEY, 3, b"\x09"),
        lambda r: r.setrange(KEY, 6, b"\x02"),
        lambda r: (r.delete(KEY), r.lpush(KEY, 1)),
    ],
    ids=["evicted", "cut", "newer", "spoiled", "foreign"],
)
def test_a_filter_in_doubt_lets_everything_through(shop, open_cache, harm):
    cache = open_cache()
    assert not loads(cache, STRANGER)
    harm(shop.redis)
    existed = shop.redis.exists(KEY)
    assert cache.invalidate("user:8", guard=DECLARED.id(8))
    assert (loads(cache, 7), loads(cache, STRANGER), shop.redis.exists(KEY)) == (
        True,
        True,
        existed,
    )
    shop.build("--yes", "--capacity", "77k")
    assert (loads(cache, 7), loads(cache, STRANGER)) == (True, False)


def test_a_writer_reads_its_own_insert_even_during_a_rebuild(shop, open_cache, monkeypatch):
    writer, reader = open_cache(), open_cache()
    assert not loads(reader, 500)
    with writer.invalidating("user:500", guard=DECLARED.id(500)):
        pass
    assert loads(reader, 500)
    after_the_scan(
        monkeypatch, lambda: writer.invalidate(guard=[DECLARED.id(501), DECLARED.id(502)])
    )
    shop.build("--capacity", "90k")
    assert [loads(reader, id) for id in (501, 502, 503)] == [True, True, False]


def test_an_add_that_fails_raises_and_is_retried(shop, open_cache):
    with FaultProxy(("127.0.0.1", shop.server.port)) as proxy:
        cache = open_cache(f"redis://127.0.0.1:{proxy.port}", breaker_cooldown=0.05)
        assert not loads(cache, 500)
        proxy.kill()
        assert loads(cache, STRANGER)
        with pytest.raises(InvalidationFailed, match="could not add"):
            cache.invalidate(guard=DECLARED.id(500))
        proxy.restore()
        assert loads(cache, 500)
        wait_until(lambda: shop.answers(500) == ["maybe"], "the retry")
        wait_until(lambda: not loads(cache, STRANGER), "trust to return")
        cache.close()


def test_an_id_that_cannot_be_added_invalidates_a_declared_filter(shop, open_cache):
    cache = open_cache()
    cache.invalidate(guard=[DECLARED.id("abc"), DECLARED.id(None)])  # no row can have these
    assert not loads(cache, STRANGER)
    cache.invalidate(guard=DECLARED.id(b"500"))
    assert loads(cache, 500)
    wait_until(lambda: shop.health().state == "invalidated", "the filter to be marked")


def test_an_older_dump_is_noticed(shop, open_cache):
    cache, dump = open_cache(), shop.redis.get(KEY)
    cache.invalidate(guard=DECLARED.id(500))
    shop.redis.set(KEY, dump)
    assert loads(cache, 500)
    assert loads(open_cache(), 500)
    assert shop.answers(500) == ["maybe"]
    shop.build()
    assert not loads(cache, STRANGER)


def test_on_a_cluster(shop, open_cache, cluster):
    shop.use(cluster)
    for name in "abc":
        put_values(shop.store(name), [1, 2])
        cache, guard = open_cache(), BloomGuard(name, adds_every_id=True)
        assert [loads(cache, id, guard) for id in (1, 3)] == [True, False]
        cache.invalidate("user:3", guard=guard.id(3))
        assert loads(cache, 3, guard)


def test_the_decorator(shop):
    shop.build()
    with Cache(shop.url, **CALM) as cache:

        @cache.cached("user:{id}", ttl=300, guard=DECLARED)
        def get_user(id: int) -> str | None:
            return "row"

        assert (get_user(7), get_user(id=500)) == ("row", None)
        get_user.invalidate(500)
        assert get_user(500) == "row"

    async def main():
        async with AsyncCache(shop.url, **CALM) as cache:
            by_id = BloomGuard("users", by="user.id", adds_every_id=True)

            @cache.cached("page:{page}:{user.id}", ttl=300, guard=by_id)
            async def get_page(page: int, user) -> str | None:
                return "row"

            old, new = SimpleNamespace(id=1), SimpleNamespace(id=600)
            assert await asyncio.gather(get_page(1, new), get_page(600, old)) == [None, "row"]
            await get_page.invalidate(1, new)
            assert await get_page(2, new) == "row"

    asyncio.run(main())


def test_fields_are_matched_to_columns_by_name_and_never_guessed(shop, caplog):
    shop.sql("CREATE TABLE t (a int, b int, PRIMARY KEY (a, b)); INSERT INTO t VALUES (1, 2)")
    shop.build(table="t")
    guard = BloomGuard("t", adds_every_id=True)
    with Cache(shop.url, **CALM) as cache:
        named = cache.cached("n:{b}:{a}", ttl=60, guard=guard)(lambda a, b: "row")
        unnamed = cache.cached("u:{x}:{y}", ttl=60, guard=guard)(lambda x, y: "row")
        assert (named(1, 2), named(2, 1), unnamed(2, 1), unnamed(5, 5)) == (
            "row",
            None,
            "row",
            "row",
        )
    assert "see by=" in caplog.text


def test_mistakes_are_named_and_fakeredis_lets_everything_through():
    with Cache(fakeredis.FakeRedis(), **CALM) as cache:
        for mistake, message in [
            (lambda: BloomGuard("a{b}"), "cannot name"),
            (lambda: BloomGuard("a", prefix="mine:"), "cachectl:"),
            (lambda: cache.get_or_load("k", never, 1, guard=DECLARED), "needs the id"),
            (lambda: cache.invalidate("k", guard=DECLARED), "needs the id"),
            (lambda: cache.get_or_load_many(["k"], never, 1, guard=DECLARED), "function"),
            (lambda: cache.cached("k:{id}", 1, guard="users")(lambda id: 1), "takes a BloomGuard"),
            (lambda: cache.cached("k", 1, guard=DECLARED)(lambda: 1), "needs a field"),
            (lambda: cache.cached("k:{id}", 1, guard=BloomGuard("u", by="i"))(lambda id: 1), "by="),
            (lambda: cache.clone(lease=61), "at most 60"),
        ]:
            with pytest.raises(CacheUsageError, match=message):
                mistake()
        assert cache.invalidate("user:1", guard=DECLARED.id(1))
        assert loads(cache, STRANGER)


def test_the_pages_example_runs_with_the_listed_grants(shop, server, caplog):
    shop.use(server)
    shop.build()
    url = limited_url(server, "BloomGuard")
    scope = {"__name__": __name__, "db": shop.db, "cache": shop.enter_context(Cache(url, **CALM))}
    for example in blocks("bloom.md", "python"):
        exec(example, scope)
    assert scope["cache"].stats().total.turned_away >= 2
    assert (shop.redis.acl_log(), caplog.text) == ([], "")
