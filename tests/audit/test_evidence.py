"""Kinds and verdicts that rest on what a real server shows."""

import json
import os
import re
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from cachectl.client import Cache
from cachectl.sandbox.processes import wait_until
from cachectl.servers import scan
from cachectl.servers.info import Info
from tests.keyspace.keyspaces import BASE64, Names
from tests.support import ROOT, by_pattern, fill, finish, numbered, spawn, version
from tests.traffic.load import Load

LRU = ("maxmemory 200mb", "maxmemory-policy allkeys-lru")


@pytest.fixture
def report(cachectl):
    def run(server, *words):
        command, *options = words or ["audit"]
        return cachectl(command, "-u", server.url, "--format", "json", *options).json

    return run


def kinds(audit):
    return {family["pattern"]: family["kind"] for family in audit["keyspace"]["families"]}


def by_rule(audit):
    return {finding["rule"]: finding for finding in audit["findings"]}


def ready(finding):
    return [line for line in finding["fix"].splitlines() if not line.startswith("#")]


def shop(client):
    for number in range(30):
        client.hset(f"cart:{number}", "sku", 1)
    fill(client, [*numbered("user:%d", 30), *numbered("wallet:%d:balance", 30)])
    fill(client, [*numbered("product:%d", 100), *numbered("user:%d:profile", 30)], ex=900)


def test_unknown_families_are_asked_about_once_and_the_lines_answer(sandbox, report, tmp_path):
    server = sandbox.redis(*LRU)
    shop(server.client())
    audit, unknown = report(server), {"cart:*", "user:*", "wallet:*:balance"}
    assert {pattern for pattern, kind in kinds(audit).items() if kind == "unknown"} == unknown
    assert all(family["kind_evidence"] for family in audit["keyspace"]["families"])
    assert {rule: set(f["families"]) for rule, f in by_rule(audit).items()} == {
        "evictable-state": unknown,
        "missing-ttl": unknown,
    }
    assert not any(map(ready, audit["findings"]))
    fixes = "\n".join(finding["fix"] for finding in audit["findings"])
    assert fixes.count('pattern = "cart:*"') == 1
    lines = re.findall(r"(?m)^#   ((?:\[\[|pattern|kind).*)", fixes)
    (tmp_path / "cachectl.toml").write_text("\n".join(lines))
    audit = report(server)
    assert kinds(audit) == dict.fromkeys(unknown, "state") | {
        "product:*": "cache",
        "user:*:profile": "cache",
    }
    (finding,) = audit["findings"]
    assert (finding["severity"], ready(finding)[0].split()[-1]) == ("critical", "volatile-lru")


def test_a_ttl_alone_turns_no_eviction_on(sandbox, report, tmp_path):
    server = sandbox.redis("maxmemory 200mb")
    shop(server.client())
    policy = by_rule(report(server))["eviction-policy"]
    assert (ready(policy), "volatile-lru" in policy["fix"]) == ([], True)
    (tmp_path / "cachectl.toml").write_text(
        "".join(
            f'[[families]]\npattern = "{p}"\nkind = "cache"\n' for p in ("pr*", "user:*:profile")
        )
    )
    assert ready(by_rule(report(server))["eviction-policy"])[0].endswith("volatile-lru")
    sampled = by_rule(report(server, "audit", "--sample", 150))["eviction-policy"]
    assert [line.split()[1:3] for line in ready(sampled)] == [["audit", "--full"]]


@pytest.mark.parametrize("name", ["cachectl.toml", "pyproject.toml", None])
def test_init_asks_on_a_terminal(sandbox, report, tmp_path, name):
    server = sandbox.redis(*LRU)
    shop(server.client())
    if name:
        table = "[tool.cachectl]\r\n" * (name == "pyproject.toml")
        (tmp_path / name).write_bytes(f"\ufeff{table}critical_tables = []".encode())
    order = [p for p, kind in kinds(report(server)).items() if kind == "unknown"]
    answers = {"cart:*": "what\nS", "user:*": "cache", "wallet:*:balance": ""}
    ours, theirs = os.openpty()
    os.write(ours, "".join(answers[pattern] + "\n" for pattern in order).encode())
    result = finish(spawn("init", "-u", server.url, stdin=theirs))
    assert (result.code, "2 answers" in result.out) == (0, True), result.err
    families = by_pattern(report(server)["keyspace"]["families"])
    assert {pattern: (f["kind"], f["droppable"]) for pattern, f in families.items()} == {
        "cart:*": ("state", False),
        "user:*": ("cache", True),
        "user:*:profile": ("cache", False),
        "wallet:*:balance": ("unknown", False),
        "product:*": ("cache", False),
    }


def test_the_librarys_entries_are_cache_whatever_their_name(sandbox, report):
    server = sandbox.redis("maxmemory 200mb")
    with Cache(server.url, publish_interval=0.05) as cache:
        for number in range(30):
            cache.get_or_load(f"session_count:{number}", lambda: 1, ttl=900)
        wait_until(lambda: server.client().exists("cachectl:clients"), "a report")
        audit = report(server)
        assert kinds(audit)["session_count:*"] == "cache"
        assert ready(by_rule(audit)["eviction-policy"])[0].endswith("allkeys-lru")
        assert report(server, "rejitter", "session*", "--window", "1h", "-y")["changed"] == 30
        server.client().set("session_count:99", "7")
        assert kinds(report(server))["session_count:*"] == "state"


def test_traffic_tells_cache_from_counters_and_carts(sandbox, report):
    server = sandbox.redis(*LRU)
    client, turns = server.client(), iter(range(10**9))
    fill(client, ["views:1"], 0, ex=900)

    def step():
        turn = next(turns)
        for key in (f"page:{turn // 3}", "cart:0"):
            if client.get(key) is None and key != "cart:0":
                client.set(key, "v")
        client.incr("views:1")
        if not client.hgetall(f"basket:{turn // 3}"):
            client.hset(f"basket:{turn // 3}", "sku", 1)

    with Load(step, pause_s=0.005, least_steps=200):
        audit = report(server, "audit", "--observe", 3, "-y", "--max-load", 100)
    assert kinds(audit) == {"page:*": "cache", "views:*": "state", "basket:*": "unknown"}
    assert "penetration" not in by_rule(audit)
    # Carts that are made on first use look the same, so no command is ready.
    assert not [line for f in audit["findings"] if f["rule"] == "missing-ttl" for line in ready(f)]
    hottest = by_pattern(audit["traffic"]["families"])["views:*"]["hottest"]
    assert hottest[0]["key"] == "views:1"
    assert hottest[0]["count"] > 50


def test_no_kind_flips_because_rejitter_gave_ttls(server, report):
    client = server.client()
    fill(client, numbered("cart:%d", 50))
    client.rpush("emails", "job")
    before = kinds(report(server))
    plan = report(server, "rejitter", "*", "--set-missing", "1h", "-y")
    assert (plan["changed"], plan["skipped"]) == (0, {"unknown": 50, "state": 1})
    assert {each["pattern"]: each["kind"] for each in plan["families"]} == before
    done = report(server, "rejitter", "*", "--set-missing", "1h", "--include-state", "-y")
    assert done["changed"] == 51
    assert kinds(report(server)).items() >= before.items()
    assert 3600 <= client.ttl("cachectl:given-ttls:1") <= 4140
    report(server, "rejitter", "--undo", done["journal"], "-y")
    assert client.info("keyspace")["db0"]["keys"] == 51


def test_hashes_whose_fields_expire(server, report, tmp_path):
    client = server.client()
    for name in [*numbered("geo:%d", 50), *numbered("half:%d", 50)]:
        client.hset(name, mapping={"a": 1, "b": 2})
        if expiring := version(client) >= (7, 4) or "valkey_version" in client.info():
            fields = "ab"[: 1 + name.startswith("geo")]
            client.execute_command("HEXPIRE", name, 86_400, "FIELDS", len(fields), *fields)
    lasting = {"half:*", *["geo:*"] * (not expiring)}
    assert set(by_rule(report(server))["missing-ttl"]["families"]) == lasting
    done = report(server, "rejitter", "*", "--set-missing", "1h", "--include-unknown", "-y")
    assert done["changed"] == 50 * len(lasting)


def test_the_policy_is_judged_on_every_database(sandbox, report, cachectl):
    server, r = sandbox.redis(*LRU), Names(1)
    fill(server.client(), numbered("page:%d", 50), ex=900)
    fill(server.client(db=2), [f"sess:{r.text(BASE64, 32)}" for _ in range(9)], ex=900)
    (finding,) = report(server)["findings"]
    assert (finding["severity"], finding["evidence"]["db"]) == ("critical", 2)
    gate = ("checklist", "--gate", "eviction-policy", "--format", "json")
    assert report(server, *gate)["gates"][0]["status"] == "fail"
    server.client().execute_command("ACL", "SETUSER", "u", "on", ">pw", "~*", "+@all", "-select")
    (blind,) = cachectl(*gate, "-u", f"redis://u:pw@127.0.0.1:{server.port}").json["gates"]
    assert (blind["status"], "database 2" in blind["reason"]) == ("unknown", True)


def test_a_passing_reading_raises_no_alarm(sandbox, report, monkeypatch):
    server = sandbox.redis(*LRU)
    parse, readings = Info.parse.__func__, iter([True, True])
    high = {"allocator_rss_ratio": "3", "allocator_rss_bytes": "99000000"}
    monkeypatch.setattr(
        Info,
        "parse",
        classmethod(
            lambda cls, reply: cls(
                parse(cls, reply).fields | (high if reply and next(readings, False) else {})
            )
        ),
    )
    assert report(server)["findings"] == []
    assert next(readings, None) is None


def test_a_key_that_scan_repeats_counts_once(server, report, monkeypatch):
    fill(server.client(), numbered("a:%d", 40), ex=900)
    pages = scan._pages

    def stuttering(*arguments):
        for names in pages(*arguments):
            yield from (names + names[:2], names[:3])

    monkeypatch.setattr(scan, "_pages", stuttering)
    keyspace = report(server)["keyspace"]
    assert (keyspace["keys"], keyspace["examined"], keyspace["families"][0]["keys"]) == (40,) * 3
    assert report(server, "rejitter", "a:*", "--dry-run")["matched"] == 40


def test_one_finding_for_a_cause_and_a_file_holds_everything(sandbox, report, cachectl, tmp_path):
    server, r = sandbox.redis(*LRU), Names(2)
    words = {r.word() for _ in range(40)}
    for word in words:
        for number in range(3):
            server.client().rpush(f"{word}queue:{number}", "job")
    (finding,) = report(server)["findings"]
    assert (finding["family"], len(finding["families"])) == (None, len(words))
    short = cachectl("audit", "-u", server.url).out
    assert max(map(len, short.splitlines())) <= 80
    cachectl("audit", "-u", server.url, "-o", "audit.txt")
    pages = [cachectl(c, "-u", server.url, "--format", "html").out for c in ("audit", "checklist")]
    for page in (*pages, (tmp_path / "audit.txt").read_text()):
        assert " more" not in page
        assert all(page.count(f"{word}queue") >= 2 for word in words)
    assert "more." in short


def test_masking_hides_the_words_that_a_wildcard_stands_for(server, report, cachectl):
    users = ["alice", "bob", "carol", "dave", "erin"]
    fill(server.client(), [f"user:{name}:profile" for name in users], "v" * 2_000_000, ex=900)
    server.client().set("big:" + "word " * 200_000, "v")
    for form in ("text", "json", "html", "sarif"):
        out = cachectl("audit", "-u", server.url, "--all", "--format", form).out
        assert not any(name in out for name in users)
    revealed = cachectl("audit", "-u", server.url, "--all", "--reveal-keys")
    assert any(f"user:{name}:profile" in revealed.out for name in users)
    assert len(revealed.out) < 20_000


def test_ci_formats(sandbox, cachectl):
    server = sandbox.redis(*LRU)
    server.client().rpush("celery", "job")
    server.client().set("a<&>%0A\n::error::", 1)

    def run(form):
        result = cachectl("audit", "-u", server.url, "--format", form, "--fail-on", "critical")
        assert result.code == 1
        return result.out

    (sarif,) = json.loads(run("sarif"))["runs"]
    assert {(each["ruleId"], each["level"]) for each in sarif["results"]} == {
        ("evictable-state", "error"),
        ("missing-ttl", "note"),
    }
    assert {each["id"] for each in sarif["tool"]["driver"]["rules"]} > {"evictable-state"}
    doubts = sarif["invocations"][0]["toolExecutionNotifications"]
    assert {"id": "low-hit-rate"} in [doubt["associatedRule"] for doubt in doubts]
    suite = ElementTree.fromstring(run("junit"))[0]
    assert [case.get("name") for case in suite if case.find("failure") is not None] == [
        "evictable-state"
    ]
    *annotations, _ = run("github").splitlines()
    assert [line.split()[0] for line in annotations] == [
        "::error",
        *["::notice"] * (1 + len(doubts)),
    ]


def test_a_report_of_the_first_release_can_be_compared(sandbox, report):
    server = sandbox.redis(*LRU)
    client = server.client()
    fill(client, numbered("cart:%d", 20))
    fill(client, numbered("sess:%d", 20), ex=900)
    client.rpush("celery", "job")
    old = ROOT / "tests/samples/audit-report.json"
    changes = report(server, "audit", "--compare", old)["comparison"]
    assert [(f["rule"], f["family"]) for f in changes["new"]] == [("evictable-state", "cart:*")]
    assert [(f["rule"], f["family"]) for f in changes["resolved"]] == [("missing-ttl", "gone:*")]
    Path("now.json").write_text(json.dumps(report(server)))
    client.delete("celery")
    changes = report(server, "audit", "--compare", "now.json")["comparison"]
    assert (changes["new"], [f["family"] for f in changes["resolved"]]) == ([], ["celery"])


def test_size_agrees_with_audit_and_never_advises_less_than_is_in_use(sandbox, report, cachectl):
    server = sandbox.redis()
    client = server.client()
    fill(client, numbered("sess:%d", 12_000), "v" * 1000, ex=900)

    def advised():
        return re.search(r"maxmemory (\d+)mb", cachectl("size", "-u", server.url).out)[1]

    def audited():
        return re.search(r"maxmemory (\d+)mb", json.dumps(report(server)["findings"]))[1]

    assert advised() == audited() == "256"
    used = client.info()["used_memory"]
    for growth in ("0.5x", "1x"):
        assert report(server, "size", "--growth", growth)["maxmemory_bytes"] > used
    client.config_set("maxmemory", round(used * 1.1))
    assert advised() == audited()
    client.execute_command("FLUSHALL", "SYNC")  # Valkey would free the memory later
    client.config_set("maxmemory", "12mb")
    client.config_set("maxmemory-policy", "allkeys-lru")
    with Load(lambda: fill(client, numbered(f"a:{time.time_ns()}%d", 200), "v" * 2000, ex=900)):
        wait_until(lambda: client.info()["evicted_keys"], "evictions")
        assert advised() == audited() == "24"
