import datetime

import pytest

from cachectl.cli.invocation import VOCABULARY
from cachectl.config import Config, DeclaredFamily, Waiver
from cachectl.config.file import load_config
from tests.support import fill, numbered

CLEAN = """\
[[families]]
pattern = "cart:*"
kind = "state"

[thresholds.big-key]
bytes = "2mb"

[[waivers]]
rule = "missing-ttl"
family = "a:*"
reason = "rebuilt nightly"
until = 2999-01-31
"""
WAIVER = '[[waivers]]\nrule = "big-key"\nreason = "r"\nuntil = 2999-01-01\n'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("2999-01-31", '"2999-01-31"'),
        CLEAN.replace("2999-01-31", "2999-01-31T09:00:00"),
        CLEAN.replace('kind = "state"', 'Kind = "State"').replace("missing-ttl", "MISSING_TTL"),
        CLEAN.replace('"2mb"', "2097152").replace("big-key", "big_key"),
    ],
)
def test_the_file_as_people_save_it(tmp_path, saved):
    (tmp_path / "cachectl.toml").write_bytes(saved.encode())
    config = load_config(None, VOCABULARY)
    assert config.families == (DeclaredFamily("cart:*", "state"),)
    assert config.thresholds["big-key"] == {"bytes": 2 << 20}
    assert config.waivers == (
        Waiver("missing-ttl", "rebuilt nightly", datetime.date(2999, 1, 31), "a:*"),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[waiver]]", "unknown key 'waiver' Did you mean 'waivers'?"),
        (
            WAIVER.replace("big-key", "big-keys"),
            "no. 1: there is no rule 'big-keys' Did you mean 'big-key'?",
        ),
        (WAIVER + WAIVER.replace('reason = "r"', ""), "no. 2: 'reason' is missing"),
        (WAIVER.replace('"r"', '" "'), "not empty"),
        (WAIVER.replace("2999-01-01", '"01/02/2999"'), "'01/02/2999' is not a date"),
        (WAIVER.replace("[[waivers]]", "[waivers]"), "Start each one with [[waivers]]"),
        ("[thresholds.big-key]\nbyte = 5", "Did you mean 'bytes'?"),
        ('[thresholds.big-key]\nbytes = "lots"', "big-key: bytes: 'lots' is not a size"),
        ('[[families]]\npattern = "a"\nkind = "cash"', "Did you mean 'cache'?"),
        ('url = "a"\nURL = "b"', "the same key"),
        ('[[waivers]]\ngate = "ttl-jiter"', "no gate 'ttl-jiter' Did you mean 'ttl-jitter'?"),
        ('[[waivers]]\nreason = "r"', "either a 'rule' or a 'gate'"),
        ('[[attestations]]\ngate = "ttl-jitter"\nuntil = 2999-01-01', "'reason' is missing"),
        ("critical_tables = [1]", "list of names"),
        ('metrics_url = "file:///x"', "must start with http"),
        ("url = 5", "'url' must be text"),
        ("version = 2", "Upgrade cachectl"),
        ("\n\nurl = ", "not valid TOML"),
        ("a = " + "[" * 5000, "nests too deeply"),
        ("#" * 2_000_000, "larger than 1 MiB"),
        ("url = 'é'".encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_broken_file_names_the_place(cachectl, tmp_path, text, message):
    (tmp_path / "cachectl.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    result = cachectl("explain")
    assert (result.code, result.out) == (2, "")
    assert "cachectl.toml" in result.err
    assert message in result.words


def test_the_search_goes_up_to_the_repository_root(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.cachectl]\nurl = "redis://outer"')
    inner = tmp_path / "a/b"
    inner.mkdir(parents=True)
    (inner / "pyproject.toml").write_text('[project]\ndependencies = ["cachectl-redis"]')
    monkeypatch.chdir(inner)
    assert load_config(None, VOCABULARY).url == "redis://outer"
    (tmp_path / "a/.git").mkdir()
    assert load_config(None, VOCABULARY) == Config()


def test_a_named_file_must_exist(cachectl):
    result = cachectl("explain", "--config", "absent.toml")
    assert result.code == 2
    assert "cannot read absent.toml" in result.err


def test_waivers_and_families_reach_the_audit(sandbox, cachectl, tmp_path):
    server = sandbox.redis("maxmemory 99mb", "maxmemory-policy volatile-lru")
    fill(server.client(), numbered("a:%d", 20) + numbered("cart:%d", 20))
    assert cachectl("audit", "-u", server.url, "--fail-on", "warning").code == 1
    (tmp_path / "cachectl.toml").write_text(CLEAN + WAIVER)
    result = cachectl("audit", "-u", server.url, "--fail-on", "warning")
    assert result.code == 0
    assert "missing-ttl a:* hides 1 2999-01-31 rebuilt nightly big-key unused" in result.words
