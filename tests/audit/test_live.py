"""The audit against real servers."""

import os
import shlex
import signal
import subprocess
import time

import pytest

from cachectl.demo import faults
from cachectl.keyspace.probe import Prober
from cachectl.sandbox.binaries import redis_program
from cachectl.sandbox.processes import wait_until
from cachectl.sandbox.proxy import FaultProxy
from cachectl.text import unescape
from tests.support import by_pattern, calls, cluster_client, fill, finish, numbered, spawn, version

CACHE = ("maxmemory 200mb", "maxmemory-policy allkeys-lru")


@pytest.fixture
def audit(cachectl):
    def run(target, *options, code=0):
        url = target if isinstance(target, str) else target.url
        result = cachectl("audit", "-u", url, "--format", "json", "--max-load", 100, *options)
        assert result.code == code, result.err
        return result.json

    return run


def found(report):
    return {(f["rule"], family) for f in report["findings"] for family in f["families"] or [None]}


def unchecked(report):
    return {each["rule"]: each["reason"] for each in report["unchecked"]}


def families(report):
    return by_pattern(report["keyspace"]["families"])


def as_user(server, *rules):
    server.client().execute_command("ACL", "SETUSER", "probe", "on", ">pw", *rules)
    return f"redis://probe:pw@127.0.0.1:{server.port}"


def test_the_shops_planted_faults_are_found(sandbox, audit, cachectl):
    server = sandbox.redis(*faults.SETTINGS)
    faults.fill(server.client())
    report = audit(server, "--fail-on", "critical", code=1)
    assert report["schema"] == 1
    assert found(report) >= {
        ("expiry-cliff", "product:*"),
        ("lock-without-ttl", "lock:order:*"),
        ("evictable-state", "sess:*"),
        ("evictable-state", "celery"),
        ("missing-ttl", "search:*"),
        ("big-key", "page:sitemap"),
    }
    assert report["findings"][0]["evidence"]["keys"] == faults.PRODUCTS
    assert len(families(report)) == 9
    products = families(report)["product:*"]
    assert products["ttl_seconds"]["p50"] == pytest.approx(3600, abs=60)
    assert products["bytes"] == pytest.approx(
        faults.PRODUCTS * server.client().memory_usage("product:30000"), rel=0.05
    )
    lines = cachectl("audit", "-u", server.url, "--max-load", 100).out.splitlines()
    assert "critical" in lines[1]
    assert "60,000 keys expire in the same second" in " ".join(lines[:8])
    assert max(len(line) for line in lines if not line.startswith("    ")) <= 80


def test_a_healthy_server_and_an_empty_one_are_quiet(sandbox, audit, cachectl):
    server = sandbox.redis(*CACHE)
    assert audit(server, "--fail-on", "info")["findings"] == []
    client = server.client()
    for number in range(2000):
        client.set(f"page:{number}", "v", ex=600 + number)
    assert "No problems found" in cachectl("audit", "-u", server.url).out


def test_awkward_names(server, cachectl, audit):
    names = [b"\xac\xed\x00\x05t\x00\x01a", b"", b"a\n\x1b[31m", b"k:[/x]", b"user:[id]:smile:1"]
    names += ["商品:1".encode(), b"back\\x41", "bidi\u202e".encode(), b"<b>|`$(x)`"]
    client = server.client()
    fill(client, names, "v" * 20_000)
    report = audit(server)
    assert report["keyspace"]["examined"] == len(names)
    revealed = audit(server, "--reveal-keys")["keyspace"]["biggest"]
    assert {unescape(key["key"]) for key in revealed} == set(names)
    for form in ("text", "markdown"):
        out = cachectl("audit", "-u", server.url, "--all", "--format", form).out
        assert out.replace("\n", "").isprintable()
    out = cachectl("audit", "-u", server.url, "--all", "--reveal-keys").out
    assert all(
        shown in out for shown in ("k:[/x]", "user:[id]:smile:1", "商品:1", r"a\x0a\x1b[31m")
    )


def test_secrets_and_values_stay_out(sandbox, cachectl):
    server = sandbox.redis(*CACHE, "slowlog-log-slower-than 0")
    secrets = ["ann@example.com", "203.0.113.7", "Zm9vYmFyx8Qk3LmNpQrStUvWxYz012"]
    for prefix, secret in zip(("user", "lock", "sess"), secrets, strict=True):
        server.client().set(f"{prefix}:{secret}", "private-value" * 100_000)
    for form in ("text", "json", "markdown"):
        out = cachectl("audit", "-u", server.url, "--all", "--format", form).out
        assert "big-key" in out
        assert not any(secret in out.replace("\\", "") for secret in [*secrets, "private-value"])
    assert secrets[0] in cachectl("audit", "-u", server.url, "--reveal-keys").out


def test_a_key_deleted_after_scan_is_counted_as_vanished(server, audit, monkeypatch):
    client, request = server.client(), Prober.request
    fill(client, numbered("a:%d", 10), ex=900)

    def delete_first(self, names):
        client.delete("a:3")
        return request(self, names)

    monkeypatch.setattr(Prober, "request", delete_first)
    report = audit(server)
    assert report["keyspace"]["vanished"] == 1
    assert (families(report)["a:*"]["keys"], families(report)["a:*"]["without_ttl"]) == (9, 0)
    assert not client.exists("a:3")


def test_all_types_are_counted_and_other_databases_named(server, audit, cachectl):
    client = server.client()
    client.hset("x:1", "f", 1), client.sadd("x:2", 1), client.zadd("x:3", {"m": 1})
    client.rpush("x:4", 1), client.xadd("events", {"f": 1})
    client.rpush("high_priority", "job")
    server.client(db=3).set("elsewhere", 1)
    report = audit(server)
    assert families(report)["x:*"]["types"] == {"hash": 1, "set": 1, "zset": 1, "list": 1}
    assert (
        families(report)["events"]["kind"] == families(report)["high_priority"]["kind"] == "state"
    )
    assert report["server"]["other_databases"] == {"3": 1}
    assert "3 (1 key)" in cachectl("audit", "-u", server.url).words


def test_an_unknown_type_passes_through(server, audit, monkeypatch):
    server.client().rpush("doc:1", "v")
    interpret = Prober.interpret
    monkeypatch.setattr(
        Prober, "interpret", lambda self, names, r: interpret(self, names, [b"ReJSON-RL", *r[1:]])
    )
    assert families(audit(server))["doc:*"]["types"] == {"ReJSON-RL": 1}


def test_a_few_other_types_among_strings(server, audit):
    client = server.client()
    fill(client, numbered("a:%d", 5000))
    for number in range(0, 5000, 100):
        client.pipeline().delete(f"a:{number}").hset(f"a:{number}", "f", 1).execute()
    assert families(audit(server))["a:*"]["types"] == {"string": 4950, "hash": 50}
    if version(client) >= (8,):
        assert calls(client, "type") < 200


def test_without_config(sandbox, audit):
    server = sandbox.redis(*CACHE, 'rename-command CONFIG ""')
    server.client().set("lock:1", 1, ex=60)
    report = audit(server)
    assert ("evictable-state", "lock:*") in found(report)
    assert unchecked(report)["maxmemory-samples"] == "the server has no CONFIG GET"


@pytest.mark.parametrize("denied", ["-memory", "-@scripting", "-object", "-info", "-@dangerous"])
def test_with_commands_denied(server, audit, denied):
    fill(server.client(), numbered("a:%d", 300))
    report = audit(as_user(server, "~*", "+@all", denied))
    family = families(report)["a:*"]
    assert (family["keys"], family["without_ttl"]) == (300, 300)
    assert (family["bytes"] is None) == (denied == "-memory")
    if denied == "-memory":
        assert "+memory|usage" in unchecked(report)["big-key"]
    if denied == "-info":
        assert "+info" in unchecked(report)["no-maxmemory"]


def test_denied_keys_are_counted_and_a_missing_grant_is_named(server, audit, cachectl):
    fill(server.client(), ["app:1", "app:2", "secret:1"], ex=60)
    report = audit(as_user(server, "~app:*", "+@all"))
    assert (report["keyspace"]["denied"], report["keyspace"]["complete"]) == (1, False)
    assert list(families(report)) == ["app:*"]
    assert "~*" in report["keyspace"]["gaps"][0]
    for command in ("scan", "pttl"):
        result = cachectl("audit", "-u", as_user(server, "allkeys", "+@all", f"-{command}"))
        assert (result.code, result.out) == (3, "")
        assert f"grant +{command}" in result.err


def test_a_sample_has_its_error_and_claims_no_more(server, audit, cachectl):
    client = server.client()
    fill(client, numbered("a:%d", 80_000), ex=90_000)
    fill(client, numbered("b:%d", 20_000), ex=90_000)
    fill(client, numbered("rare:%d", 20))
    report = audit(server, "--sample", 2000)
    assert (report["keyspace"]["examined"], report["keyspace"]["complete"]) == (2000, False)
    b = families(report)["b:*"]
    assert 1500 < b["keys_margin"] < 2000
    assert abs(b["keys"] - 20_000) < 2.5 * b["keys_margin"]
    assert report["keyspace"]["without_ttl"] == 20
    assert "missing-ttl" in unchecked(report)
    assert (
        "Sampled 2,000 of 100,020 keys"
        in cachectl("audit", "-u", server.url, "--sample", "2k").words
    )
    assert families(audit(server, "--full"))["rare:*"]["without_ttl"] == 20


def test_it_writes_nothing_reads_no_value_and_touches_no_key(sandbox, audit):
    server = sandbox.redis(*CACHE)
    client = server.client()
    client.set("a:1", "text", ex=900)
    client.hset("h:1", "f", "v")
    wait_until(lambda: client.object("idletime", "h:1") >= 3, "the keys to be idle")
    client.config_resetstat()
    report = audit(server)
    used = {name[8:].partition("|")[0] for name in client.info("commandstats")}
    probes = {"scan", "type", "pttl", "memory", "object", "dbsize"}
    assert used == probes | {"info", "ping", "client", "config", "slowlog"}
    assert client.info()["rdb_changes_since_last_save"] == 2
    assert min(client.object("idletime", name) for name in ("a:1", "h:1")) >= 3
    assert families(report)["a:*"]["idle_seconds"]["p50"] >= 3


def test_lfu_counters_are_reported_and_kept(sandbox, audit):
    server = sandbox.redis("maxmemory-policy allkeys-lfu", "lfu-log-factor 0", "lfu-decay-time 0")
    client = server.client()
    fill(client, numbered("a:%d", 500))
    for _ in range(40):
        client.get("a:7")
    hottest = audit(server)["keyspace"]["hottest"][0]
    assert (hottest["key"], hottest["frequency"]) == ("a:7", 45)
    assert client.object("freq", "a:7") == 45


def test_its_own_probes_do_not_raise_the_hit_rate(server, audit):
    client = server.client()
    fill(client, numbered("a:%d", 5000))
    client.mget(numbered("a:%d", 600) + numbered("b:%d", 1400))
    for _ in range(2):
        (finding,) = [f for f in audit(server)["findings"] if f["rule"] == "low-hit-rate"]
        assert finding["evidence"]["hit_rate"] == 0.3


def test_a_huge_set_is_sized_without_walking_it(server, audit):
    client = server.client()
    for start in range(0, 300_000, 50_000):
        client.sadd("followers:1", *numbered(f"{start}-%d", 50_000))
    with client.monitor() as monitor:
        report = audit(server)
        sizing = next(c for c in monitor.listen() if c["command"].startswith("MEMORY USAGE f"))
    assert sizing["command"] == "MEMORY USAGE followers:1"
    assert ("big-key", "followers:*") in found(report)


def test_a_jobs_lock_is_evictable_under_a_volatile_policy(sandbox, audit):
    server = sandbox.redis("maxmemory 100mb", "maxmemory-policy volatile-lru")
    client = server.client()
    client.hset("bull:q:1", "data", "{}")
    fill(client, ["bull:q:1:lock", "page:1"], ex=30)
    assert found(audit(server)) == {("evictable-state", "bull:q:*:lock")}


def test_real_fragmentation(sandbox, audit):
    server = sandbox.redis(*CACHE)
    client, names = server.client(), numbered("a:%d", 150_000)
    if "jemalloc" not in client.info()["mem_allocator"]:
        names = numbered("a:%d", 300_000)
    fill(client, names, "x" * 400, ex=9000)
    client.delete(*(name for place, name in enumerate(names) if place % 4))
    wait_until(lambda: client.info()["mem_fragmentation_ratio"] > 2.5, "the statistics")
    assert ("fragmentation", None) in found(audit(server))


def test_eviction_velocity_is_measured(sandbox, audit):
    server = sandbox.redis("maxmemory 5mb", "maxmemory-policy allkeys-lru")
    load = [redis_program("redis-benchmark"), "-p", str(server.port), "-c", "1", "-t", "set"]
    with subprocess.Popen(
        [*load, "-d", "2000", "-r", "9999999", "-n", "5000000"], stdout=subprocess.DEVNULL
    ) as writer:
        try:
            wait_until(lambda: server.client().info()["evicted_keys"], "evictions")
            assert ("eviction-velocity", None) in found(audit(server))
        finally:
            writer.kill()


def test_the_printed_fix_works(server, audit):
    server.client().set(":1:template.cache.menu.1", "v", ex=60)
    (finding,) = audit(server)["findings"]
    for line in finding["fix"].splitlines():
        subprocess.run([redis_program("redis-cli"), *shlex.split(line)[1:]], check=True)
    assert audit(server)["findings"] == []


def test_a_cluster_entered_through_a_replica(cluster, audit):
    fill(cluster_client(cluster), numbered("a:%d", 3000), ex=900)
    report = audit(cluster.replicas[0])
    assert (report["keyspace"]["keys"], report["keyspace"]["complete"]) == (3000, True)
    assert families(report)["a:*"]["keys"] == 3000
    assert len(report["server"]["nodes"]) == 3


@pytest.mark.parametrize("sample", [2000, 20_000])
def test_a_cluster_sample_is_fair_to_a_hash_tag(cluster, audit, sample):
    fill(cluster_client(cluster), numbered("a:%d", 20_000) + numbered("{big}:%d", 20_000), ex=900)
    report = audit(cluster, "--sample", sample)
    assert report["keyspace"]["examined"] == pytest.approx(sample, rel=0.05)
    assert families(report)["{big}:*"]["keys"] == pytest.approx(20_000, rel=0.1)


def test_a_shard_down_makes_the_report_partial(sandbox, audit, cachectl):
    cluster = sandbox.cluster("cluster-require-full-coverage no", "cluster-node-timeout 60000")
    fill(cluster_client(cluster), numbered("a:%d", 900), ex=900)
    lost = cluster.primaries[2].client().dbsize()
    cluster.primaries[2].kill()
    report = audit(cluster, code=3)
    assert (report["partial"], report["keyspace"]["complete"]) == (True, False)
    assert report["keyspace"]["examined"] == 900 - lost
    assert ("cluster-state", None) in found(report)
    assert "Partial report" in cachectl("audit", "-u", cluster.url).out


def test_a_server_lost_halfway(server, cachectl):
    fill(server.client(), numbered("a:%d", 30_000))
    with FaultProxy(("127.0.0.1", server.port)) as proxy:
        proxy.kill_after(400_000)
        result = cachectl("audit", "-p", proxy.port, "--format", "json", "--fail-on", "warning")
    assert result.code == 3
    assert result.err.count("\n") == 1
    assert "lost the connection" in result.err
    assert 0 < result.json["keyspace"]["examined"] < 30_000


def test_ctrl_c_prints_the_partial_report(server):
    client = server.client()
    fill(client, numbered("a:%d", 50_000))
    process = spawn("audit", "-u", server.url, "--max-load", "1")
    wait_until(lambda: calls(client, "scan") > 3, "the scan to start")
    process.send_signal(signal.SIGINT)
    result = finish(process)
    assert (result.code, result.err) == (130, "")
    assert "Partial report" in result.out
    assert "a:*" in result.out


def test_a_long_scan_shows_progress_on_a_terminal(server):
    fill(server.client(), numbered("a:%d", 50_000))
    ours, theirs = os.openpty()
    process = spawn("audit", "-u", server.url, "--max-load", "1", stderr=theirs)
    shown = os.read(ours, 1000)
    process.kill()
    assert b"of 50,000 keys" in shown
    assert finish(process).out == ""


def test_max_load_is_what_makes_it_rest(server, audit, monkeypatch):
    fill(server.client(), numbered("a:%d", 20_000))
    rests = []
    monkeypatch.setattr(time, "sleep", rests.append)
    audit(server)
    assert not rests
    audit(server, "--max-load", 5)
    assert len(rests) > 20
