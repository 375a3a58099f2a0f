import json
import os
import shutil
import signal
import sys
import threading
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.coldstart.key_file import SavedKey, read_keys, write_keys
from cachectl.protocol.address import Tls, parse_url
from cachectl.sandbox.processes import wait_until
from cachectl.servers.pasteable import Pasteable
from cachectl.text import escape
from cachectl.warm.fillers import Attempt
from cachectl.warm.pace import Pace
from tests.cli.test_manual import read_until
from tests.grants import limited_url
from tests.support import ROOT, cluster_client, finish, numbered, spawn
from tests.web import serving

APP = """
import asyncio, threading, time
from cachectl.client import AsyncCache, Cache

cache = Cache({url!r}, prefix="staging:", redis_timeout=5)
other = AsyncCache({url!r}, redis_timeout=5)
loads = []

@cache.cached("user:{{id}}", ttl=900, not_found=LookupError)
def user(id: int) -> int:
    print("loading")
    loads.append((id, threading.current_thread()))
    if id == 404:
        raise LookupError
    if id == 500:
        raise ValueError("s3cret")
    time.sleep(60 * (id == 504))
    return id

@other.cached("price:{{sku}}", ttl=900)
async def price(sku: str) -> str:
    await asyncio.sleep(60 * (sku == "slow"))
    return sku

def tenant() -> str:
    return "a"

@cache.cached("user:{{tenant}}:{{id}}", ttl=900, context={{"tenant": tenant}})
def of_tenant(id: int) -> int: ...

@cache.cached("user:{{id}}:row", ttl=900, ignore=["db"])
def with_session(db, id: int) -> int: ...
"""


@pytest.fixture
def app(server, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "warmed.py").write_text(APP.format(url=server.url))
    yield lambda: sys.modules["warmed"]
    if module := sys.modules.pop("warmed", None):
        module.cache.close()


def saved(names):
    raw = (name if isinstance(name, bytes) else name.encode() for name in names)
    write_keys(path := Path("keys.json"), [SavedKey(escape(name), "", 1, 60) for name in raw])
    return path


@pytest.fixture
def warm(cachectl):
    def run(names, *options):
        return cachectl("warm", saved(names), "-y", "--rate", "10k", "--format", "json", *options)

    return run


def counts(result):
    return tuple(result.json[n] for n in ("warmed", "already_cached", "failed", "skipped"))


def storing(client):
    def page(request):
        client.set(b"user:" + unquote_to_bytes(request.path.removeprefix("/users/")), "theirs")
        return 200, {}, b""

    return page


def through(site, url):
    return "--key", "user:{id}", "--http", site.url + "/users/{id}", "-u", url


def test_a_function_with_a_prefix_costliest_first(server, app, warm):
    names = [f"staging:user:{id}" for id in (3, 404, 1, 2)] + ["user:9", "staging:user:x"]
    server.client().set("staging:user:1", "there")
    done = warm(names, "--app", "warmed:user")
    assert (done.code, counts(done)) == (0, (3, 1, 0, 2))
    assert app().loads == [(id, threading.main_thread()) for id in (3, 404, 2)]
    assert (app().user(3), len(app().loads)) == (3, 3)
    assert counts(warm(names, "--app", "warmed:user")) == (0, 4, 0, 2)


@pytest.mark.parametrize("concurrency", [1, 3])
def test_several_functions_and_one_that_raises(app, warm, concurrency):
    names = ["staging:user:500", "price:a%3Ab", *numbered("staging:user:%d", 5)]
    done = warm(
        names, "--app", "warmed:user", "--app", "warmed:price", "--concurrency", concurrency
    )
    assert (done.code, counts(done), "s3cret" in done.words) == (3, (6, 0, 1, 0), False)
    assert done.json["failures"][0]["reason"] == "the function raised ValueError"


@pytest.mark.parametrize(
    ("function", "name"), [("user", "staging:user:504"), ("price", "price:slow")]
)
def test_a_call_that_hangs(app, warm, function, name):
    done = warm([name], "--app", f"warmed:{function}", "--load-timeout", 0.2)
    assert (done.code, done.json["failures"][0]["reason"]) == (3, "no answer in time")


def test_a_page_that_never_ends_holds_up_no_other(server, warm):
    def trickle():
        for _ in range(600):
            time.sleep(0.05)
            yield b"x"

    store = storing(server.client())
    with serving(lambda r: (200, {}, trickle()) if r.path.endswith("/0") else store(r)) as site:
        done = warm(numbered("user:%d", 5), *through(site, server.url), "--load-timeout", 1.5)
    assert (counts(done), done.json["failures"][0]["reason"]) == ((4, 0, 1, 0), "no answer in time")


def test_a_service_that_bills_each_command_gets_a_small_default(server, cachectl):
    words = ("--key", "user:{id}", "--http", "http://a.invalid/{id}", "-u", server.url, "--dry-run")
    plan = cachectl("warm", saved(numbered("user:%d", 2100)), *words, "--provider", "upstash")
    assert ("100 keys past --top" in plan.words, "bills each command" in plan.words) == (True, True)


def test_a_thread_that_hangs_does_not_keep_it_alive(app):
    words = ("--app", "warmed:user", "--concurrency", 2, "--load-timeout", 0.1, "-y")
    done = finish(spawn("warm", saved(["staging:user:504"]), *words))
    assert (done.code, "does not return" in done.err) == (3, True)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        ("of_tenant", "'tenant' comes from context="),
        ("with_session", "does not hold 'db'"),
        ("tenant", "must be a function with @cache.cached"),
        ("price", "no key of keys.json fits price:{sku}"),
    ],
)
def test_what_cannot_be_called_from_a_key(app, warm, function, said):
    done = warm(["staging:user:1"], "--app", f"warmed:{function}")
    assert (done.code, said in done.err) == (2, True)


def test_urls_with_any_id_and_no_right_to_write(server, warm):
    client = server.client()
    ids = [b"7", b"a b/c?d#e&%41", "é".encode(), b"\xff\\\n", b"{id}"]
    with serving(storing(client)) as site:
        names = [b"user:" + id for id in (*ids, b"..", b"7:cart")]
        done = warm(names, *through(site, limited_url(server, "warm")), "-H", "X-Token: t")
    assert (done.code, counts(done), client.acl_log()) == (0, (5, 0, 0, 2), [])
    assert sorted(client.keys()) == sorted(b"user:" + id for id in ids)
    assert {headers["X-Token"] for _, headers in site.requests} == {"t"}


def test_a_cluster_and_top(cluster, warm):
    with cluster_client(cluster) as client, serving(storing(client)) as site:
        client.set("user:0", 1)
        done = warm(numbered("user:%d", 40), *through(site, cluster.url), "--top", 30)
    assert counts(done) == (29, 1, 0, 10)


def test_it_shows_its_plan_and_asks(server, cachectl):
    with serving(storing(server.client())) as site:
        words = ("warm", saved(numbered("user:%d", 100)), *through(site, server.url))
        refused, plan = cachectl(*words), cachectl(*words, "--dry-run", "--format", "json")
    assert (refused.code, plan.code, site.requests) == (2, 0, [])
    assert "100 keys of user:{id}" in refused.words
    assert (plan.json["missing"], plan.json["planned_seconds"]) == (100, 1500)


def test_it_keeps_to_its_rate_and_its_concurrency(server, warm):
    at_once, store, seen = [], storing(server.client()), []

    def page(request):
        at_once.append(request)
        seen.append(len(at_once))
        time.sleep(0.05)
        at_once.remove(request)
        return store(request)

    with serving(page) as site:
        paced = warm(numbered("user:a%d", 6), *through(site, server.url), "--rate", 10)
        assert paced.json["seconds"] >= 0.5
        warm(numbered("user:b%d", 12), *through(site, server.url), "--concurrency", 2)
    assert (max(seen) <= 2, len(seen)) == (True, 18)


def test_the_pace_follows_the_loads():
    pace, key, gaps = Pace(100, 4), SavedKey("a:1", "a:*", 1, 0.02), []
    for seconds in (0.02, 0.2, 0.8, 0.02):
        for _ in range(5):
            pace.note(key, Attempt(seconds))
        gaps.append(pace.gap_s)
    assert gaps[0] == gaps[3] == 0.01
    # By Little's law, fewer are under way the slower they get.
    assert 4 > 0.2 / gaps[1] > 0.8 / gaps[2]


def test_it_slows_down_for_a_database_that_is_slow_from_the_start(server, cachectl):
    began, store = [], storing(server.client())
    write_keys(file := Path("k"), [SavedKey(f"user:{n}", "user:*", 1, 0.001) for n in range(4)])
    with serving(lambda r: began.append(time.monotonic()) or time.sleep(0.1) or store(r)) as site:
        done = cachectl("warm", file, *through(site, server.url), "--concurrency", 1, "-y")
    assert ("Warmed 4 keys" in done.words, "times slower" in done.words) == (True, True)
    assert began[-1] - began[0] > 0.6


def test_it_backs_off_when_the_service_refuses(server, warm):
    began = []
    with serving(lambda _: began.append(time.monotonic()) or (503, {}, b"")) as site:
        done = warm(
            numbered("user:%d", 5), *through(site, server.url), "--rate", 50, "--concurrency", 1
        )
    assert (counts(done), done.json["slowdown"]) == ((0, 0, 5, 0), 20)
    assert max(b - a for a, b in pairwise(began)) > 0.15


@pytest.mark.parametrize(
    ("status", "said"), [(200, "did not appear in Redis"), (302, "HTTP 302"), (404, "no such page")]
)
def test_an_answer_that_stores_nothing_warms_nothing(server, warm, status, said):
    with serving(lambda _: (status, {"Location": "/login"}, b"")) as site:
        done = warm(numbered("user:%d", 500), *through(site, server.url))
    assert (done.code, said in done.err, sum(counts(done)), done.json["warmed"]) == (
        3,
        True,
        500,
        0,
    )
    assert len(site.requests) < 50
    assert "/login" not in {path for path, _ in site.requests}


def test_rows_that_have_gone_and_a_store_after_the_answer(server, warm):
    store = storing(server.client())

    def page(request):
        if request.path.endswith("/0"):
            return 404, {}, b""
        threading.Timer(0.05, server.client().set, ["user:1", 1]).start()
        return store(request) if request.path.endswith("/2") else (200, {}, b"")

    with serving(page) as site:
        done = warm(numbered("user:%d", 3), *through(site, server.url))
    assert (done.code, counts(done)) == (0, (2, 0, 0, 1))


def test_progress_and_ctrl_c(server):
    ours, theirs = os.openpty()
    with serving(storing(server.client())) as site:
        words = ("warm", saved(numbered("user:%d", 5000)), *through(site, server.url), "-y")
        process = spawn(*words, "--format", "json", stderr=theirs)
        read_until(ours, "of 5,000 keys")
        wait_until(lambda: site.requests, "a load")
        process.send_signal(signal.SIGINT)
        done = finish(process)
    assert (done.code, done.json["warmed"]) == (130, server.client().dbsize())
    assert sum(counts(done)) == 5000


@given(st.lists(st.binary(max_size=20), unique=True, max_size=5))
def test_any_name_comes_back_from_the_file(names):
    assert [each.name for each in read_keys(saved(names)).keys] == names


def test_version_1_of_the_file_however_it_was_saved():
    text = shutil.copy(ROOT / "tests/samples/keys-1.json", Path("keys.json")).read_text()
    keys = read_keys(Path("keys.json")).keys
    assert keys[0] == SavedKey("report:3", "report:*", 21.5, 0.2)
    for encoding in ("utf-8-sig", "utf-16"):
        Path("keys.json").write_text(text, encoding, newline="\r\n")
        assert read_keys(Path("keys.json")).keys == keys


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"version": 2}, "does not know"),
        ({"format": None}, "not a file of keys"),
        ({"keys": [{"key": 1}]}, "is damaged"),
        ({"keys": [{"key": "\ud800"}]}, "is damaged"),
        ({"keys": [{"key": "a", "load_seconds": -1}]}, "is damaged"),
        ({"keys": []}, "It has none"),
    ],
)
def test_a_wrong_file(server, cachectl, change, said):
    (file := saved(["user:1"])).write_text(json.dumps(json.loads(file.read_text()) | change))
    done = cachectl(
        "warm", file, "--key", "user:{id}", "--http", "http://a.invalid/{id}", "-u", server.url
    )
    assert (done.code, said in done.err) == (2, True)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "say what fills"),
        (["--key", "user:{id}"], "needs one --http"),
        (["--key", "user:{id}", "--http", "http://{id}.invalid/"], "not in its host"),
        (["--key", "user:{id}", "--http", "http://a.invalid/{ib}"], "Did you mean 'id'"),
        (["--key", "user:{id}", "--http", "http://a.invalid/"], "must hold {id}"),
        (["--key", "user:{id", "--http", "http://a.invalid/"], "malformed"),
    ],
)
def test_wrong_options(server, warm, words, said):
    done = warm(["user:1"], *words, "-u", server.url)
    assert (done.code, said in done.err) == (2, True)


def test_a_suggested_command_does_not_give_a_tls_key_as_its_template():
    paste = Pasteable(replace(parse_url("rediss://a.invalid"), tls=Tls(cert="c.pem", key="k.pem")))
    assert "--tls-key k.pem" in paste.cachectl("warm", operand="keys.json")
    assert "--tls-key k.pem" in paste.cachectl("stale")
