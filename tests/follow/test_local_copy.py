"""`BloomGuard(local=True)`: a copy of the filter in the process."""

import pytest

from cachectl.client import BloomGuard, Cache
from cachectl.sandbox.processes import wait_until
from tests.bloom.support import KEY, STRANGER
from tests.client.support import CALM, OnALoop
from tests.follow.support import install

LOCAL = BloomGuard("users", local=True)


def is_there(app, id, guard=LOCAL):
    return bool(app.get_or_load(f"row:{id}", lambda: True, 0.001, guard=guard.id(id)))


def await_copy(app, guard=LOCAL):
    """The follower of these tests confirms nothing, so only a copy turns anything away."""
    wait_until(lambda: not is_there(app, STRANGER, guard), "a copy")


def calls(shop, name):
    return shop.redis.info("commandstats").get(f"cmdstat_{name}", {}).get("calls", 0)


@pytest.fixture
def app(shop):
    return shop.enter_context(Cache(shop.url, **CALM))


@pytest.mark.parametrize("build", [Cache, OnALoop])
@pytest.mark.parametrize("options", [[], ["--counting"]], ids=["bits", "counters"])
def test_it_follows_adds_deletes_and_rebuilds(shop, follower, build, options):
    install(shop)
    shop.build(*options)
    follower.settle()
    app = build(shop.url, **CALM)
    shop.callback(app.close)
    await_copy(app)
    assert all(is_there(app, id) for id in range(1, 101))
    first = app._core.guards if build is Cache else None
    bits = first and first.copies[LOCAL.copy_key]._bits
    shop.sql("INSERT INTO users SELECT generate_series(500, 1500); DELETE FROM users WHERE id = 7")
    follower.check()
    wait_until(lambda: all(is_there(app, id) for id in range(500, 1501, 9)), "the adds")
    wait_until(lambda: is_there(app, 7) != bool(options), "the delete")
    assert not first or first.copies[LOCAL.copy_key]._bits is bits  # no second download
    shop.sql("DELETE FROM users WHERE id = 8; INSERT INTO users VALUES (2000)")
    shop.build("--capacity", "1M")
    wait_until(lambda: not is_there(app, 8), "the new generation")
    assert is_there(app, 2000)


def test_it_asks_redis_nothing(shop, follower, app):
    install(shop, "--bloom", "users", "--bloom", "emails=email")
    follower.settle()

    @app.cached("user:{id}", ttl=60, guard=LOCAL)
    def by_id(id: int) -> int | None:
        return id

    @app.cached("mail:{email}", ttl=60, guard=BloomGuard("emails", local=True), not_found=KeyError)
    def by_email(email: str) -> str:
        return email

    def refused(email):
        try:
            return not by_email(email)
        except KeyError:
            return True

    wait_until(lambda: by_id(STRANGER) is None and refused("nobody"), "the copies")
    shop.redis.config_resetstat()
    before = app.stats().total.turned_away
    assert [by_id(500), by_id("0501"), by_id(id=502), refused("a")] == [None, None, None, True]
    many = app.get_or_load_many(["503"], lambda _: 1 / 0, 60, guard=LOCAL.id)
    assert (many, app.stats().total.turned_away - before) == ({"503": None}, 5)
    assert (calls(shop, "get"), calls(shop, "bitfield_ro")) == (0, 0)
    assert (by_id(7), by_email("u7@example.com")) == (7, "u7@example.com")


def test_its_own_new_ids_are_never_absent(shop, follower, app):
    install(shop)
    shop.build("--counting")
    follower.settle()
    app.invalidate("row:499", guard=LOCAL.id(499))
    await_copy(app)
    assert is_there(app, 499)
    for id in range(500, 520):
        app.invalidate(f"row:{id}", guard=LOCAL.id(id))
        assert is_there(app, id)


def test_adds_that_are_not_in_the_log_are_fetched(shop, follower, app):
    install(shop)
    follower.settle()
    await_copy(app)
    shop.redis.set(f"{KEY}:log", "in the way", px=300)
    shop.sql("INSERT INTO users VALUES (500)")
    follower.check()
    wait_until(lambda: is_there(app, 500) and not is_there(app, STRANGER), "another download")
    wait_until(lambda: shop.redis.pttl(f"{KEY}:log") > 1000, "a log that expires")


@pytest.mark.parametrize("mishap", ["evicted", "spoiled", "lapsed", "frozen"])
def test_in_doubt_it_says_maybe(shop, server, follower, mishap):
    shop.use(server)
    install(shop)
    follower.settle()
    app = shop.enter_context(Cache(shop.url))
    await_copy(app)
    if mishap == "evicted":
        shop.redis.delete(KEY)
    elif mishap == "spoiled":
        shop.store().step("spoil", 2)
    else:
        shop.redis.setrange(KEY, 24, (shop.health().now_ms + 1500).to_bytes(8))
        copy = app._core.guards.copies[LOCAL.copy_key]
        before = copy._trusted_until
        wait_until(lambda: copy._trusted_until < before - 60, "the shorter lease")
    if mishap == "frozen":
        server.freeze()
    wait_until(lambda: is_there(app, STRANGER), "a maybe")


def test_with_no_follower_it_needs_the_promise(shop, app):
    shop.build()
    promised = BloomGuard("users", adds_every_id=True, local=True)
    assert is_there(app, 1)
    assert is_there(app, 2, promised)
    wait_until(lambda: app._core.guards.copy_lacks(promised.id(STRANGER)), "a copy")
    assert is_there(app, STRANGER)
    with app.clone() as other:
        other.invalidate("row:500", guard=promised.id(500))
    wait_until(lambda: is_there(app, 500, promised), "the other's add")
