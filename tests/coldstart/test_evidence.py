"""An outage of a real Redis under a service, and saved runs as the checklist's evidence."""

import datetime
import json
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from cachectl.sandbox.processes import wait_until
from tests.grants import limited_url
from tests.support import fill, numbered, spawn
from tests.traffic.load import Load
from tests.web import serving

GATES = {
    "cold": "stampede-protection",
    "penetration": "penetration-defense",
    "outage": "graceful-failure",
}
OUTAGE = ("--scenario", "outage", "--processes", 1, "--rate", 20, "--evict", "user:1", "-y")


def reading(server, timeout_s=None, *, falls_back=True):
    client = redis.Redis.from_url(
        server.url, socket_timeout=timeout_s, protocol=2, retry=Retry(NoBackoff(), 0)
    )
    paused = []

    def page(_):
        try:
            client.get("user:1")
        except redis.RedisError:
            paused.append(True)
        return 500 if paused and not falls_back else 200, {}, b""

    return page


def gate(cachectl, server, scenario, *files):
    words = [word for file in files for word in ("--stampede", file)]
    only = ("--gate", GATES[scenario], "--format", "json")
    return cachectl("checklist", "-u", server.url, *words, *only).json["gates"][0]


def test_a_service_that_waits_for_redis(server, cachectl):
    with serving(reading(server)) as site:
        login = limited_url(server, "stampede-test --http", "its outage")
        words = ("--http", site.url, *OUTAGE, "--pause", 1, "-u", login)
        assert cachectl("stampede-test", *words, "--format", "json", "-o", "run.json").code == 0
    (run,) = json.loads(Path("run.json").read_text())["runs"]
    assert (run["pause"]["held"] > 0, run["errors"], run["proves_nothing"]) == (True, 0, None)
    assert server.client().acl_log() == []
    found = gate(cachectl, server, "outage", "run.json")
    assert (found["status"], found["sources"]) == ("fail", ["stampede"])
    assert "waited until Redis was back" in found["reason"]


def test_the_pause_ends_though_the_command_is_killed(server):
    def is_frozen():
        try:
            return not redis.Redis.from_url(server.url, socket_timeout=0.5, protocol=2).ping()
        except redis.TimeoutError:
            return True

    with serving(reading(server)) as site:
        process = spawn(
            "stampede-test", "--http", site.url, *OUTAGE, "--pause", 2, "-u", server.url
        )
        wait_until(lambda: is_frozen() or process.poll() is not None, "the pause")
        process.kill()
        process.communicate()
        wait_until(lambda: not is_frozen(), "its end")


def test_it_pauses_only_when_named_and_agreed_and_the_service_is_well(server, cachectl):
    with serving(lambda _: (500, {}, b"")) as site:
        words = ("stampede-test", "--http", site.url)
        assert "pause" not in cachectl(*words, "-u", server.url, "--dry-run").words
        asked = cachectl(*words, "-u", server.url, "--scenario", "outage")
        assert (asked.code, f"scenario pauses {server.url} for 3s" in asked.words) == (2, True)
        assert "name the staging server" in cachectl(*words, "--scenario", "outage", "-y").err
        assert "--pause goes with" in cachectl(*words, "-u", server.url, "--pause", 2).err
        denied = cachectl(*words, *OUTAGE, "-u", limited_url(server, "stampede-test --http"))
        assert (denied.code, "cannot pause" in denied.err, site.requests) == (3, True, [])
        broken = cachectl(*words, *OUTAGE, "-u", server.url)
        assert (broken.code, "Redis was not paused" in broken.err) == (3, True)


def test_pausing_another_redis_proves_nothing(server, cachectl):
    with serving(lambda _: (200, {}, b"")) as site:
        words = ("--http", site.url, *OUTAGE, "--pause", 1, "-u", server.url, "--max-p99", "1m")
        done = cachectl("stampede-test", *words)
    assert (done.code, "was not seen to read this Redis" in done.words) == (1, True)


def report(scenario, days_ago=0, **changes):
    pause = {"seconds": 3, "requests": 300, "errors": 0, "held": 0, "errors_after": 0}
    pause |= {"p50_ms": 210, "p50_before_ms": 5, **changes.pop("pause", {})}
    run = dict.fromkeys(("origin_calls", "fills", "stopped", "proves_nothing", "load_seconds"))
    run |= {"scenario": scenario, "requests": 300, "errors": 0, "unfinished": 0, "pause": pause}
    run |= {"distinct_ids": 160, "shared_misses": 0, **changes}
    at = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days_ago)
    whole = {"command": "stampede-test", "origin": "http", "url": "http://staging/{id}"}
    whole |= {"finished_at": at.isoformat(), "evicted_keys": 2, "runs": [run]}
    Path("run.json").write_text(json.dumps(whole))
    return "run.json"


def test_what_a_saved_run_proves(server, cachectl):
    for scenario, figures, status in [
        ("cold", {"origin_calls": 1}, "pass"),
        ("cold", {"origin_calls": 5, "fills": 2}, "pass"),
        ("cold", {"origin_calls": 4}, "warn"),
        ("cold", {"origin_calls": 200}, "fail"),
        ("cold", {"origin_calls": 300, "fills": 2}, "unknown"),
        ("cold", {"fills": 2, "load_seconds": 0.001}, "unknown"),
        ("cold", {}, "unknown"),
        ("cold", {"origin_calls": 1, "requests": 2}, "unknown"),
        ("cold", {"origin_calls": 1, "errors": 299}, "unknown"),
        ("cold", {"origin_calls": 1, "days_ago": 8}, "unknown"),
        ("cold", {"origin_calls": 1, "days_ago": -1}, "unknown"),
        ("penetration", {"origin_calls": 0}, "pass"),
        ("penetration", {"origin_calls": 320, "fills": 160}, "pass"),
        ("penetration", {"origin_calls": 300, "fills": 0}, "fail"),
        ("penetration", {"fills": 0}, "unknown"),
        ("outage", {}, "pass"),
        ("outage", {"pause": {"p50_ms": 1000}}, "warn"),
        ("outage", {"errors": 1}, "fail"),
        ("outage", {"proves_nothing": "it is another Redis"}, "unknown"),
    ]:
        found = gate(cachectl, server, scenario, report(scenario, **figures))
        assert found["status"] == status, (scenario, figures, found["reason"])
    other = gate(cachectl, server, "cold", report("outage"))
    assert (other["status"], "--scenario cold" in other["advice"]) == ("unknown", True)


def test_a_file_that_is_no_such_run(server, cachectl):
    cachectl("audit", "-u", server.url, "--format", "json", "-o", "audit.json")
    plan = ("--http", "http://a.invalid/", "--dry-run", "--format", "json", "-o", "plan.json")
    cachectl("stampede-test", *plan)
    for file in ("audit.json", "plan.json", "none.json"):
        done = cachectl("checklist", "-u", server.url, "--stampede", file)
        assert (done.code, done.err.startswith("cachectl: --stampede:")) == (2, True)


def test_fixes_are_in_words_for_another_languages_keys(server, cachectl):
    client = server.client()
    values = {"ruby": b"\x04\x08i\x06", "php": b"i:1;", "python": b"\x80\x04K\x01."}

    def overwrite():
        for family, value in values.items():
            fill(client, numbered(family + ":%d", 20), value, ex=900)

    with Load(overwrite, 0.05, least_steps=15):
        words = ("-u", server.url, "--observe", 1, "-y", "--max-load", 100, "--format", "json")
        findings = cachectl("audit", *words).json["findings"]
    fixes = {f["family"]: f["fix"] for f in findings if f["rule"] == "update-in-place"}
    assert fixes["ruby:*"].startswith("# In the Ruby application: where a row changes, delete")
    assert fixes["php:*"].startswith("# In the PHP application")
    assert [family for family, fix in fixes.items() if "cache.invalidate" in fix] == ["python:*"]
