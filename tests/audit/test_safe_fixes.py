"""Pasting every printed fix harms no key that is not cache, and raises no finding as bad."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from cachectl.findings.rule import SEVERITIES
from cachectl.sandbox.binaries import redis_program
from tests.keyspace.keyspaces import BASE64, Names
from tests.support import fill, numbered

POLICIES = ("noeviction", "volatile-lru", "allkeys-lru", "allkeys-lfu", "allkeys-random")
# These follow the machine's speed, or the lookups that the test itself makes.
NOISE = ("slow-commands", "command-latency", "low-hit-rate", "fragmentation")
WRITERS = {
    "string": lambda pipe, key, size: pipe.set(key, "v" * size),
    "hash": lambda pipe, key, size: pipe.hset(key, "f", "v" * size),
    "set": lambda pipe, key, size: pipe.sadd(key, "v" * size),
    "zset": lambda pipe, key, size: pipe.zadd(key, {"v" * size: 1}),
    "list": lambda pipe, key, size: pipe.rpush(key, "v" * size),
    "stream": lambda pipe, key, size: pipe.xadd(key, {"f": "v" * size}),
}
# A name (w is a word of no table, n a number, r the generator), a type, and the share with a TTL.
PRECIOUS = [
    (lambda w, n, r: f"{w}:{n}", "hash", 0),
    (lambda w, n, r: f"{w}:{n}:balance", "string", 0),
    (lambda w, n, r: f"{w}:{r.uuid()}", "string", 1),  # handled payments
    (lambda w, n, r: f"{w}:{n}", "string", 0.5),
    (lambda w, n, r: f"{w}:{n}", "string", 0.97),  # guests' carts expire, and members' do not
    (lambda w, n, r: f"{w}:by:{n}", "set", 0),  # tag sets
    (lambda w, n, r: w, "list", 0),
    (lambda w, n, r: w, "zset", 0),
    (lambda w, n, r: f"{w}:log", "stream", 0),
    (lambda w, n, r: r.hex(40), "string", 0),
    (lambda w, n, r: f"q:{n}", "string", 0),
    (lambda w, n, r: f"user:auth0|{r.hex(24)}", "string", 0),
    (lambda w, n, r: f"page:{n}:lock", "string", 0.5),
    (lambda w, n, r: f"page:session:{r.text(BASE64, 32)}", "string", 0),
    (lambda w, n, r: f"lock:{w}:{n}", "string", 0),
    (lambda w, n, r: f"sess:{r.text(BASE64, 32)}", "string", 0.9),
    (lambda w, n, r: f"jwt:blacklist:{r.uuid()}", "string", 0),
    (lambda w, n, r: f"conj:shop_{w}:id={n}", "set", 1),
    (lambda w, n, r: f":1:{w}-{n}", "string", 0),
]
CACHE = [
    (lambda w, n, r: f"page:{n}", "string"),  # the config may say so
    (lambda w, n, r: f":1:template.cache.{w}.{r.hex()}", "string"),
    (lambda w, n, r: f"shop.{w}:load_user|{n}", "string"),
    (lambda w, n, r: f"{w}:{n}", "string"),
]


def write(client, names, type_, expiring, size, ttl_s):
    pipe = client.pipeline(transaction=False)
    now_ms = int(time.time()) * 1000 + 500  # mid-second, so that no cliff straddles two
    for place, name in enumerate(names):
        WRITERS[type_](pipe, name, size)
        if place < expiring * len(names):
            pipe.pexpireat(name, now_ms + ttl_s() * 1000)
    pipe.execute()


def populate(server, r, config):
    """Returns the keys that must come to no harm, as (database, name)."""
    precious = set()
    for make, type_, expiring in r.sample(PRECIOUS, r.choice([0, 0, 1, 1, 2, 4, 9])):
        word, db = r.word() + "x", r.choice([0, 0, 0, 2])
        names = list({make(word, n, r): None for n in range(r.choice([1, 40, 40, 700]))})
        size = 1_100_000 if len(names) == 1 and r.random() < 0.3 else r.choice([50, 50, 30_000])
        write(server.client(db=db), names, type_, expiring, size, lambda: 7200)
        precious |= {(db, name) for name in names}
    for make, type_ in r.sample(CACHE, r.choice([0, 1, 1, 2])):
        word, count = r.word() + "y", r.choice([30, 700])
        ttl_s = r.choice([lambda: 3600, lambda: r.randint(600, 3600)])
        names = [make(word, n, r) for n in range(count)]
        write(server.client(), names, type_, r.choice([0, 0.97, 1, 1]), r.choice([50, 6000]), ttl_s)
    config.write_text('[[families]]\npattern = "page:*"\nkind = "cache"\n' * (r.random() < 0.7))
    client = server.client()
    used = client.info("memory")["used_memory"]
    nearly_full = round(used / 0.825)  # clear of the rules' thresholds, which a buffer could cross
    client.config_set("maxmemory", r.choice([0, nearly_full, used * 2, 200 << 20]))
    client.config_set("maxmemory-policy", r.choice(POLICIES))
    return precious


def standing(server, keys):
    """Each key's TTL, and whether the server may evict it."""
    settings = server.client().config_get("maxmemory*")
    policy = settings["maxmemory-policy"] if int(settings["maxmemory"]) else "noeviction"
    found = {}
    for db in {db for db, _ in keys}:
        names, pipe = [name for at, name in keys if at == db], server.client(db=db).pipeline()
        for name in names:
            pipe.ttl(name)
        for name, ttl in zip(names, pipe.execute(), strict=True):
            found[db, name] = ttl, "allkeys" in policy or ("volatile" in policy and ttl >= 0)
    return found


def assert_unharmed(before, after, fix):
    for key, (ttl, evictable) in after.items():
        old_ttl, was_evictable = before[key]
        assert ttl == -1 if old_ttl == -1 else ttl >= old_ttl - 120, (key, fix)
        assert was_evictable or not evictable, (key, fix)


@pytest.fixture
def paste(cachectl):
    def run(fix):
        for words in filter(None, (shlex.split(line, comments=True) for line in fix.splitlines())):
            assert "*" not in words
            if words[0] == "redis-cli":
                reply = subprocess.check_output([redis_program("redis-cli"), *words[1:]])
                assert b"ERR" not in reply
            else:
                assert words[0] == "cachectl"
                assert cachectl(words[1], "--yes", "--max-load", 100, *words[2:]).code == 0

    return run


@pytest.mark.parametrize("seeds", [range(n, n + 20) for n in range(0, 100, 20)], ids=str)
def test_mixed_keyspaces_and_policies(server, cachectl, paste, tmp_path, monkeypatch, seeds):
    monkeypatch.setattr("cachectl.audit.collect._HIGH_RATIO", 1000)  # or it waits after each flush

    def report(command, *options):
        return cachectl(command, "-u", server.url, "--format", "json", *options).json

    def findings():
        found = report("audit", "--max-load", 100)["findings"]
        return [finding for finding in found if finding["rule"] not in NOISE]

    def worst(found):
        ranked = sorted(found, key=lambda finding: SEVERITIES.index(finding["severity"]))
        return {finding["rule"]: SEVERITIES.index(finding["severity"]) for finding in ranked}

    # Ballast that is no key, or the audit's own buffers would fill a nearly full server.
    server.client().script_load("-- " + "x" * 8_000_000)
    for seed in seeds:
        server.client().config_set("maxmemory", 0)
        server.client().flushall()
        r = Names(seed)
        precious = populate(server, r, tmp_path / "cachectl.toml")
        before, printed = standing(server, precious), findings()
        gates = report("checklist", "--max-load", 100)["gates"]
        r.shuffle(printed)
        known = worst(printed)
        for finding in printed:
            paste(finding["fix"])
            assert_unharmed(before, standing(server, precious), (seed, finding))
            now = worst(findings())
            raised = [rank for rule, rank in now.items() if rank > known.get(rule, -1)]
            assert max(raised, default=-1) < SEVERITIES.index(finding["severity"]), (seed, now)
            known |= now
        for gate in gates:
            paste(gate["fix"])
        assert_unharmed(before, standing(server, precious), (seed, gates))


def test_a_real_shell_finds_no_command_in_a_name(sandbox, cachectl, tmp_path):
    server = sandbox.redis("maxmemory 50mb", "maxmemory-policy allkeys-lru")
    names = [
        "a$(touch${IFS}hit)",
        "b`touch${IFS}hit`",
        "c';touch${IFS}hit;'",
        'd";>hit;"',
        "e\n>hit",
    ]
    fill(server.client(), [*names, *(f"lock_{name}" for name in names)])
    report = cachectl("audit", "-u", server.url, "--format", "json").json
    fix = "\n".join(finding["fix"] for finding in report["findings"])
    assert "hit" in fix
    path = f"{redis_program().parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    # The second is how zsh's prompt reads it: `#` is a command, and starts no comment.
    for script in (fix, fix.replace("#", ":")):
        subprocess.run(["bash", "-c", script], env={"PATH": path}, capture_output=True)
        assert not (tmp_path / "hit").exists()


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
def test_known_cache_gets_ready_commands_that_clear_the_report(sandbox, cachectl, paste, policy):
    server = sandbox.redis("maxmemory 99mb", f"maxmemory-policy {policy}")
    client, names = server.client(), Names(1)
    Path("cachectl.toml").write_text(
        "".join(
            f"[[families]]\npattern = '{p}'\nkind = 'cache'\n" for p in ("-x", r"a\[b\]:*", "p:*")
        )
    )
    fill(client, numbered("p:%d", 3000), ex=3600)
    fill(client, ["-x", "a[b]:1", *(f":1:template.cache.menu.{names.hex()}" for _ in range(50))])

    def findings():
        return cachectl("audit", "-u", server.url, "--format", "json").json["findings"]

    rules = {"expiry-cliff", "missing-ttl", *["eviction-policy"] * (policy == "noeviction")}
    assert {finding["rule"] for finding in findings()} == rules
    for finding in findings():
        paste(finding["fix"])
    assert findings() == []


@pytest.mark.parametrize("name", [lambda r: r.hex(40), lambda r: f"x:{r.uuid()}"])
@pytest.mark.parametrize("lasting", [0, 500])
def test_a_cliff_gets_a_ready_command_on_ttls_alone(server, cachectl, paste, name, lasting):
    client, r = server.client(), Names(1)
    keys = [name(r) for _ in range(3500)]
    fill(client, keys[:lasting])
    fill(client, keys[lasting:], ex=3600)
    client.rpush("emails", "job")

    def cliffs():
        report = cachectl("audit", "-u", server.url, "--format", "json").json
        return [finding for finding in report["findings"] if finding["rule"] == "expiry-cliff"]

    (cliff,) = cliffs()
    paste(cliff["fix"])
    assert not cliffs()
    assert {client.ttl(key) for key in ["emails", *keys[:lasting]]} == {-1}
