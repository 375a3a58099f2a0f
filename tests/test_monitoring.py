"""`audit --serve`, and the dashboard and alert rules for every exporter."""

import contextlib
import json
import re
import subprocess
import urllib.request

import pytest
import redis
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from cachectl.client import Cache
from cachectl.follow.metrics import FollowerMetrics
from cachectl.report.exporter import metrics_text
from cachectl.sandbox.processes import wait_until
from cachectl.stale.inspection import Staleness
from cachectl.stale.metrics import StaleMetrics
from tests.support import ROOT, fill, finish, numbered, spawn
from tests.traffic.load import Load

ALERTS = ROOT / "docs/monitoring/alerts.yml"
DASHBOARD = json.loads((ROOT / "docs/monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def scraper(process):
    url = process.stderr.readline().split()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return lambda: opener.open(url).read().decode()


@pytest.fixture
def audit_exporter(server):
    client = server.client()
    fill(client, numbered("page:%d", 75), ex=900)
    fill(client, [*(f"page:{n}" for n in range(75, 100)), "lock:1"])
    words = ("--serve", 0, "--every", 0.2, "--observe", 0.2, "-y")
    process = spawn("audit", "-u", server.url, *words)
    scrape = scraper(process)

    def miss_and_fill():
        with contextlib.suppress(redis.ConnectionError):  # one test kills the server
            client.get("page:500")
            client.pipeline().set("page:500", 1).delete("page:500").execute()

    with Load(miss_and_fill):
        wait_until(
            lambda: samples(scrape()).get(("cachectl_hitrate_ratio", "page:*")) == 0, "an audit"
        )
        wait_until(lambda: samples(scrape())["cachectl_audit_up",], "its metrics")
        yield scrape
    process.terminate()
    assert finish(process).code == 0


def test_audit_serves_its_figures_and_withdraws_them_when_it_fails(server, audit_exporter):
    found = samples(audit_exporter())
    by_family = {key[:2]: value for key, value in found.items()}
    assert by_family["cachectl_audit_family_keys", "page:*"] == 100
    assert by_family["cachectl_audit_family_ttl_ratio", "page:*"] == 0.75
    assert by_family["cachectl_audit_family_memory_bytes", "page:*"] > 0
    assert found["cachectl_audit_findings", "lock-without-ttl", "warning"] == 1
    assert found["cachectl_audit_findings", "big-key", "warning"] == 0
    server.kill()
    wait_until(lambda: not samples(audit_exporter())["cachectl_audit_up",], "the failure")
    assert "family_keys" not in audit_exporter()
    server.start()
    wait_until(lambda: samples(audit_exporter())["cachectl_audit_up",], "the recovery")


def test_the_dashboard_shows_every_metric_and_nothing_names_another(server, audit_exporter):
    follower = FollowerMetrics()
    follower.lease("users", 1)
    with Cache(server.url) as cache:
        cache.get_or_load("a:1", lambda: 1, 60)
        library = metrics_text(cache.collector(all_processes=True))
    text = audit_exporter() + generate_latest(follower.registry).decode() + library
    stale = StaleMetrics([])
    stale.latest["user:{id}"] = Staleness("user:{id}", "user:*", sampled=1)
    text += metrics_text(stale)
    exported = {
        name for name, *_ in samples(text) if not name.endswith(("_created", "_sum", "_count"))
    }
    named = re.compile(r"\bcachectl_\w+").findall
    assert set(named(" ".join(QUERIES))) == exported
    assert set(named(ALERTS.read_text())) <= exported


def promtool(*words):
    done = subprocess.run(["promtool", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.system
def test_promtool_accepts_the_rules_and_the_dashboards_queries(tmp_path):
    rules = [
        {"record": f"q{place}", "expr": query.replace("$__rate_interval", "5m")}
        for place, query in enumerate(QUERIES)
    ]
    (tmp_path / "q.yml").write_text(json.dumps({"groups": [{"name": "q", "rules": rules}]}))
    promtool("check", "rules", ALERTS, tmp_path / "q.yml")


@pytest.mark.system
def test_alerts_fire_on_trouble_and_not_before(tmp_path):
    series = {
        'cachectl_follow_leader{job="j"}': "1x70",
        'cachectl_stale_up{job="s",check="a"}': "1x95",
        'cachectl_audit_family_keys{job="a",family="a"}': "10000x180",
        'cachectl_audit_evicted_keys_total{job="a"}': "0+100x100 10100+2000x80",
        'cachectl_hitrate_hits_total{family="a"}': "0+950x120 114500+500x60",
        'cachectl_hitrate_misses_total{family="a"}': "0+50x120 6500+500x60",
    }

    def firing(at, *names):
        found = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {"expr": query, "eval_time": at, "exp_samples": found}

    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            firing("65m"),
            firing("90m", "CacheFollowerDown"),
            firing(
                "150m",
                "CacheEvictsHeavily",
                "CacheExporterGone",
                "CacheFollowerDown",
                "CacheHitRateFell",
            ),
        ],
    }
    (tmp_path / "t.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "t.yml")
