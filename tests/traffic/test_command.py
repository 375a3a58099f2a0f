import contextlib
import itertools
import math
import os
import signal
import socket
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cachectl.client import Cache
from cachectl.sandbox.processes import wait_until
from cachectl.servers.link import Link
from cachectl.traffic import miss_estimator
from tests.support import by_pattern, calls, cluster_client, fill, finish, numbered, spawn, version
from tests.traffic.load import CacheAside, Load

SETTING = "notify-keyspace-events"


@pytest.fixture
def hitrate(cachectl):
    def run(target, *options, duration=2):
        url = target if isinstance(target, str) else target.url
        words = ("-u", url, "--format", "json", "--max-load", 100, "--duration", duration)
        result = cachectl("hitrate", *words, *options)
        assert result.code == 0, result.err
        assert "private-value" not in result.words
        return result.json

    return run


def rates(report):
    return {family["pattern"]: family["hit_rate"] for family in report["families"]}


def flags(client):
    return set(client.config_get(SETTING)[SETTING])


def monitors(client):
    return [each for each in client.client_list() if "O" in each["flags"]]


def assert_true_rates(report, load, points):
    assert set(rates(report)) == {"good:*", "poor:*", "ghost:*"}
    for family in report["families"]:
        # A window holds part of the load's cycle of twenty, which matters on a slow machine.
        slack = points / 100 + 2 / family["reads"]
        assert family["hit_rate"] == pytest.approx(load.rate(family["pattern"]), abs=slack)


@pytest.mark.parametrize(
    ("options", "method", "points"), [(["-y"], "exact", 1), ([], "estimated", 3)]
)
def test_rates_match_the_generators_own_count(sandbox, hitrate, options, method, points):
    server = sandbox.redis(f"{SETTING} Kx")
    load = CacheAside(server.client())
    with Load(load, least_steps=200):
        report = hitrate(server, *options)
    assert report["method"] == method
    assert_true_rates(report, load, points)
    check, families = report["check"], by_pattern(report["families"])
    assert check["seen_lookups"] == check["server_lookups"] > 0
    assert method == "estimated" or check["seen_misses"] == check["server_misses"]
    assert families["ghost:*"]["signs"]["unfilled_misses"] > 0
    assert families["poor:*"]["signs"]["unfilled_misses"] == 0
    assert flags(server.client()) == set("Kx")
    assert calls(server.client(), "config|set") == 0 or method == "exact"


def test_an_estimate_from_a_sample_of_probes(server, hitrate, monkeypatch):
    monkeypatch.setattr(miss_estimator, "PROBES_A_TURN", 100)
    client, turns = server.client(), itertools.count()
    fill(client, numbered("a:%d", 5000))

    def step():
        start = next(turns) * 50 % 5000
        client.mget([f"a:{start + n + 9000 * (n % 5 == 0)}" for n in range(50)])

    with Load(step, least_steps=200):
        assert rates(hitrate(server, duration=3))["a:*"] == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("options", [["-y"], []])
def test_mget_scripts_and_transactions_beside_audits(server, hitrate, options):
    client, other_db = server.client(), server.client(db=1)
    fill(client, [*numbered("a:%d", 9), "b:0", "lua:0", "multi:0", *numbered("idle:%d", 3000)])
    client.hset("h:0", "f", 1)

    def step():
        client.mget(numbered("a:%d", 10) + numbered("b:%d", 9))
        client.get("b:9")
        client.eval("return redis.call('MGET', 'lua:0', 'lua:1')", 0)
        client.pipeline().get("multi:0").get("multi:1").hget("h:0", "f").hgetall("h:1").execute()
        other_db.get("a:0")

    def audit():
        assert finish(spawn("audit", "-u", server.url)).code == 0

    with Load(step, least_steps=100), Load(audit):
        found = rates(hitrate(server, *options, duration=3))
    expected = {"a:*": 0.9, "b:*": 0.1, "lua:*": 0.5, "multi:*": 0.5, "h:*": 0.5}
    assert found == pytest.approx(expected, abs=0.02)


def test_no_traffic(server, cachectl):
    result = cachectl("hitrate", "-u", server.url, "--duration", "200ms", "-y")
    assert (result.code, "No traffic" in result.out) == (0, True)


def test_reads_on_a_replica(sandbox, server, hitrate):
    replica = sandbox.replica(server)
    load = CacheAside(replica.client(), writer=server.client())
    wait_until(lambda: replica.client().dbsize() == 400, "the replica")
    with Load(load, least_steps=200):
        report = hitrate(server, "-y")
    assert_true_rates(report, load, 1)
    assert by_pattern(report["families"])["poor:*"]["signs"]["overwrites"] < 10
    assert flags(replica.client()) == set()


@pytest.mark.parametrize(("options", "points"), [(["-y"], 1), ([], 3)])
def test_cluster(cluster, hitrate, options, points):
    load = CacheAside(cluster_client(cluster))
    with Load(load, least_steps=200):
        assert_true_rates(hitrate(cluster, *options), load, points)


def test_tls(sandbox, hitrate):
    server = sandbox.redis(tls=True, password="pw")
    load = CacheAside(server.client())
    with Load(load, least_steps=200):
        assert_true_rates(hitrate(server, "-y", "--cacert", sandbox.certificates.ca), load, 1)


@pytest.mark.parametrize("method", ["exact", "estimated", "counters"])
def test_the_library(server, hitrate, method):
    turns = itertools.count()
    with Cache(server.url, local_ttl=0, publish_interval=0.1) as cache:

        def step():
            cache.get_or_load(f"u:{next(turns) // 4}", lambda: 1, ttl=60, family="u:*")
            cache.get_or_load("none:1", lambda: None, ttl=60, family="none:*")

        with Load(step, least_steps=200):
            wait_until(lambda: server.client().exists("cachectl:clients"), "a report")
            report = hitrate(server, "-y", "--method", method)
    assert rates(report) == pytest.approx({"u:*": 0.75, "none:*": 1}, abs=0.02)


def test_falling_back(sandbox, hitrate, cachectl):
    server = sandbox.redis()
    client, url = server.client(), f"redis://u:pw@127.0.0.1:{server.port}"

    def without(*rules):
        client.execute_command(
            "ACL", "SETUSER", "u", "reset", "on", ">pw", "~*", "&*", "+@all", *rules
        )
        report = hitrate(url, "-y", duration=0.5)
        assert flags(client) == set()
        return report["method"], " ".join(report["notes"]), report

    with Load(lambda: client.get("a:1")):
        method, notes, report = without("-config", "-memory", "-client")
        assert (method, "+config|get" in notes) == ("estimated", True)
        assert rates(report)["a:*"] < 0.2
        assert without("-config", "+config|get")[0] == "estimated"
        assert "SUBSCRIBE" in without("resetchannels")[1]
        method, notes, report = without("-monitor")
        assert (method, "+monitor" in notes, report["server"]["hit_rate"]) == ("info", True, 0)
        assert cachectl("hitrate", "-u", url, "--method", "estimated").code == 3
        with Cache(server.url) as cache:
            cache.get_or_load("u:1", lambda: 1, ttl=60)
            wait_until(lambda: client.exists("cachectl:clients"), "a report")
            assert without("-monitor")[0] == "counters"


def test_nothing_starts_on_a_full_server_that_cannot_evict(server, hitrate):
    client = server.client()
    client.config_set("maxmemory", client.info()["used_memory"] + 100_000)
    report = hitrate(server, "-y", duration=0.1)
    assert (report["method"], calls(client, "monitor")) == ("info", 0)
    assert "too little for MONITOR" in report["notes"][0]


def test_consent(server, cachectl):
    command = ("hitrate", "-u", server.url, "--duration", "100ms")
    assert "CONFIG SET notify-keyspace-events ''" in cachectl(*command, "--dry-run", "-y").words
    assert finish(spawn(*command, "--method", "exact")).code == 2
    assert calls(server.client(), "monitor") == 0
    for answer, method in ((b"n\n", "estimated"), (b"y\n", "exact")):
        ours, theirs = os.openpty()
        os.write(ours, answer)
        assert f"Method: {method}" in finish(spawn(*command, stdin=theirs)).out
    server.client().config_set(SETTING, "Em")
    assert "Method: exact" in cachectl(*command).out
    assert flags(server.client()) == set("Em")


@pytest.mark.parametrize("blow", [signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_frozen_or_killed_run_costs_a_full_cache_little(sandbox, blow):
    server = sandbox.redis("maxmemory-policy allkeys-lru", f"{SETTING} Kx")
    client = server.client()
    fill(client, numbered("a:%d", 60_000), "v" * 1000)
    client.config_set("maxmemory", client.info()["used_memory"] + 400_000)
    process = spawn(
        "hitrate", "-u", server.url, "-y", "--duration", 100, "--max-load", 100, process_group=0
    )
    try:
        wait_until(lambda: monitors(client), "MONITOR")
        assert flags(client) == set("KxEme")
        os.killpg(process.pid, blow)
        for _ in range(8000):
            client.set("churn", bytes(4000))
        wait_until(lambda: flags(client) == set("Kx") and not monitors(client), "the clean-up")
        assert client.info()["evicted_keys"] < 0.02 * 60_000
    finally:
        process.kill()
    finish(process)


def cut_off_at_once(monkeypatch, windows):
    """As the watchdog does when a burst comes before the observer has read MONITOR's reply."""
    read_line, turns = Link.read_line, itertools.count()

    def read_too_late(link):
        if next(turns) < windows:
            link.socket.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(OSError):
                while link.socket.recv(1 << 16):
                    pass
        return read_line(link)

    monkeypatch.setattr(Link, "read_line", read_too_late)


def test_a_window_that_is_cut_off_as_it_opens_is_opened_again(server, hitrate, monkeypatch):
    client = server.client()
    cut_off_at_once(monkeypatch, windows=1)
    with Load(lambda: client.get("a:1")):
        report = hitrate(server, "-y", duration=3)
    assert (report["method"], rates(report)) == ("exact", {"a:*": 0})
    assert "ended early" in report["notes"][0]
    assert flags(client) == set()


def test_windows_that_are_all_cut_off_do_not_pass_for_no_traffic(
    server, hitrate, cachectl, monkeypatch
):
    client = server.client()
    cut_off_at_once(monkeypatch, windows=math.inf)
    with Load(lambda: client.get("a:1")):
        report = hitrate(server, "-y", duration=0.3)
        exact = cachectl("hitrate", "-u", server.url, "-y", "--duration", 0.3, "--method", "exact")
    assert (report["method"], report["server"]["hit_rate"]) == ("info", 0)
    assert "before it showed anything" in report["notes"][0]
    assert (exact.code, "before it showed anything" in exact.words) == (3, True)
    assert flags(client) == set()


def test_two_runs_at_once(server):
    client = server.client()
    command = (
        "hitrate",
        "-u",
        server.url,
        "-y",
        "--duration",
        100,
        "--format",
        "json",
        "--max-load",
        100,
    )
    first = spawn(*command)
    wait_until(lambda: len(monitors(client)) == 1, "the first")
    second = spawn(*command)
    wait_until(lambda: len(monitors(client)) == 2, "the second")
    first.send_signal(signal.SIGINT)
    assert finish(first).code == 130
    assert flags(client) == set("Emxe")
    wait_until(lambda: client.get("a:1") or calls(client, "echo") >= 3, "its window")
    client.get("a:1")
    second.send_signal(signal.SIGINT)
    assert rates(finish(second).json) == {"a:*": 0}
    assert flags(client) == set()


def test_an_operators_change_meanwhile_is_kept(server):
    client = server.client()
    process = spawn("hitrate", "-u", server.url, "-y", "--duration", 100, "--max-load", 100)
    wait_until(lambda: monitors(client), "MONITOR")
    client.config_set(SETTING, "Egxm")
    process.send_signal(signal.SIGINT)
    finish(process)
    assert flags(client) == set("Egx")


def test_a_window_ends_when_the_load_rises(server, cachectl):
    client, idle = server.client(), True

    def step():
        nonlocal idle
        idle = idle and not monitors(client)
        client.eval("for i = 1, ARGV[1] + 0 do end", 0, 1 if idle else 3_000_000)

    with Load(step):
        result = cachectl("hitrate", "-u", server.url, "--duration", 2, "--max-load", 5)
    assert "ended early because the server's load rose" in result.words


def test_prometheus_format_and_server(server, cachectl):
    def samples(text):
        families = text_string_to_metric_families(text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    client = server.client()
    with Load(lambda: client.get('a"\\:1')):
        once = cachectl(
            "hitrate", "-u", server.url, "-y", "--duration", 0.5, "--format", "prometheus"
        )
        assert samples(once.out)["cachectl_hitrate_ratio", 'a"\\\\:*'] == 0
        process = spawn(
            "hitrate", "-u", server.url, "-y", "--serve", 0, "--duration", 0.2, "--every", 0.3
        )
        url = process.stderr.readline().split()[1]
        assert url.startswith("http://127.0.0.1:")

        def scrape(*name):
            time.sleep(0.05)
            return samples(urllib.request.urlopen(url).read().decode()).get(name, 0)

        wait_until(lambda: scrape("cachectl_hitrate_observed_seconds_total") > 0.5, "three samples")
        assert scrape("cachectl_hitrate_misses_total", 'a"\\\\:*') > 0
    process.terminate()
    assert finish(process).code == 0
    assert flags(client) == set()


def test_watch_repeats_until_ctrl_c(server):
    process = spawn("hitrate", "-u", server.url, "--watch", "--duration", 0.1)
    tables = (line for line in process.stdout if line.startswith("Hit rates"))
    assert len(list(itertools.islice(tables, 2))) == 2
    process.send_signal(signal.SIGINT)
    assert finish(process).code == 130


def test_flags_that_the_server_hides_are_never_lost(server, hitrate):
    client = server.client()
    hiding = version(client) >= (7, 0)
    client.config_set(SETTING, "KEAn" if hiding else "KEA")
    assert hitrate(server, "-y", duration=0.3)["method"] == ("estimated" if hiding else "exact")
    assert flags(client) == set("KEA")
    events = client.pubsub(ignore_subscribe_messages=True)
    events.subscribe(f"__keyevent@0__:{'new' if hiding else 'set'}")
    events.get_message(timeout=5)
    client.set("a:1", 1)
    assert events.get_message(timeout=5)["data"] == b"a:1"


def test_audit_observe_adds_the_traffic_rules(server, cachectl, tmp_path):
    (tmp_path / "cachectl.toml").write_text('[[families]]\npattern = "ghost:*"\nkind = "cache"')
    client, turns = server.client(), itertools.count()

    def step():
        key = f"hot:{next(turns)}"
        client.mget(key, key, key, "ghost:1", "edit:1")
        for _ in range(3):
            client.set(key, 1, ex=900)
        client.set("edit:1", 1, ex=900)

    with Load(step, pause_s=0.005, least_steps=200):
        words = ("-u", server.url, "--format", "json", "--max-load", 100, "--observe", 3, "-y")
        report = cachectl("audit", *words).json
    assert {(f["rule"], f["family"]) for f in report["findings"] if f["family"]} == {
        ("stampede", "hot:*"),
        ("penetration", "ghost:*"),
        ("update-in-place", "edit:*"),
        ("low-hit-rate", "hot:*"),
        ("low-hit-rate", "ghost:*"),
    }


def test_audit_uses_published_counters(server, cachectl):
    with Cache(server.url, publish_interval=0.05) as cache:
        for number in range(200):
            cache.get_or_load(f"u:{number}", lambda: 1, ttl=60, family="u:*")
        wait_until(lambda: "u:*: only 0% of 200" in cachectl("audit", "-u", server.url).words, "it")
    assert calls(server.client(), "monitor") == 0
