"""The README's examples and the documented grants, run as written."""

import re
import shlex
import subprocess
import sys

import psycopg
import pytest

from cachectl.cli.main import cli
from tests.audit.snapshots import snapshot
from tests.grants import known_to, limited_url
from tests.support import ROOT, fill, numbered, version
from tests.web import serving


def block(page, language, containing):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return next(each for each in blocks if containing in each)


def test_the_readmes_commands_and_program(server, postgres, cachectl, monkeypatch):
    with psycopg.connect(postgres.dsn, autocommit=True) as db:
        db.execute("CREATE DATABASE readme")
    with psycopg.connect(postgres.dsn_for("readme")) as db:
        db.execute((ROOT / "cachectl/demo/schema.sql").read_bytes())
    monkeypatch.setenv("REDIS_URL", server.url)
    monkeypatch.setenv("DATABASE_URL", postgres.dsn_for("readme"))
    fill(server.client(), numbered("product:%d", 100), ex=900)
    codes, lines = {}, re.findall(r"\| `cachectl (.*)` \|", (ROOT / "README.md").read_text())
    with serving(lambda _: (200, {}, b"")) as site:
        for line in lines:
            words = shlex.split(line.replace("https://shop.example", site.url).replace("3s", "0.3"))
            # These two need traffic and a saved file, so only their words are checked.
            last = {"edge": [], "cold-start": ["--help"], "warm": ["--help"]}.get(
                words[0], ["--yes"]
            )
            codes[words[0]] = cachectl(*words, *last).code
    # It lists them as --help does.
    assert [name for name in cli.list_commands(None) if name in codes] == list(codes)
    assert len(codes) == 14
    # This server has no memory limit, and no follower runs.
    assert codes == dict.fromkeys(codes, 0) | {"checklist": 1}
    subprocess.run([sys.executable, "-c", block("README.md", "python", "Cache")], check=True)


def test_the_example_rule():
    module = {}
    exec(block("docs/architecture.md", "python", "RULE"), module)
    rule, subject = module["RULE"], snapshot()
    (finding,) = rule.check_node(subject.nodes[0], subject, rule.limits({}))
    assert finding.message == "200 clients."


def test_the_example_config(cachectl, tmp_path):
    (tmp_path / "cachectl.toml").write_text(block("docs/config.md", "toml", "waivers"))
    assert cachectl("explain").code == 0


def test_the_example_user_has_the_listed_rules(server):
    words = shlex.split(block("docs/access.md", "sh", "SETUSER").replace("\\\n", ""))
    client = server.client()
    client.execute_command(*known_to(client, [*words[1:], "resetchannels"]))
    limited_url(server, "audit")
    users = [client.acl_getuser(name) for name in ("auditor", "few")]
    assert len({(*sorted(user["commands"]), *user["keys"]) for user in users}) == 1


@pytest.mark.parametrize(
    "words",
    [
        ["audit", "--sample", 50],
        ["rejitter", "a:*", "--set-missing", "1h", "--include-unknown", "-y"],
        ["hitrate", "--duration", 0.2, "-y"],
        ["top", "--duration", 0.2, "-y"],
        ["size", "--observe", 1, "-y"],
        ["stampede-test", "--scenario", "race", "--strategy", "full", "--processes", 2],
    ],
    ids=lambda words: words[0],
)
def test_the_documented_grants_are_enough(server, cachectl, words):
    client = server.client()
    fill(client, numbered("a:%d", 100), ex=50)
    client.set("a:lasting", 1)
    row = "size --observe" if words[0] == "size" else words[0]
    client.config_set("maxmemory", client.info()["used_memory"] + 3_000_000)
    client.config_set("maxmemory-policy", "allkeys-lru")
    login = ("-u", limited_url(server, row), "--format", "json")
    result = cachectl(*words, *login)
    assert result.code == 0, result.err
    if words[0] == "rejitter":
        assert (
            cachectl("rejitter", "--undo", result.json["journal"], "-y", *login).json["changed"]
            > 90
        )
    # rejitter tries CLIENT NO-TOUCH, which cannot be granted before the server has it.
    expected = ["client"] * (words[0] == "rejitter" and version(client) < (7, 0))
    assert [entry["object"] for entry in client.acl_log()] == expected
