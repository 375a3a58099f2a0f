"""A Django project, and the checks that test_django.py runs in it."""

import asyncio
import datetime
import functools
import json
import math
import pickle
import sys
import time
import unittest
import uuid
import zlib

import django
import pytest
import redis
from django.apps import AppConfig
from django.conf import settings
from django.core.cache import cache, caches
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, models, transaction
from django.http import HttpResponse
from django.template import Context, Engine
from django.test import Client
from django.urls import path
from django.utils.functional import SimpleLazyObject
from django.views.decorators.cache import cache_page

from cachectl.client import Cache, CacheUsageError, PickleCodec, RedisUnavailable
from cachectl.django import CacheBackend, invalidate_on_commit
from cachectl.protocol.address import parse_url
from cachectl.protocol.entries import MARKED
from cachectl.sandbox.processes import free_port, wait_until
from tests.client.support import CALM, Origin, lease_of, never, start
from tests.client.test_docs import blocks


class Shop(AppConfig):
    name, label = "tests.adapters", "shop"


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


checks, url, address = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
examples, page = blocks("django.md", "python"), {"__name__": __name__, "redis_url": url}
exec(examples[0], page)
ours = page["CACHES"]["default"] | {"OPTIONS": CALM}
down = ours | {"LOCATION": f"redis://127.0.0.1:{free_port()}", "OPTIONS": {}}
database = {name.upper(): address[name] for name in ("user", "password", "host", "port")}
settings.configure(
    CACHES={
        "default": ours,
        "as installed": page["CACHES"]["default"],
        "other": ours | {"KEY_PREFIX": "a*", "OPTIONS": CALM | {"lease": 3}},
        "twin": ours | {"LOCATION": f"{url},redis://replica", "OPTIONS": CALM | {"lease": 3}},
        "hashed": ours | {"KEY_FUNCTION": lambda key, *_: str(hash(key))},
        "down": down,
        "lenient": down | {"OPTIONS": {"IGNORE_EXCEPTIONS": True}},
        "in memory": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"},
        "builtin": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": url},
    },
    DATABASES={
        "default": database | {"NAME": address["dbname"], "ENGINE": "django.db.backends.postgresql"}
    },
    INSTALLED_APPS=[f"{__name__}.Shop"],
    ROOT_URLCONF=__name__,
    SECRET_KEY="test",
    ALLOWED_HOSTS=["*"],
    SESSION_ENGINE="django.contrib.sessions.backends.cache",
    MIDDLEWARE=["django.contrib.sessions.middleware.SessionMiddleware"],
)
django.setup()
admin = redis.Redis.from_url(url.replace("few:pw@", ""))
if admin.info()["cluster_enabled"]:
    admin = redis.RedisCluster.from_url(url)


def visit(request):
    request.session["visits"] = request.session.get("visits", 0) + 1
    return HttpResponse(request.session["visits"])


urlpatterns = [
    path("now", cache_page(60)(lambda _: HttpResponse(time.time()))),
    path("down", cache_page(60, cache="down")(lambda _: HttpResponse("served"))),
    path("me", visit),
    path("orders/<pk>", visit, name="order"),
]


def the_api():
    values = {f"k{n}": v for n, v in enumerate([None, True, 7, "7", b"\xffCC", {1: (2,)}, 2**70])}
    assert cache.set_many(values) == []
    assert repr(cache.get_many([*values, "absent"])) == repr(values)
    assert (cache.add("k0", 1), cache.add("new", 2**60, None), "k0" in cache) == (False, True, True)
    assert (cache.incr("new"), cache.decr("new", 2), admin.ttl(":1:new")) == (
        2**60 + 1,
        2**60 - 1,
        -1,
    )
    assert (cache.touch("new", 50), admin.ttl(":1:new"), cache.touch("absent")) == (True, 50, False)
    with pytest.raises(ValueError, match="not found"):
        cache.incr("absent")
    with pytest.raises(TypeError):
        cache.incr("k3")
    assert (cache.incr_version("k2"), cache.get("k2"), cache.get("k2", version=2)) == (2, None, 7)
    assert (cache.delete("k1"), cache.delete("k1"), cache.set("k3", 1, 0)) == (True, False, None)
    assert (cache.get_or_set("k0", never), cache.get_or_set("k3", 0, 50)) == (None, 0)
    assert (cache.get_or_set("n", lambda: 0, None), cache.incr("n"), admin.ttl(":1:n")) == (
        0,
        1,
        -1,
    )

    origin = Origin(held=True)
    readers = [
        start(lambda a=a: caches[a].get_or_set("hot", origin)) for a in ["default", "twin"] * 4
    ]
    origin.await_load()
    assert (cache.get("hot"), "hot" in cache, cache.touch("hot")) == (None, False, False)
    origin.release()
    assert ({reader.result() for reader in readers}, origin.loads) == ({"old"}, 1)
    origin.hold()
    late = start(cache.get_or_set, "late", origin)
    origin.await_load()
    assert cache.delete("late") is False
    origin.release()
    assert (late.result(), cache.get("late")) == ("old", None)

    async def awaited():
        await cache.aset_many({"a": 0})
        await asyncio.gather(*(cache.aincr("a") for _ in range(20)))
        return await cache.aget_many(["a"]), await cache.aget_or_set("b", lambda: 1)

    assert asyncio.run(awaited()) == ({"a": 20}, 1)

    caches["other"].set("k", 1)
    for name in ("celery", ":x:1", "ab:1:k"):
        admin.set(name, 1)
    with pytest.raises(ImproperlyConfigured, match="KEY_FUNCTION"):
        caches["hashed"].clear()
    cache.clear()
    assert (cache.get_many(values), cache.get("k2", version=2)) == ({}, None)
    assert caches["other"].get("k") == 1
    caches["other"].clear()
    assert admin.exists("celery", ":x:1", "ab:1:k", "a*:1:k") == 3


def the_page():
    for example in examples[1:]:
        exec(example, page)
    globals()["Product"] = page["Product"]  # for pickle
    cheapest, set_price, price_of = page["cheapest"], page["set_price"], page["price_of"]
    for price in (10, 20):
        set_price(7, price)
        assert (
            [product.price for product in cheapest()] == [price] == [cache.get("cheapest")[0].price]
        )
    assert price_of(7) == 20
    page["halve_prices"]()
    assert price_of(7) == 10
    with transaction.atomic():
        set_price(7, 99)
        assert (lease_of(admin, ":1:cheapest"), cheapest()[0].price) == (MARKED, 99)
        transaction.set_rollback(True)
    wait_until(lambda: not admin.exists(":1:cheapest"), "the mark to go")
    assert cheapest()[0].price == cache.get("cheapest")[0].price == 10
    with transaction.atomic(), pytest.raises(CacheUsageError, match="inside a transaction"):
        page["library"].counter("views", never).flush()
    invalidate_on_commit(cache, "cheapest")
    assert not admin.exists(":1:cheapest")
    another_backend()
    rows_as_arguments(page["library"], page["Product"])
    outcome = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(page["PriceTests"]).run(outcome)
    assert (outcome.testsRun, outcome.errors, outcome.failures) == (1, [], [])
    assert price_of(7) == 10


def another_backend():
    other = caches["in memory"]
    other.set_many({"a": 1, "b": 1})
    with transaction.atomic():
        invalidate_on_commit(other, "a")
        assert "a" in other
    invalidate_on_commit(other, "b")
    assert other.get_many("ab") == {}


def rows_as_arguments(library, Product):
    class Offer(Product):
        class Meta:
            app_label, proxy = "shop", True

    class Fee(models.Model):
        price = models.IntegerField()

        class Meta:
            app_label = "shop"

    price = library.cached("of:{row.pk}", 900)(lambda row: row.price)
    rows = [
        Product(price=1),
        Product(price=2),
        Product(1, 3),
        SimpleLazyObject(lambda: Offer(2, 4)),
    ]
    assert [*map(price, rows)] == [1, 2, 3, 4]
    with pytest.raises(CacheUsageError, match="products and shop_fee"):
        price(Fee(1, 5))


class Colour(models.TextChoices):
    RED = "r", "Red"


def everyday_values():
    from rest_framework import serializers

    class Order(models.Model):
        id = models.UUIDField(primary_key=True, default=uuid.uuid4)
        total = models.DecimalField(max_digits=9, decimal_places=2)
        placed = models.DateTimeField(auto_now=True)
        due = models.DateField(null=True)
        wait = models.DurationField(default=datetime.timedelta(2))
        limit = models.FloatField(default=math.inf)

        class Meta:
            app_label = "shop"

    class Orders(serializers.ModelSerializer):
        link = serializers.HyperlinkedIdentityField("order")

        class Meta:
            model, fields = Order, ("id", "total", "placed", "due", "link")

    globals()["Order"], Order.__qualname__ = Order, "Order"  # for pickle
    with connection.schema_editor() as editor:
        editor.create_model(Order)
    Order.objects.bulk_create(
        Order(total=n, due=f"2026-05-0{n}" if n % 2 else None) for n in range(6)
    )
    plain, pickling = (
        Cache(url, strict=True, local_ttl=0, codec=c, **CALM) for c in (None, PickleCodec("s"))
    )

    def through(cache, value):
        key = str(uuid.uuid4())
        return [cache.get_or_load(key, load, 9) for load in (lambda: value, never)][1]

    page = Engine().from_string("<b>{{ name }}</b>").render(Context({"name": "<"}))
    rows = Order.objects.order_by("total")
    for value in ([*rows.values()], [*rows.values_list()], page, {Colour.RED: Colour.RED}):
        assert (repr(through(plain, value)), type(through(plain, value))) == (
            repr(value),
            type(value),
        )
    for data in (
        Orders(each, many=each is rows, context={"request": None}).data for each in (rows, rows[0])
    ):
        assert through(plain, data) == data
    found = through(pickling, rows.all())
    with connection.execute_wrapper(never):
        assert [order.total for order in found] == [*range(6)]


def views_and_sessions():
    client = Client()
    assert client.get("/now").content == client.get("/now").content
    assert [client.get("/me").content for _ in range(2)] == [b"1", b"2"]
    caches["builtin"].set_many({"text": "é", "number": 1})
    assert (cache.get("text"), cache.incr("number"), caches["builtin"].get("number")) == ("é", 2, 2)
    for foreign in (b"\x80\x05broken", zlib.compress(pickle.dumps("row")), b'{"as": "JSON"}'):
        for call, absent in [
            (cache.get, None),
            (cache.has_key, False),
            (cache.touch, False),
            (lambda key: cache.get_many([key]), {}),
            (lambda key: (cache.add(key, 1), cache.get(key)), (True, 1)),
            (lambda key: (cache.get_or_set(key, 2), cache.get(key)), (2, 2)),
            (lambda key: (cache.get_or_set(key, lambda: 3), cache.get(key)), (3, 3)),
        ]:
            admin.set(":1:foreign", foreign)
            assert call("foreign") == absent
        admin.set(":1:foreign", foreign)
        with pytest.raises(ValueError, match="not found"):
            cache.incr("foreign")
    hasty = CacheBackend(url, {"OPTIONS": CALM | {"load_timeout": 0.1, "lease": 0.6}})
    assert hasty.get_or_set("slow", lambda: time.sleep(1) or "slow") == cache.get("slow") == "slow"
    assert type(cache.get_or_set("unreadable", Unreadable)) is Unreadable
    staging = CacheBackend(url, {"OPTIONS": CALM | {"prefix": "staging:"}})
    assert (staging.get("text"), staging.add("n", 1), staging.incr("n")) == (None, True, 2)
    assert (staging.get_or_set("text", lambda: 1), admin.exists("staging::1:text")) == (1, 1)
    assert (staging.clear(), admin.keys("staging:*"), cache.get("text")) == (True, [], "é")


def a_login_outlasts_stalls_and_refusals():
    settings.SESSION_CACHE_ALIAS, client = "as installed", Client(raise_request_exception=False)
    assert client.get("/me").content == b"1"
    admin.client_pause(1200)
    assert client.get("/me").content == b"2"
    admin.client_pause(1200, all=False)
    assert client.get("/me").content == b"3"
    admin.config_set("maxmemory", 1)
    assert client.get("/me").status_code == 500
    admin.config_set("maxmemory", 0)
    time.sleep(0.3)  # for any eviction that the refusal set off
    assert client.get("/me").content == b"4"


def the_options_of_djangos_own():
    heroku = CacheBackend("rediss://127.0.0.1:1", {"OPTIONS": {"ssl_cert_reqs": None}})
    assert heroku.cache._target.address == parse_url("rediss://127.0.0.1:1?ssl_cert_reqs=none")
    with pytest.raises(ImproperlyConfigured, match="ssl_cert_reqs"):
        CacheBackend(url, {"OPTIONS": {"ssl_cert_req": None}})


def an_outage():
    down, lenient = caches["down"], caches["lenient"]
    assert (down.get_or_set("k", lambda: 2), down.get_or_set("k", 3)) == (2, 3)
    assert Client().get("/down").content == b"served"
    assert (lenient.get("k", 1), lenient.get_many("ab")) == (1, {})
    assert (lenient.set("k", 1), lenient.set_many({"a": 1})) == (None, ["a"])
    raising = [down.get, lambda key: down.set(key, 1)]
    for each in (down, lenient):
        raising += each.incr, each.delete, functools.partial(each.add, value=1)
    for call in raising:
        with pytest.raises(RedisUnavailable):
            call("k")


globals()[checks]()
