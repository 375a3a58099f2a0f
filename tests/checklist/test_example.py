"""The example shop passes every gate, and each gate fails when its one thing is broken."""

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest

from cachectl import demo
from cachectl.checklist.names import GATE_IDS
from cachectl.sandbox import Sandbox
from cachectl.sandbox.processes import free_port, wait_until
from tests.checklist.test_command import excuse
from tests.support import fill, finish, numbered, spawn

FOLDER = Path(demo.__file__).parent
SHOP = "cachectl.demo.shop"
ATTESTED = excuse("attestations", 'gate = "outbox-invalidation"')
PAGES = '[[families]]\npattern = "page:*"\nno_evict_reason = "They hold no row"\n'
pytestmark = pytest.mark.xdist_group("example")


@pytest.fixture(scope="module")
def shop():
    with Sandbox() as box:
        server, postgres = (
            box.redis("maxmemory 64mb", "maxmemory-policy volatile-lru"),
            box.postgres(),
        )
        env = os.environ | {"REDIS_URL": server.url, "DATABASE_URL": postgres.dsn}
        with psycopg.connect(postgres.dsn) as db:
            db.execute((FOLDER / "schema.sql").read_bytes())
        install = ("install", "--table", "users", "--bloom", "users", "--evict", "user:{id}", "-y")
        assert finish(spawn("follow", *install, env=env)).code == 0
        follower = box.spawn([sys.executable, "-m", "cachectl", "follow", "run"], env)
        box.spawn([sys.executable, "-m", SHOP], env)
        client = server.client()

        def healthy():
            wait_until(lambda: finish(spawn("follow", "status", env=env)).code == 0, "the follower")

        healthy()
        wait_until(
            lambda: any(
                b"user:*" in client.get(key) for key in client.zrange("cachectl:clients", 0, 0)
            ),
            "counters",
        )
        yield SimpleNamespace(
            url=server.url, dsn=postgres.dsn, client=client, follower=follower, healthy=healthy
        )


@pytest.fixture
def checklist(shop, cachectl, tmp_path):
    (tmp_path / "cachectl.toml").write_text((FOLDER / "cachectl.toml").read_text())

    def run(*options):
        servers = ("-u", shop.url, "--dsn", shop.dsn)
        result = cachectl("checklist", "--strict", *servers, "--format", "json", *options)
        assert result.code == (0 if result.json["passed"] else 1)
        return {gate["id"]: gate for gate in result.json["gates"]}

    return run


def not_passed(gates):
    return {id_: gate["status"] for id_, gate in gates.items() if gate["status"] != "pass"}


def test_all_twelve_pass(checklist):
    gates = checklist("--app", f"{SHOP}:cache", "--observe", 2, "--yes")
    assert (tuple(gates), not_passed(gates)) == (GATE_IDS, {}), gates


@pytest.mark.parametrize(
    ("gate", "settings", "probed"),
    [
        ("ttl-jitter", "jitter=0", False),
        ("stampede-protection", "singleflight=False, lock=False", True),
        ("evict-on-write", "refuse_stale_sets=False", True),
        ("tier-coherence", "local_ttl=60, bus=False", False),
        ("graceful-failure", "breaker_failures=0", False),
        ("graceful-failure", "max_loads=1, load_timeout=0.001", True),
        ("keyspace-telemetry", "publish_interval=0", False),
        ("bounded-connections", "redis_timeout=5", False),
    ],
)
def test_a_pull_request_that_turns_a_protection_off(checklist, tmp_path, gate, settings, probed):
    (tmp_path / "changed.py").write_text(
        f"from {SHOP} import cache\ncache = cache.clone({settings})"
    )
    result = checklist("--app", "changed:cache", "--gate", gate)[gate]
    assert result["status"] == "fail"
    assert result["advice"]
    failures = [each["reason"] for each in result["evidence"] if each["status"] == "fail"]
    assert any(not reason.startswith("In the app") for reason in failures) == probed


def test_no_not_found_entries_where_no_guard_is_seen(checklist, server, tmp_path):
    source = f"from {SHOP} import cache\ncache = cache.clone(not_found_ttl=0)"
    (tmp_path / "changed.py").write_text(source)
    options = ("--app", "changed:cache", "--gate", "penetration-defense", "-u", server.url)
    evidence = checklist(*options)["penetration-defense"]["evidence"]
    assert [each["status"] for each in evidence] == ["fail", "fail"]


@contextlib.contextmanager
def keys(shop, names, **expiry):
    fill(shop.client, names, **expiry)
    yield
    shop.client.delete(*names)


@contextlib.contextmanager
def setting(shop, name, value):
    old = shop.client.config_get(name)[name]
    shop.client.config_set(name, value)
    yield
    shop.client.config_set(name, old)


@contextlib.contextmanager
def config(line):
    with Path("cachectl.toml").open("a") as file:
        file.write(line)
    yield


@pytest.mark.parametrize(
    ("gate", "broken"),
    [
        ("explicit-ttl", lambda shop: keys(shop, ["page:1"])),
        (
            "ttl-jitter",
            lambda shop: keys(shop, numbered("page:%d", 2000), exat=int(time.time()) + 900),
        ),
        ("eviction-policy", lambda shop: keys(shop, ["sess:1"], ex=900)),
        ("memory-sizing", lambda shop: setting(shop, "maxmemory", "9000gb")),
        ("memory-sizing", lambda shop: config('machine_memory = "70mb"')),
        (
            "keyspace-telemetry",
            lambda shop: config(f'metrics_url = "http://127.0.0.1:{free_port()}"'),
        ),
    ],
)
def test_one_fault_of_the_server_fails_one_gate(shop, checklist, gate, broken):
    with broken(shop), config("\n" + PAGES):
        assert not_passed(checklist()) == {gate: "fail"}


def test_a_family_that_nothing_covers_is_named(shop, checklist):
    with keys(shop, ["page:1", "user:1:card", "api:user:1"], ex=900), config(PAGES):
        gates = checklist()
    assert not_passed(gates) == {"outbox-invalidation": "unknown"}
    named = re.findall(r"[\w:]*\*[\w:*]*", gates["outbox-invalidation"]["reason"])
    assert sorted(named) == ["api:user:*", "user:*:card"]


def test_a_dead_follower_fails_its_gate_whatever_is_attested(shop, checklist):
    shop.follower.send_signal(signal.SIGSTOP)
    try:
        with config(ATTESTED):
            wait_until(lambda: not_passed(checklist()).get("outbox-invalidation") == "fail", "it")
            assert "cannot override" in checklist()["outbox-invalidation"]["reason"]
    finally:
        shop.follower.send_signal(signal.SIGCONT)
    shop.healthy()


def test_a_trigger_that_is_turned_off_fails_the_gate_and_the_fix_mends_it(sandbox, cachectl):
    server, postgres = sandbox.redis(), sandbox.postgres()
    servers = ("-u", server.url, "--dsn", postgres.dsn)

    def reasons():
        only = ("--gate", "outbox-invalidation", "--format", "json")
        (gate,) = cachectl("checklist", *servers, *only).json["gates"]
        return [each["reason"] for each in gate["evidence"] if "trigger" in each["reason"]]

    Path("cachectl.toml").write_text('critical_tables = ["users"]\n')
    with psycopg.connect(postgres.dsn, autocommit=True) as db:
        db.execute("CREATE TABLE users (id int PRIMARY KEY)")
        cachectl("follow", "install", "--table", "users", "--evict", "user:{id}", "-y", *servers)
        assert reasons() == []
        db.execute("ALTER TABLE users DISABLE TRIGGER USER")
    assert len(reasons()) == 1
    assert cachectl("follow", "install", "--table", "users", "-y", *servers).code == 0
    assert reasons() == []


def test_a_table_that_is_not_followed_can_be_attested(checklist, tmp_path):
    (tmp_path / "cachectl.toml").write_text('critical_tables = ["users", "orders"]\n')
    assert not_passed(checklist()) == {"outbox-invalidation": "fail"}
    with config(ATTESTED):
        assert not_passed(checklist()) == {"outbox-invalidation": "attested"}
