"""What the table of providers adds: names, fixes, and the bill."""

import datetime
import os
import re
import subprocess
from dataclasses import replace

import pytest

from cachectl.audit.judge import judge
from cachectl.config import Config
from cachectl.findings.fix_lines import lines_of
from cachectl.protocol.providers import PROVIDERS, recognise
from tests.audit.test_rules import FAULTS
from tests.managed.services import SERVICES, stand_in
from tests.support import ROOT, fill, numbered

ELASTICACHE = {"os": "Amazon ElastiCache", "run_id": "3f2a"}


@pytest.mark.parametrize(
    ("host", "info", "expected"),
    [
        ("master.shop.a1b2c3.use1.cache.amazonaws.com", {}, "elasticache"),
        ("shop-a1b2c3.serverless.use1.cache.amazonaws.com", {}, "elasticache-serverless"),
        ("localhost", ELASTICACHE, "elasticache"),
        ("localhost", ELASTICACHE | {"run_id": "0"}, "elasticache-serverless"),
        ("cache", {"slave0": "ip=a.serverless.use1.cache.amazonaws.com"}, "elasticache-serverless"),
        ("clustercfg.shop.a1b2c3.memorydb.eu-west-1.amazonaws.com", {}, "memorydb"),
        ("Shop.Redis.Cache.Windows.Net.", {}, "azure-cache"),
        ("shop.westus3.redis.azure.net", {}, "azure-managed"),
        ("redis-12345.c1.us-east-1-2.ec2.redns.redis-cloud.com", {}, "redis-cloud"),
        ("calm-ant-12345.upstash.io", {}, "upstash"),
        ("a.upstash.io.example.com", {}, None),
        ("ec2-1-2-3-4.compute-1.amazonaws.com", {"os": "Linux"}, None),
    ],
)
def test_recognising(host, info, expected):
    assert recognise(host, info) is PROVIDERS.get(expected)


def test_the_docs_list_each_provider():
    page = (ROOT / "docs/managed.md").read_text()
    assert [id_ for id_ in PROVIDERS if f"| `{id_}` |" not in page] == []


@pytest.mark.parametrize("id_", PROVIDERS)
def test_no_fix_is_a_command_that_the_provider_refuses(id_):
    provider, lines = PROVIDERS[id_], []
    for *_, snapshot in FAULTS:
        on_it = replace(snapshot, paste=replace(snapshot.paste, provider=provider))
        for finding in judge(on_it, Config(), datetime.date.today()).findings:
            lines += lines_of(finding.fix)
    sent = re.findall(r"redis-cli -p \d+ (.*)", "\n".join(lines))
    assert sent
    assert [each for each in sent if provider.refuses(each) or "CONFIG" in each] == []
    assert not re.search(
        "[{}]", re.sub(r"\$\{\w+:\?\}", "", provider.setting("maxmemory-policy", ""))
    )


@pytest.mark.parametrize("id_", PROVIDERS)
def test_a_setting_that_is_pasted_unread_changes_nothing(id_, tmp_path):
    for program in ("aws", "az", "gcloud", "heroku"):
        (tmp_path / program).write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/ran\n')
        (tmp_path / program).chmod(0o755)
    line = PROVIDERS[id_].setting("maxmemory-policy", "allkeys-lru")
    environment = {"PATH": f"{tmp_path}:{os.defpath}"}
    subprocess.run(["sh", "-c", line], env=environment, capture_output=True)
    assert not (tmp_path / "ran").exists()
    if names := re.findall(r"\$\{(\w+):", line):
        subprocess.run(["sh", "-c", line], env=environment | dict.fromkeys(names, "x"), check=True)
        assert re.search("allkeys-lru|AllKeysLRU", (tmp_path / "ran").read_text())


@pytest.fixture
def full_of_cache(sandbox, tmp_path):
    (tmp_path / "cachectl.toml").write_text('[[families]]\npattern = "page:*"\nkind = "cache"\n')
    server = sandbox.redis("maxmemory 100mb", "maxmemory-policy noeviction")
    fill(server.client(), numbered("page:%d", 200), ex=900)
    return server


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("ElastiCache", {}, "ParameterName=maxmemory-policy,ParameterValue=allkeys-lru"),
        ("Memorystore for Valkey", {}, "--update-engine-configs maxmemory-policy=allkeys-lru"),
        ("Redis Cloud", {"info": {}}, "set the data eviction policy to allkeys-lru"),
        # Not recognised, so by what CONFIG answers.
        ("Memorystore for Valkey", {"provider": ""}, "Add --provider to see"),
        ("Redis Cloud", {"provider": "", "info": {}}, "Add --provider to see"),
    ],
)
def test_a_fix_names_the_providers_setting(full_of_cache, cachectl, name, changes, expected):
    with stand_in(full_of_cache, name, **changes) as service:
        said = cachectl("audit", "-u", service.url).words
    assert expected in said
    assert not re.search(r"CONFIG SET \w+-|grant \+config", said)


def test_where_commands_are_billed(shop, cachectl):
    fill(shop.redis, numbered("user:%d", 3000), value='{"id": 1}', ex=900)
    check = (
        "--key",
        "user:{id}",
        "--query",
        "SELECT 1 AS id WHERE $1::int >= 0",
        "--dsn",
        shop.dsn,
    )
    load = ("--scenario", "expiry", "--strategy", "full", "--processes", 1, "--duration", 0.3)
    with stand_in(shop.server, "Upstash") as service:

        def sent_and_planned(*words):
            shop.redis.config_resetstat()
            result = cachectl(*words, "-u", service.url)
            assert result.code == 0, result.words
            planned = re.search(r"Upstash bills each command.*? about ([\d,]+)", result.words)
            return shop.redis.info()["total_commands_processed"], int(planned[1].replace(",", ""))

        for words, most in (
            (["audit"], 7000),
            (["audit", "--full"], 10_000),
            (["stale", *check, "--max-load", 100, "-y"], 12_000),
            (["rejitter", "user:*", "--window", "5m", "--include-unknown", "-y"], 30_000),
        ):
            sent, planned = sent_and_planned(*words)
            assert planned / 4 < sent <= planned <= most, words
        sent, planned = sent_and_planned("discover", "--dsn", shop.dsn, "-y")
        assert sent <= planned <= 20_000
        for words in (["stampede-test", *load], ["size", "--observe", "1m"]):
            result = cachectl(*words, "-u", service.url)
            assert (result.code > 1, "bills each command" in result.words) == (True, True)


def test_each_provider_has_a_stand_in(server, cachectl):
    found = set()
    for name in SERVICES.keys() - {"Envoy"}:
        with stand_in(server, name) as service:
            found.add(
                cachectl("audit", "-u", service.url, "--format", "json").json["server"]["provider"]
            )
    assert found == PROVIDERS.keys()
