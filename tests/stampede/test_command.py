import math
import os
import signal

import psycopg
import pytest
from hdrh.histogram import HdrHistogram
from hdrh.log import HistogramLogReader

from cachectl.sandbox.certificates import SERVER_NAME
from cachectl.sandbox.processes import wait_until
from cachectl.stampede import runner
from cachectl.stampede.messages import HISTOGRAM, Go
from cachectl.stampede.scenarios import SCENARIOS
from cachectl.stampede.schedule import schedules
from tests.support import calls, children, finish, is_running, spawn

# Long enough for every caller to have missed, on a busy machine too.
SLOW_COLD = ("--scenario", "cold", "--origin-latency", "1s", "--origin-pool", 200)
LONG = ("--scenario", "avalanche", "--strategy", "naive", "--duration", 100, "--rate", 200)


@pytest.fixture
def stampede(cachectl, server):
    def run(*options, code=0, url=server.url):
        result = cachectl("stampede-test", "-u", url, "--format", "json", *options)
        assert result.code == code, result.err
        if not result.out:
            return result.err
        return {(run["scenario"], run["strategy"]): run for run in result.json["runs"]}

    return run


def origin_calls(runs):
    return {strategy: run["origin_calls"] for (_, strategy), run in runs.items()}


def test_cold(stampede, server, tmp_path):
    server.client().set("mine", 1)
    runs = stampede(*SLOW_COLD, "--hdr", "run.hlog")
    assert origin_calls(runs) == {"naive": 200, "singleflight": 4, "lock": 1, "full": 1}
    assert runs["cold", "naive"]["peak_concurrent_origin_calls"] == 200
    assert server.client().keys() == [b"mine"]
    reader = HistogramLogReader(str(tmp_path / "run.hlog"), HdrHistogram(*HISTOGRAM))
    first = reader.get_next_interval_histogram()
    assert (first.get_total_count(), first.get_tag()) == (200, "cold/naive")


def test_a_small_pool_queues_and_times_out(stampede):
    options = ("--scenario", "cold", "--strategy", "naive", "--origin-pool", 2)
    slow = ("--origin-latency", "2s", "--origin-timeout", "200ms", "--max-origin-calls", 50)
    (run,) = stampede(*options, *slow, code=1).values()
    assert (run["origin_calls"], run["errors_by_type"]) == (2, {"OriginTimeout": 198})


@pytest.mark.parametrize("beta", [1, 1.5])
def test_xfetch_alone_loads_more_than_once_an_expiry(stampede, beta):
    options = ("--scenario", "expiry", "--strategy", "xfetch", "--beta", beta, "--processes", 2)
    load = ("--duration", 10, "--ttl", "350ms", "--rate", 300, "--origin-latency", "40ms")
    (run,) = stampede(*options, *load).values()
    mean = math.exp(1 / beta)
    # The loads of one expiry are geometric. A busy machine lengthens the loads' overlap.
    error = math.sqrt(mean * (mean - 1) / run["expiries"])
    assert mean - 3.5 * error < run["loads_per_expiry"] < 1.5 * mean + 3.5 * error


def test_with_the_defaults_a_hot_key_loads_once_and_nobody_waits(stampede):
    options = ("--scenario", "expiry", "--strategy", "full", "--ttl", 2, "--duration", 4)
    (run,) = stampede(*options, "--origin-latency", "200ms", "--rate", 500).values()
    assert (run["loads_per_expiry"], run["misses"]) == (1, 0)


def test_penetration_race_and_outage(stampede, server):
    runs = stampede(*(f"--scenario={name}" for name in ("penetration", "race", "outage")))
    absent = origin_calls({key: run for key, run in runs.items() if key[0] == "penetration"})
    assert absent["bloom"] < 10 < absent["full"] < 0.75 * absent["naive"]
    assert absent["null-cache"] < absent["naive"]
    assert runs["race", "naive"]["stale_reads"] > 0
    assert runs["race", "full"]["stale_reads"] == 0
    outage = runs["outage", "full"]
    assert (outage["errors"], outage["unfinished"]) == (0, 0)
    assert outage["origin_calls"] > 20
    assert server.client().dbsize() == 0


def test_latency_runs_from_the_planned_start_and_lateness_is_admitted(stampede, monkeypatch):
    """Every request is planned for a minute before the workers hear of it."""
    monkeypatch.setattr(runner, "Go", lambda start_at, give_up_at: Go(start_at - 60, give_up_at))
    (run,) = stampede("--scenario", "race", "--strategy", "full", "--processes", 1).values()
    assert run["latency_ms"]["p50"] >= 59_000
    assert run["fell_behind"]


def test_gates_and_text(cachectl):
    options = ("--sandbox", "--scenario", "cold", "--strategy", "naive", "--strategy", "full")
    result = cachectl("stampede-test", *options, "--max-origin-calls", 1, "--max-p99", "1m")
    assert result.code == 1
    assert result.words.count("Gate failed.") == 1
    assert "Gate failed. cold with naive" in result.words
    assert "simulated" in result.out
    assert max(map(len, result.out.splitlines())) <= 80


@pytest.mark.parametrize(
    ("kind", "settings", "loads"), [("Cache", "", 1), ("AsyncCache", "lock=False", 4)]
)
def test_the_applications_own_cache(stampede, tmp_path, kind, settings, loads):
    cache = f"{kind}('unix:///none', redis_timeout=5, {settings})"
    (tmp_path / "shop.py").write_text(
        f"from cachectl.client import *\nprint('hi')\ncache = {cache}"
    )
    runs = stampede(
        "--app", "shop:cache", *SLOW_COLD, "--scenario", "race", "--origin-latency", "1s"
    )
    assert runs["cold", "app"]["origin_calls"] == loads
    assert runs["race", "app"]["stale_reads"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--app", "nowhere:cache"], "cannot import nowhere"),
        (["--app", "shop"], "module:attribute"),
        (["--app", "shop:cach"], "Did you mean 'cache'?"),
        (["--app", "quits:cache"], "SystemExit"),
        (["--processes", 5000], "at most 64"),
        (["--rate", "1M", "--duration", "10m"], "at most 3,000,000"),
        (["--dsn", "host=/none"], "needs --query"),
    ],
)
def test_bad_input(stampede, tmp_path, options, message):
    (tmp_path / "shop.py").write_text(
        "import cachectl.client as c\ncache = c.Cache('unix:///none')"
    )
    (tmp_path / "quits.py").write_text("raise SystemExit(4)")
    assert message in stampede("--processes", 1, *options, code=2)


def test_postgres_counts_the_same_calls(stampede, postgres, server):
    with psycopg.connect(postgres.dsn, autocommit=True) as db:
        db.execute("CREATE DATABASE stampede")
        db.execute("ALTER DATABASE stampede SET log_statement = 'all'")
    dsn = postgres.dsn_for("stampede")
    with psycopg.connect(dsn, autocommit=True) as db:
        db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    options = ("--scenario", "cold", "--dsn", dsn, "--query")
    query = "SELECT pg_sleep(0.05), '%s' AS counted FROM (VALUES (1)) v WHERE %s > 0"
    unasked = finish(spawn("stampede-test", "-u", server.url, *options, query))
    assert (unasked.code, postgres.password in unasked.words) == (2, False)
    runs = stampede(*options, query, "--yes")
    executed = (
        (postgres.folder / "log").read_text().count("execute <unnamed>: SELECT pg_sleep(0.05)")
    )
    assert executed == sum(origin_calls(runs).values()) > 4
    for bad, message in [
        ("SELECT * FROM absent", '"absent" does not exist'),
        ("SELECT 1 / (1 - $1)", "division by zero"),
        ("INSERT INTO t VALUES ($1) RETURNING id", "read-only"),
        ("COMMIT; DELETE FROM t", "multiple commands"),
    ]:
        assert message in stampede(*options, bad, "--yes", "--processes", 1, code=2)
    assert server.client().dbsize() == 0


def test_a_cluster_and_tls_work_through_the_outage(stampede, cluster, sandbox):
    secure = sandbox.redis(tls=True, password="pw")
    options = ("--scenario", "outage", "--strategy", "full", "--processes", 1, "--rate", 100)
    trusted = ("--cacert", sandbox.certificates.ca, "--sni", SERVER_NAME)
    for runs in (stampede(*options, url=cluster.url), stampede(*options, *trusted, url=secure.url)):
        run = runs["outage", "full"]
        assert 0 < run["misses"] < run["requests"]
        assert run["errors"] == 0
    assert calls(secure.client(), "evalsha") > 0


def test_no_worker_or_lasting_key_survives_kill_9(server):
    process = spawn("stampede-test", "-u", server.url, *LONG)
    wait_until(lambda: server.client().dbsize() > 50, "the run")
    workers = children(process)
    process.kill()
    assert len(workers) == 4
    wait_until(lambda: not any(map(is_running, workers)), "the workers to end")
    client = server.client()
    assert all(
        key.startswith(b"cachectl:") and client.pttl(key) != -1 for key in client.scan_iter()
    )
    finish(process)


@pytest.mark.parametrize("victim", ["worker", "coordinator"])
def test_a_crashed_worker_or_ctrl_c_gives_no_row(server, victim):
    process = spawn("stampede-test", "-u", server.url, *LONG, "--ttl", 60)
    wait_until(lambda: server.client().dbsize() > 50, "the run")
    if victim == "worker":
        os.kill(children(process)[0], signal.SIGKILL)
    else:
        process.send_signal(signal.SIGINT)
    result = finish(process)
    assert (result.code, result.out) == (3 if victim == "worker" else 130, "")
    assert victim != "worker" or "by signal 9" in result.err
    assert server.client().dbsize() == 0


def test_the_schedule_is_seeded_and_has_the_rate():
    scenario = SCENARIOS["avalanche"]
    first, again, other = (schedules(scenario, 4, 50, seed) for seed in (1, 1, 2))
    assert first == again != other
    requests = sum(len(share.ids) for share in first)
    assert requests == pytest.approx(scenario.rate * scenario.duration_s, rel=0.1)
