"""`cold-start` on real servers."""

import json
import os
import stat

import psycopg
import pytest

from cachectl.client import Cache
from cachectl.coldstart.key_file import read_keys
from cachectl.coldstart.limit import free_connections
from cachectl.sandbox.processes import wait_until
from tests.coldstart.test_load_times import Costs
from tests.grants import limited_url
from tests.support import by_pattern, calls, cluster_client
from tests.traffic.load import Load


@pytest.fixture
def predict(cachectl):
    def run(url, *options, format="json"):
        brief = ("--duration", 1, "--max-load", 100, "--format", format)
        return cachectl("cold-start", "-u", url, *brief, *options)

    return run


def test_it_touches_nothing_and_saves_a_private_file(server, predict, tmp_path):
    client, file = server.client(), tmp_path / "keys.json"
    client.mset({"user:ann@example.com": 1, "session:Zm9vYmFyx8Qk3LmNpQrStUvWxYz01234": 1})
    file.write_text("old")
    file.chmod(0o644)
    mget = ("user:ann@example.com", "session:Zm9vYmFyx8Qk3LmNpQrStUvWxYz01234")
    with Load(Costs(client)), Load(lambda: client.mget(mget), 0.02):
        done = predict(limited_url(server, "hitrate"), "-y", "--save", file, "--load-time", "1ms")
    report = done.json
    assert (done.code, report["method"], report["limit"]) == (0, "exact", None)
    assert report["families"][0]["pattern"] == "report:*"
    assert [each["second"] for each in report["after_flush"]] == [0]
    assert report["today"]["loads"] < report["outage"]["loads"]
    assert ("ann@" in done.out, "ann@" in file.read_text()) == (False, True)
    keys = [each.key for each in read_keys(file).keys]
    assert (stat.S_IMODE(file.stat().st_mode), len(keys)) == (0o600, report["saved_keys"])
    assert not any(key.startswith(("session:", "flag:")) for key in keys)
    assert (calls(client, "flushdb"), calls(client, "del"), client.acl_log()) == (0, 0, [])
    assert client.config_get("notify-keyspace-events") == {"notify-keyspace-events": ""}


def test_the_limit_and_the_exit_code(server, predict):
    with Load(Costs(server.client())):
        over = predict(server.url, "--limit", 1, "--load-time", "5s", "--strict", format="text")
        unknown = predict(server.url, "--limit", 50, "--strict")
        within = predict(server.url, "--limit", 50, "--load-time", "1ms", "--strict")
    assert (over.code, unknown.code, within.code) == (1, 3, 0)
    for said in (
        "would exceed the limit of 1 load",
        "after a flush, and in an outage",
        "by family",
    ):
        assert said in over.words
    assert [each.json["over_limit"] for each in (unknown, within)] == [None, False]
    assert (within.json["limit"], within.json["limit_source"]) == (50, "option")
    assert within.json["method"] == "estimated"


def test_the_connections_that_postgres_has_free(server, sandbox, predict):
    postgres = sandbox.postgres("max_connections = 20")
    with psycopg.connect(postgres.dsn, autocommit=True) as db, psycopg.connect(postgres.dsn):
        db.execute("CREATE ROLE few LOGIN")
        db.execute("CREATE DATABASE small CONNECTION LIMIT 5")
        plain = postgres.dsn_for(user="few")
        wait_until(lambda: free_connections(plain).loads == 15, "20, less 3 reserved and 2 open")
        assert free_connections(postgres.dsn_for("small")).loads == 5
        with Load(Costs(server.client())):
            report = predict(server.url, "--dsn", plain).json
    assert (report["limit"] in (14, 15), report["limit_source"]) == (True, "postgres")


def test_the_librarys_reports_fill_in_what_the_stream_lacks(server, predict):
    with Cache(server.url, publish_interval=0.1, redis_timeout=5, local_ttl=0.2, beta=0) as cache:
        user = cache.cached("user:{id}", ttl=900)(lambda id: id)
        with Load(lambda: user(1)):
            wait_until(lambda: server.client().exists("cachectl:clients"), "a report")
            report = predict(server.url, "-y").json
    each = by_pattern(report["families"])["user:*"]
    assert (each["load_seconds_from"], each["shared_loads_from"]) == ("library", "library")
    assert each["outage"]["loads"] > 2 * each["reads_per_second"]


def test_a_cluster(cluster, predict):
    with cluster_client(cluster) as client, Load(Costs(client)):
        report = predict(cluster.url, "-y", format="html")
    assert (report.code, "report:*" in report.out) == (0, True)


def test_where_it_cannot_tell_it_keeps_the_old_file(server, sandbox, predict, tmp_path):
    (file := tmp_path / "keys.json").write_text("old")
    idle = predict(server.url, "--save", file)
    assert (idle.code, "no cache key was read" in idle.err, file.read_text()) == (3, True, "old")
    blind = sandbox.redis('rename-command MONITOR ""')
    assert "cannot tell without seeing each read" in predict(blind.url).err


def test_wrong_options(server, predict, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for words, said in [
        (["--strict"], "needs a limit"),
        (["--save", pipe], "not a plain file"),
        (["--save", tmp_path / "no/keys.json"], "cannot write"),
        (["--duration", "0.5"], "at least 1s"),
    ]:
        done = predict(server.url, *words)
        assert (done.code, said in done.err) == (2, True)
    assert json.loads(predict(server.url, "--dry-run").out)["dry_run"]
    assert calls(server.client(), "monitor") == 0
