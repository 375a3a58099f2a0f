"""The rules for Bloom filters, on real filters."""

import shlex

import psycopg
import pytest

from tests.support import fill


@pytest.fixture
def findings(cachectl, server):
    def audit():
        report = cachectl("audit", "-u", server.url, "--format", "json").json
        return {f["rule"]: f["fix"] for f in report["findings"] if f["rule"].startswith("bloom")}

    return audit


def test_unkept_overfull_evictable_and_missing(server, postgres, cachectl, findings, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", postgres.dsn)
    with psycopg.connect(postgres.dsn) as db:
        db.execute('CREATE TABLE "Audit Me" AS SELECT generate_series(1, 100) AS "Id"')
    assert findings() == {}
    source = ("--table", '"Audit Me"', "--column", "Id", "--name", "ids", "--capacity", 100)
    assert cachectl("bloom", "build", "-u", server.url, *source).code == 0
    assert list(findings()) == ["bloom-not-current"]
    assert "follow install" in findings()["bloom-not-current"]

    assert cachectl("bloom", "add", "-u", server.url, "ids", *range(200, 260)).code == 0
    assert cachectl(*shlex.split(findings()["bloom-overfull"])[1:]).code == 0
    assert "bloom-overfull" not in findings()

    client = server.client()
    fill(client, ["page:1"], ex=900)
    client.config_set("maxmemory", "50mb")
    client.config_set("maxmemory-policy", "allkeys-lfu")
    assert "volatile-lfu" in findings()["bloom-evictable"]
    client.delete("cachectl:bloom:{ids}")
    assert "bloom build" in findings()["bloom-not-current"]
