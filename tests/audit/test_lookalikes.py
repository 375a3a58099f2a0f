"""Names and habits that only look like cache, or like state, earn no ready command."""

import subprocess
import sys
from pathlib import Path

import pytest
import redis

from tests.audit.test_evidence import LRU, by_rule, kinds, ready
from tests.keyspace.keyspaces import BASE64, Names
from tests.support import fill, numbered

NAMES = Names(1)
SESSIONS = [f"session:{NAMES.text(BASE64, 32)}" for _ in range(50)]


@pytest.fixture
def audit(cachectl):
    return lambda server: cachectl("audit", "-u", server.url, "--format", "json").json


def commands(report):
    return "\n".join(line for finding in report["findings"] for line in ready(finding))


def test_eviction_is_not_narrowed_onto_sessions(sandbox, audit):
    server = sandbox.redis(*LRU)
    fill(server.client(), SESSIONS, ex=900)
    fill(server.client(), numbered("product:%d", 500))
    server.client().rpush("celery", "job")
    assert "volatile" not in commands(audit(server))


@pytest.mark.parametrize(
    "name",
    [
        lambda n: f"shop.auth:revoked_token|{n}",
        lambda n: f"acme.billing:account_balance|{n}",
        lambda n: f"q:{NAMES.hex()}",
    ],
)
def test_a_plain_name_with_no_ttl_gets_none(server, audit, name):
    fill(server.client(), map(name, range(100)))
    report = audit(server)
    assert "--set-missing" not in commands(report)
    assert "allkeys" not in commands(report)


def test_a_big_key_that_only_shares_a_family_is_not_deleted(server, audit):
    fill(server.client(), [f"q:{NAMES.hex()}" for _ in range(900)], ex=900)
    server.client().set("q:17", "x" * 2_000_000, ex=900)
    assert "UNLINK" not in by_rule(audit(server))["big-key"]["fix"]


def test_lines_for_a_family_of_digests_catch_no_other_name(server, audit):
    fill(server.client(), [NAMES.hex() for _ in range(100)])
    lines = by_rule(audit(server))["missing-ttl"]["fix"].splitlines()
    (glob,) = [line.split('"')[1] for line in lines if "pattern =" in line]
    server.client().set("20261231:orders:pending:12345678", 1)
    assert len(server.client().keys(glob)) == 100


def test_a_cliff_of_urls_gets_a_command(server, audit):
    fill(server.client(), [f"https://{NAMES.word()}.test/{n}" for n in range(2000)], ex=3600)
    assert "rejitter 'https://*" in commands(audit(server))


def test_a_word_alone_hides_no_cliff_and_turns_no_eviction_off(sandbox, audit):
    server = sandbox.redis(*LRU)
    fill(server.client(), numbered("conference:sessions:%d", 2000), ex=3600)
    report = audit(server)
    assert by_rule(report)["expiry-cliff"]["severity"] == "info"
    assert "noeviction" not in commands(report)
    assert any("[[families]]" in finding["fix"] for finding in report["findings"])


@pytest.mark.parametrize("name", ["_lockers:%d", "rq:%d:quote"])
def test_a_loose_name_raises_nothing_critical(sandbox, audit, name):
    server = sandbox.redis(*LRU)
    fill(server.client(), numbered(name, 50), ex=900)
    assert "critical" not in [finding["severity"] for finding in audit(server)["findings"]]


def test_a_little_state_does_not_excuse_noeviction(sandbox, audit):
    server = sandbox.redis("maxmemory 99mb")
    Path("cachectl.toml").write_text("[[families]]\npattern = 'page:*'\nkind = 'cache'")
    fill(server.client(), numbered("page:%d", 300), ex=900)
    server.client().rpush("emails", "job")
    server.client().set("page:0", "x" * 900_000, ex=900)
    server.client().config_set("maxmemory", int(server.client().info()["used_memory"] / 0.65))
    assert "volatile-lru" in by_rule(audit(server))["eviction-policy"]["fix"]
    fill(server.client(), SESSIONS, ex=900)
    finding = by_rule(audit(server))["eviction-policy"]
    assert ("second server" in finding["fix"], ready(finding)) == (True, [])


def test_keys_that_last_among_keys_that_expire_keep_lasting(server, cachectl):
    fill(server.client(), numbered("cart:%d", 500), ex=900)
    fill(server.client(), ["cart:9999"])
    cachectl("rejitter", "cart:*", "--set-missing", "1h", "-y", "-u", server.url)
    assert server.client().ttl("cart:9999") == -1


def test_given_ttls_stay_on_record_when_they_are_moved(server, cachectl, audit):
    client, words = server.client(), ("cart:*", "--include-unknown", "-y", "-u", server.url)
    fill(client, numbered("cart:%d", 50))
    cachectl("rejitter", *words, "--set-missing", "10m")
    cachectl("rejitter", *words, "--window", "1d")
    latest = max(map(client.ttl, numbered("cart:%d", 50)))
    assert client.ttl("cachectl:given-ttls:1") >= latest - 1 > 3600
    assert kinds(audit(server))["cart:*"] == "unknown"


def test_size_keeps_a_clusters_shards_and_turns_no_eviction_on(sandbox, cachectl):
    cluster = sandbox.cluster(shards=2)
    redis.RedisCluster.from_url(cluster.url).set("page:1", 1, ex=900)
    assert "2 shards, each" in cachectl("size", "-u", cluster.url).words
    server = sandbox.redis("maxmemory-policy allkeys-lru")
    fill(server.client(), SESSIONS, ex=900)
    assert "# maxmemory 256mb" in cachectl("size", "-u", server.url).words


def test_no_stdout_is_no_crash():
    done = subprocess.run(
        ["sh", "-c", f"{sys.executable} -m cachectl --version >&-"], capture_output=True, text=True
    )
    assert (done.returncode, "Traceback" in done.stderr) == (3, False)
