import datetime
import itertools
import shlex
import tomllib
from xml.etree import ElementTree

import psycopg
import pytest

from cachectl.checklist.gate import all_gates
from cachectl.checklist.names import GATE_IDS
from cachectl.cli.invocation import VOCABULARY
from cachectl.client import Cache
from cachectl.config.file import load_config
from cachectl.sandbox.processes import free_port, wait_until
from cachectl.stale.following import names_all
from tests.support import fill, finish, numbered, spawn
from tests.traffic.load import CacheAside, Load

HEALTHY = ("maxmemory 64mb", "maxmemory-policy allkeys-lru")
NEXT_MONTH = datetime.date.today() + datetime.timedelta(30)


def statuses(result):
    return {gate["id"]: gate["status"] for gate in result.json["gates"]}


def excuse(kind, subject, until=NEXT_MONTH):
    return f'[[{kind}]]\n{subject}\nreason = "because"\nuntil = {until}\n'


def test_each_gate_is_in_the_file_of_its_name():
    assert tuple(gate.id for gate in all_gates()) == GATE_IDS


def test_an_empty_server_proves_nothing(sandbox, cachectl):
    command = ("checklist", "-u", sandbox.redis(*HEALTHY).url, "--format", "json")
    result = cachectl(*command)
    assert (result.code, set(statuses(result).values())) == (0, {"unknown"})
    assert all(gate["advice"].startswith("To check this gate") for gate in result.json["gates"])
    assert cachectl(*command, "--strict").code == 1


def test_an_unreachable_server_exits_3(server, cachectl):
    assert cachectl("checklist", "-p", free_port()).code == 3
    dsn = f"postgresql://127.0.0.1:{free_port()}/x"
    assert cachectl("checklist", "-u", server.url, "--dsn", dsn).code == 3


def test_strict_examines_every_key(sandbox, cachectl, monkeypatch):
    monkeypatch.setattr("cachectl.cli.collect.DEFAULT_SAMPLE", 10)
    server = sandbox.redis(*HEALTHY)
    fill(server.client(), numbered("a:%d", 400), ex=900)
    server.client().set("rare:1", 1)
    command = ("checklist", "-u", server.url, "--format", "json", "--gate", "explicit-ttl")
    sampled, strict = cachectl(*command), cachectl(*command, "--strict")
    assert (sampled.json["keyspace"]["examined"], strict.json["keyspace"]["examined"]) == (10, 401)
    assert statuses(sampled)["explicit-ttl"] != "pass"
    assert statuses(strict) == {"explicit-ttl": "fail"}


@pytest.mark.parametrize(
    ("config", "status", "codes"),
    [
        ("", "fail", (1, 1)),
        (excuse("attestations", 'gate = "explicit-ttl"'), "fail", (1, 1)),
        (excuse("waivers", 'gate = "explicit-ttl"'), "waived", (0, 0)),
        (excuse("waivers", 'rule = "missing-ttl"\nfamily = "a:*"'), "waived", (0, 0)),
        (excuse("waivers", 'gate = "explicit-ttl"', "2020-01-01"), "fail", (1, 1)),
        ('[[families]]\npattern = "a:*"\nno_ttl_reason = "r"', "pass", (0, 0)),
        (
            '[[families]]\npattern = "a:*"\nno_ttl_reason = "r"\n'
            + excuse("waivers", 'rule = "big-key"', "2020-01-01"),
            "pass",
            (0, 1),
        ),
    ],
)
def test_waivers_and_attestations(server, cachectl, tmp_path, config, status, codes):
    fill(server.client(), numbered("a:%d", 3))
    (tmp_path / "cachectl.toml").write_text(config)
    command = ("checklist", "-u", server.url, "--format", "json", "--gate", "explicit-ttl")
    results = cachectl(*command), cachectl(*command, "--strict")
    assert statuses(results[0]) == {"explicit-ttl": status}
    assert tuple(result.code for result in results) == codes


def test_an_attestation_fills_a_gap_until_it_expires(server, cachectl, tmp_path):
    (tmp_path / "cachectl.toml").write_text(
        "critical_tables = []\n"
        + excuse("attestations", 'gate = "tier-coherence"')
        + excuse("attestations", 'gate = "graceful-failure"', "2020-01-01")
    )
    found = statuses(cachectl("checklist", "-u", server.url, "--format", "json"))
    gates = ("outbox-invalidation", "tier-coherence", "graceful-failure")
    assert [found[gate] for gate in gates] == ["not-applicable", "attested", "unknown"]


def test_an_attestation_counts_for_a_year_at_most(server, cachectl, tmp_path):
    command = ("checklist", "-u", server.url, "--gate", "tier-coherence", "--strict")
    for days, code in ((365, 0), (400, 1)):
        until = datetime.date.today() + datetime.timedelta(days)
        config = excuse("attestations", 'gate = "tier-coherence"', until)
        (tmp_path / "cachectl.toml").write_text(config)
        done = cachectl(*command)
        assert (done.code, "over a year ahead" in done.words) == (code, bool(code))


def test_what_was_done_is_not_advised_and_unknown_gates_are_no_pass(sandbox, cachectl):
    command = ("checklist", "-u", sandbox.redis(*HEALTHY).url)
    plain, observed = cachectl(*command), cachectl(*command, "--observe", 0.2, "-y")
    assert ("--observe 10s" in plain.words, "--observe" in observed.words) == (True, False)
    assert ("--full" in plain.words, "Passed" in plain.words) == (False, False)
    assert "No gate failed, but 12 of 12 could not be checked" in plain.words


@pytest.mark.parametrize(
    ("template", "family", "key", "covered"),
    [
        ("product:{id}", "product:*", "product:1", True),
        ("product:{id}", "product:*", "product:1:card", False),  # as a declared family can hold
        ("product:{id}:*", "product:*:card", "product:1:card", True),
        ("products/{id}", "products/*/card", "products/1/card", False),
        (":1:product:{id}", ":*:product:*", ":1:product:7", True),
        (":1:product:{id}", ":*:product:*", ":2:product:7", False),
        ("product:{id}", "keyv:product:*", "keyv:product:1", False),
    ],
)
def test_which_families_a_template_covers(template, family, key, covered):
    assert names_all([template], family, [key.encode()]) is covered


def test_every_format_has_the_same_exit_code_and_keeps_names_as_text(server, cachectl):
    server.client().set("a<&>%0A\n::error::\x1b", 1)
    forms = ("text", "json", "markdown", "junit", "github")
    results = {form: cachectl("checklist", "-u", server.url, "--format", form) for form in forms}
    assert {result.code for result in results.values()} == {1}
    suite = ElementTree.fromstring(results["junit"].out)[0]
    assert [case.get("name") for case in suite] == list(GATE_IDS)
    assert "a<&>%" in suite[0].find("failure").get("message")
    assert int(suite.get("failures")) == len(suite.findall("*/failure")) == 3
    *annotations, _ = results["github"].out.splitlines()
    assert len(annotations) == 12
    assert annotations[0].startswith("::error title=cachectl explicit-ttl::fail: a<&>%25")


def test_traffic_of_any_language(sandbox, cachectl, tmp_path):
    (tmp_path / "cachectl.toml").write_text('[[families]]\npattern = "ghost:*"\nkind = "cache"')
    server = sandbox.redis(*HEALTHY)
    client, turns = server.client(), itertools.count()
    command = ("checklist", "-u", server.url, "--format", "json", "--max-load", 100)
    gates = ("stampede-protection", "penetration-defense", "evict-on-write")

    def careless():
        key = f"hot:{next(turns)}"
        client.mget(key, key)
        fill(client, [key, key, "edit:1"], ex=900)

    def careful():
        key = f"shared:{next(turns)}"
        client.mget(key, key)
        client.set(key, "null", ex=900)
        client.delete(f"shared:{next(turns) - 9}")

    for step, expected in (
        (CacheAside(client), ["unknown", "fail", "unknown"]),
        (careless, ["fail", "unknown", "fail"]),
        (careful, ["pass"] * 3),
    ):
        with Load(step, pause_s=0.005, least_steps=200):
            found = statuses(cachectl(*command, "--observe", 3, "-y"))
        assert [found[gate] for gate in gates] == expected


def test_the_outbox_fix_uses_the_real_key_and_a_wrong_template_is_noticed(
    server, postgres, cachectl, tmp_path, monkeypatch
):
    with psycopg.connect(postgres.dsn, autocommit=True) as db:
        db.execute("CREATE DATABASE outbox_fix")
    with psycopg.connect(dsn := postgres.dsn_for("outbox_fix")) as db:
        db.execute('CREATE TABLE "Orders" (order_no int PRIMARY KEY)')
    fill(server.client(), ["order:1", "order:1:prefs", "page:1"], ex=900)
    (tmp_path / "cachectl.toml").write_text("critical_tables = ['\"Orders\"']")

    def gate():
        options = ("--dsn", dsn, "--gate", "outbox-invalidation", "--format", "json")
        return cachectl("checklist", "-u", server.url, *options).json["gates"][0]

    assert shlex.split(gate()["fix"], comments=True) == []  # it would delete keys of unsure kind
    with (tmp_path / "cachectl.toml").open("a") as config:
        config.write('\n[[families]]\npattern = "order:*"\nkind = "cache"')
    fix = shlex.split(gate()["fix"])
    assert "order:{order_no}" in fix
    monkeypatch.setenv("PGPASSWORD", postgres.password)
    assert cachectl(*fix[1:], "--yes").code == 0
    assert "warn" not in [each["status"] for each in gate()["evidence"]]
    server.client().delete("order:1")
    assert "warn" in [each["status"] for each in gate()["evidence"]]
    warning = "the template 'order:{order_no}' matches no live key"
    again = cachectl(*fix[1:], "--yes")
    assert warning in again.words
    assert "CREATE" not in again.out
    assert warning in cachectl("follow", "status", "-u", server.url, "--dsn", dsn).words


def test_a_running_clients_own_errors_fail_a_gate(server, cachectl):
    command = ("checklist", "-u", server.url, "--gate", "graceful-failure")
    with Cache(server.url, publish_interval=0.05) as cache:
        cache.get_or_load("a:1", lambda: 1, ttl=60, family="a:*")
        wait_until(lambda: cachectl(*command, "--strict").code == 0, "a report")
        cache.get_or_load("a:2", object, ttl=60, family="a:*")
        wait_until(lambda: cachectl(*command).code == 1, "the next report")
        assert (
            "a:*: in running clients, 1 read had a value that cannot be stored"
            in cachectl(*command).words
        )


def test_a_live_exporter_is_telemetry(server, cachectl, tmp_path):
    exporter = spawn("hitrate", "-u", server.url, "--serve", 0, "--duration", 0.2, "--every", 0.3)
    (tmp_path / "cachectl.toml").write_text(
        f'metrics_url = "{exporter.stderr.readline().split()[1]}"'
    )
    command = ("checklist", "-u", server.url, "--gate", "keyspace-telemetry")
    try:
        assert cachectl(*command).code == 1
        with Load(lambda: server.client().get("a:1")):
            wait_until(lambda: cachectl(*command, "--strict").code == 0, "a sample")
    finally:
        exporter.terminate()
    finish(exporter)


def test_init_writes_a_config_that_loads_and_never_overwrites(server, cachectl, tmp_path):
    names = ["user:1", "user:1:prefs", "sess:1", 'q"\\[x\n:1', b"\xac\xed\x00\x05t\x00\x03a:1"]
    fill(server.client(), names)
    assert cachectl("init", "-u", server.url).code == 0
    path = tmp_path / "cachectl.toml"
    text = path.read_text()
    assert load_config(None, VOCABULARY).families == ()
    assert (cachectl("init", "-u", server.url).code, path.read_text()) == (2, text)
    settings = (
        "[",
        "pattern",
        "kind",
        "url",
        "critical",
        "bytes",
        "rule",
        "reason",
        "until",
        "gate",
    )
    path.write_text(
        "\n".join(line[2:] for line in text.splitlines() if line[2:].startswith(settings))
    )
    assert len(tomllib.loads(path.read_text())["families"]) == 5
    families = cachectl("audit", "-u", server.url, "--format", "json").json["keyspace"]["families"]
    assert [family["keys"] for family in families] == [1] * 5
    assert {family["pattern"] for family in families} == {
        f.pattern for f in load_config(None, VOCABULARY).families
    }


def test_size_from_numbers(cachectl):
    numbers = ("size", "--keys", "5M", "--key-bytes", 44, "--value-bytes", 512)
    assert all(size in cachectl(*numbers).out for size in ("3.02 GB", "5.10 GB"))
    grown = cachectl(*numbers, "--growth", "20x", "--format", "json").json
    assert (grown["maxmemory_bytes"], grown["shards"]) == (75_500_000_000, 4)
    assert cachectl("size", "--keys", 5).code == 2


def test_size_from_a_server(server, cachectl):
    assert cachectl("size", "-u", server.url).code == 3
    fill(server.client(), numbered("a:%d", 20_000), "v" * 500, ex=900)
    plan = cachectl("size", "-u", server.url, "--growth", "+100%", "--format", "json").json
    assert plan["maxmemory_bytes"] == pytest.approx(
        2 * server.client().info()["used_memory"], rel=0.1
    )
    assert plan["steps"][0]["step"] == "a:*"
