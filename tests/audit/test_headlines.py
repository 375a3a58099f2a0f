"""An audit says how much it saw, what is happening now, and only what the evidence bears out."""

import datetime
import itertools
from dataclasses import replace

import pytest

from cachectl.audit.judge import judge
from cachectl.audit.metrics import AuditMetrics
from cachectl.config import Config
from cachectl.keyspace.classify import library_family
from cachectl.report.exporter import metrics_text
from cachectl.traffic.departures import CAUSES
from cachectl.traffic.result import FamilyTraffic, Signs, Traffic
from tests.audit.snapshots import keys, snapshot
from tests.grants import limited_url
from tests.support import fill, numbered
from tests.test_monitoring import samples
from tests.traffic.load import Load
from tests.values.samples import STRINGS


def judged(seen):
    return judge(seen, Config(), datetime.date.today())


def findings(seen, rule):
    return [each for each in judged(seen).findings if each.rule == rule]


def test_most_keys_denied_is_no_all_clear(server, cachectl):
    client, url = server.client(), limited_url(server, "audit")
    fill(client, [*numbered("page:%d", 10), *numbered("other:%d", 90)], ex=900)
    client.execute_command("ACL", "SETUSER", "few", "resetkeys", "~page:*")
    done = cachectl("audit", "-u", url)
    assert (done.code, "90% of the keys could not be examined. In the rest" in done.words) == (
        3,
        True,
    )
    gate = cachectl("checklist", "-u", url, "--gate", "ttl-jitter")
    assert (gate.code, "most keys were not examined" in gate.out) == (3, True)
    gate = cachectl("checklist", "-u", url, "--gate", "ttl-jitter", "--format", "json")
    assert (gate.json["passed"], cachectl("init", "-u", url).code) == (False, 3)
    assert cachectl("rejitter", "*", "-u", url_for_all_commands(server), "-y").code == 3


def url_for_all_commands(server):
    server.client().execute_command("ACL", "SETUSER", "few", "on", ">pw", "~page:*", "+@all")
    return server.url.replace("//", "//few:pw@")


def test_a_family_that_was_denied_has_neither_gone_nor_come(server, cachectl):
    fill(server.client(), [*numbered("page:%d", 90), *numbered("other:%d", 10)], ex=900)
    urls = [server.url, url_for_all_commands(server)]
    for then, now in (urls, urls[::-1]):
        cachectl("audit", "-u", then, "--format", "json", "-o", "old.json")
        report = cachectl("audit", "-u", now, "--format", "json", "--compare", "old.json").json
        assert [each["pattern"] for each in report["comparison"]["families"]] == ["page:*"]


def test_fail_on_does_not_pass_when_most_rules_were_not_checked(server, cachectl):
    fill(server.client(), numbered("page:%d", 10), ex=900)
    gate = ("audit", "-u", limited_url(server, "audit"), "--fail-on", "critical")
    server.client().execute_command("ACL", "SETUSER", "few", "-config", "-client", "-slowlog")
    assert cachectl(*gate).code == 0  # as on many managed services
    server.client().execute_command("ACL", "SETUSER", "few", "-info")
    done = cachectl(*gate)
    assert (done.code, "Most rules could not be checked. In the rest" in done.words) == (3, True)


def test_the_metrics_say_what_was_denied():
    seen, metrics = snapshot(), AuditMetrics()
    metrics.set(judged(replace(seen, keyspace=replace(seen.keyspace, skipped={"denied": 6000}))))
    found = samples(metrics_text(metrics))
    assert (found["cachectl_audit_unseen_ratio",], found["cachectl_audit_sample_ratio",]) == (
        0.75,
        0.25,
    )


def test_an_empty_database_beside_a_full_one(server, cachectl):
    fill(server.client(db=3), numbered("page:%d", 10), ex=900)
    done = cachectl("audit", "-u", server.url)
    assert (done.code, "Most keys are in other databases than 0." in done.words) == (3, True)
    assert cachectl("audit", "-u", server.url, "--fail-on", "critical").code == 3


def test_cache_that_no_fix_may_drop_is_shown_apart(server, cachectl, tmp_path):
    fill(server.client(), numbered("page:%d", 10), ex=900)
    assert "page:* likely cache" in cachectl("audit", "-u", server.url).words
    (tmp_path / "cachectl.toml").write_text('[[families]]\npattern = "page:*"\nkind = "cache"')
    assert "likely cache" not in cachectl("audit", "-u", server.url).words


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"evicted_keys": 0}, "allkeys-lru can evict"),
        ({}, "has already dropped 50,000 keys"),
        ({"evictions_per_s": 40}, "allkeys-lru is evicting now"),
    ],
)
def test_evictions_that_are_happening_are_not_called_possible(changes, said):
    (finding,) = findings(snapshot(keys("login:%d", 50), **changes), "evictable-state")
    assert said in finding.message


@pytest.mark.parametrize(
    ("cause", "fills", "said"),
    [
        ("expired", 900, "longer TTL"),
        ("evicted", 900, "add memory"),
        ("invalidated", 900, "had been deleted"),
        ("never_seen", 0, "never stored"),
        ("never_seen", 900, "were new"),
        (None, 900, "was not measured"),
    ],
)
def test_advice_for_a_low_hit_rate_follows_the_cause(cause, fills, said):
    causes = cause and dict.fromkeys(CAUSES, 0) | {cause: 900}
    family = FamilyTraffic(
        library_family("page:*"), 1000, 900, 100, Signs(fills), miss_causes=causes
    )
    seen = replace(snapshot(), observed=Traffic("exact", 10, (family,)))
    (finding,) = findings(seen, "low-hit-rate")
    assert (said in finding.advice, "TTL" in finding.advice) == (True, cause == "expired")


def test_rewrites_by_a_frameworks_readers_are_no_update_in_place(server, cachectl):
    client, turns = server.client(), itertools.count()
    written = {
        "flask_cache_shop.price%d_memver": b"x",
        "views/products/_card:9f2c1e7ab3d44c0e8a5b6f7d8e9a0b1c/products/%d": b"x",
        "products/%d": STRINGS["rails-model-versioned:1"],
        "regions:%d": STRINGS["dogpile-row:1"],
        "edited:%d": STRINGS["rails-json:1"],
    }

    def write():
        number = next(turns) % 10
        for template, value in written.items():
            client.set(template % number, value, ex=900)

    with Load(write, pause_s=0.01, least_steps=100):
        options = ("--observe", 1.5, "-y", "--max-load", 100, "--format", "json")
        report = cachectl("audit", "-u", server.url, *options).json
    rule = "update-in-place"
    assert [each["family"] for each in report["findings"] if each["rule"] == rule] == ["edited:*"]
    assert ["regions:*" in e["reason"] for e in report["unchecked"] if e["rule"] == rule] == [True]


def test_a_file_lists_no_near_identical_rows(server, cachectl):
    client = server.client()
    client.mset({f"page:{n}": bytes(20_000 + n) for n in range(30)} | {"page:99": bytes(90_000)})
    page = cachectl("audit", "-u", server.url, "--format", "html").out
    biggest = page.partition("Biggest keys")[2].partition("</table>")[0]
    assert biggest.count("<td>page:") == 2
