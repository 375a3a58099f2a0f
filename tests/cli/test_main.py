import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import redis

from cachectl.cli.rules import every_rule
from cachectl.sandbox.processes import wait_until
from tests.support import finish, is_running, spawn


@pytest.mark.parametrize("arguments", [["--help"], ["audit", "--help"]])
def test_help_loads_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "cachectl", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"redis", "hiredis", "numpy", "rich", "psycopg"}
    assert "Examples:" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adit"], "Did you mean 'audit'?"),
        (["audit", "--max-load", "0"], "more than zero"),
        (["audit", "--max-load", "150"], "at most 100"),
        (["audit", "--sample", "few"], "'few' is not a whole number"),
        (["audit", "--format", "xml"], "'xml' is not one of"),
        (["explain", "-o", "no/such/folder.txt"], "cannot write"),
        (["explain", "big-keys"], "Did you mean 'big-key'?"),
    ],
)
def test_wrong_usage_exits_2(cachectl, arguments, message):
    result = cachectl(*arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_a_crash_exits_3_without_a_traceback(cachectl, monkeypatch):
    monkeypatch.delenv("CACHECTL_TRACEBACK")
    monkeypatch.setattr("cachectl.cli.rules.every_rule", lambda: 1 / 0)
    result = cachectl("explain")
    assert result.code == 3
    assert "unexpected ZeroDivisionError" in result.err


def test_explain_and_output(cachectl, tmp_path):
    assert "keys_per_second 500" in cachectl("explain", "Expiry-Cliff").words
    assert cachectl("explain", "--format", "JSON", "-o", "rules.json").out == ""
    rules = json.loads((tmp_path / "rules.json").read_text())["rules"]
    assert [each["rule"] for each in rules] == list(every_rule())


@pytest.mark.parametrize(
    "words",
    ["explain", "--help", "audit --help", "completion bash", "audit", "checklist", "bloom list"],
)
def test_a_closed_pipe_ends_every_command_quietly(server, words):
    read_end, write_end = os.pipe()
    os.close(read_end)
    env = os.environ | {"REDIS_URL": server.url}
    result = finish(spawn(*words.split(), stdout=write_end, env=env))
    assert (result.code, result.err) == (141, "")


@pytest.mark.parametrize("words", ["--help", "explain"])
def test_a_full_disk_is_no_bug(words):
    with Path("/dev/full").open("w") as full:
        result = finish(spawn(words, stdout=full))
    assert (result.code, result.err) == (3, "cachectl: cannot write: No space left on device\n")


@pytest.mark.parametrize("words", ["explain -o", "init -o", "explain --config", "audit --compare"])
def test_too_long_a_file_name(cachectl, words):
    result = cachectl(*words.split(), "x" * 300)
    assert (result.code, "name too long" in result.err) == (2, True)


def test_the_demo_tells_its_story_and_keeps_its_server_until_ctrl_c():
    process = spawn("demo", "--keep", env=os.environ | {"REDIS_URL": "not a url"})
    shown = ""
    while not (export := re.search(r"export REDIS_URL=(\S+)\n", shown)):
        shown += process.stdout.readline() or pytest.fail(process.stderr.read())
    story = [
        "CRITICAL expiry-cliff",
        "holds database rows",
        "1 of 500 entries",
        "Failed: ",
        "Changed ",
    ]
    story.append("Passed under --strict: 12 pass.")
    assert [shown.index(part) for part in story] == sorted(shown.index(part) for part in story)
    pid = redis.Redis.from_url(export[1]).info()["process_id"]
    process.send_signal(signal.SIGINT)
    assert finish(process).code in (0, 130)
    wait_until(lambda: not is_running(pid), "the server to end")
