"""The library's pages say what the code does."""

import re
from dataclasses import asdict
from pathlib import Path

import psycopg

from cachectl.client import Settings
from cachectl.client.telemetry import COUNTERS, LATENCIES
from cachectl.protocol import bus
from cachectl.protocol.entries import FREE, VALUE, Entry, pack
from cachectl.protocol.reasons import Reason
from cachectl.sandbox.processes import wait_until
from tests.client.support import never
from tests.grants import limited_url

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


def test_the_guide_runs(url, admin, postgres):
    with psycopg.connect(postgres.dsn, autocommit=True) as db:
        db.execute("CREATE DATABASE library_guide")
    scope = {"__name__": __name__, "redis_url": url, "dsn": postgres.dsn_for("library_guide")}
    for example in blocks("library.md", "python"):
        exec(example, scope)
    assert admin.exists("member:8", "members:count") == 2
    scope["cache"].close()
    for _ in range(2):
        scope["add_views"]("0b9f2c1e-7d3a-4f6b-9c8d-1a2b3c4d5e6f", {"member:7": 10})
    with psycopg.connect(scope["dsn"]) as db:
        assert db.execute("SELECT * FROM views").fetchall() == [("member:7", 13)]


def test_the_tutorial_runs(url, admin, postgres):
    with psycopg.connect(postgres.dsn, autocommit=True) as db:
        db.execute("CREATE DATABASE tutorial")
    scope = {"__name__": __name__, "redis_url": url, "dsn": postgres.dsn_for("tutorial")}
    for example in blocks("tutorial.md", "python"):
        exec(example, scope)
    scope["cache"].close()
    assert admin.exists("book:1", "books:page:0", "book:2") == 2


def test_the_page_on_values_runs(url, admin):
    scope = {"__name__": __name__, "redis_url": url}
    for example in blocks("library-values.md", "python"):
        exec(example, scope)
    assert admin.exists("orders", "pages", "avatar:7") == 3


def test_the_reference_lists_every_setting_and_counter():
    page = (DOCS / "library-reference.md").read_text()
    documented = dict(re.findall(r"^\| `(\w+)` \| `([^`]+)` \|", page, re.M))
    assert documented == {name: repr(value) for name, value in asdict(Settings()).items()}
    assert [name for name in (*COUNTERS, *LATENCIES, *Reason) if f"`{name}`" not in page] == []


def test_the_formats_examples_are_real(open_sync, admin):
    (entry,), (message,) = blocks("entry-format.md", "hex"), blocks("entry-format.md", "json")
    assert bytes.fromhex(entry) == pack(Entry(VALUE, FREE, 0.1, b"12345678", b'{"id":7}', 0), 0)
    admin.set("user:7", bytes.fromhex(entry))
    assert open_sync().get_or_load("user:7", never, 300) == {"id": 7}
    assert "".join(message.split()).encode() == bus.message("evict", ["user:7"])


def test_the_listed_grants_are_enough(open_sync, server, caplog):
    with server.client() as client:
        cache = open_sync(limited_url(server, "the library"))
        cache.get_or_load("user:1", lambda: 1, 300)
        wait_until(lambda: client.exists("cachectl:clients"), "a report")
        wait_until(lambda: cache.stats().tracking, "tracking")
        assert cache.invalidate("user:1")
        cache.close()
        assert (client.acl_log(), client.keys(), caplog.text) == ([], [], "")


def test_the_listed_grants_are_enough_for_counters(open_sync, server):
    cache, flushed = open_sync(limited_url(server, "counters")), []
    views = cache.counter("views", flush=lambda _, counts: flushed.append(counts), every=60)
    views.add("a")
    views.flush()
    assert (flushed, server.client().acl_log()) == ([{"a": 1}], [])
