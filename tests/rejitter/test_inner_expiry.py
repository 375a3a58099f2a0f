"""Cliffs of values that hold their own expiry, through `audit` and the fix that it prints."""

import contextlib
import json
import os
import shlex
import struct
import subprocess
import time
from pathlib import Path

import pytest

from cachectl.keyspace import inner_expiry
from cachectl.keyspace.survey import SurveyOptions, survey
from cachectl.protocol.address import parse_url
from cachectl.servers.topology import connect
from tests.grants import limited_url
from tests.rejitter.test_command import deadlines, peak
from tests.support import cluster_client, fill, numbered
from tests.values.make_samples import NODE_MODULES

PROGRAMS = Path(__file__).parent / "programs"
NAMES = numbered("product:%d", 1500)


def keyv(at_ms):
    return json.dumps({"value": {"price": 1}, "expires": at_ms})


def rails(at_ms):
    return struct.pack("<2sBdi", b"\0\x11", 2, at_ms / 1000, -1) + b"<p>"


def in_an_hour():
    return (int(time.time()) + 3600) * 1000


def cliffs(cachectl, url):
    report = cachectl("audit", "-u", url, "--format", "json", "--max-load", 100).json
    return [each for each in report["findings"] if each["rule"] == "expiry-cliff"]


def paste(cachectl, finding):
    done = cachectl(*shlex.split(finding["fix"])[1:], "-y", "--format", "json", "--max-load", 100)
    assert done.code == 0, done.err
    return done.json


@pytest.mark.parametrize("lag", ["none", "five minutes", "spread"])
@pytest.mark.parametrize("value", [keyv, rails])
def test_the_fix_moves_every_key_before_the_time_in_its_value(server, cachectl, value, lag):
    client, at_ms = server.client(), in_an_hour()
    pipe = client.pipeline(transaction=False)
    for number, name in enumerate(NAMES):
        lag_ms = {"none": 0, "five minutes": 300_000, "spread": number * 400}[lag]
        pipe.set(name, value(at_ms), pxat=at_ms + lag_ms)
    pipe.execute()
    (finding,) = cliffs(cachectl, server.url)
    assert finding["evidence"]["keys"] > 1400
    assert 3500 < finding["evidence"]["in_seconds"] <= 3600
    result = paste(cachectl, finding)
    real_ms = [min(ms, at_ms) for ms in deadlines(client, NAMES)]
    assert result["peak_per_second"] == {"before": 1500, "after": peak(real_ms)}
    assert peak(real_ms) < 50
    assert (cliffs(cachectl, server.url), paste(cachectl, finding)["changed"]) == ([], 0)


@pytest.mark.parametrize("direction", [(), ("--direction", "later"), ("--direction", "both")])
def test_later_is_refused(cluster, cachectl, direction):
    client, at_ms = cluster_client(cluster), in_an_hour()
    fill(client, NAMES[:10], keyv(at_ms), pxat=at_ms)
    fill(client, numbered("page:%d", 10), pxat=at_ms)
    done = cachectl("rejitter", "*", "-u", cluster.url, "-y", *direction)
    assert (
        done.code,
        "product:* (Keyv entry)" in done.words,
        "--direction earlier" in done.words,
    ) == (2, True, True)
    assert max(map(client.pttl, ["page:1", *NAMES[:10]])) <= 3_600_000
    assert cachectl("rejitter", "*", "--except", "product:*", "-u", cluster.url, "-y").code == 0


def test_values_that_cannot_be_looked_at_are_no_all_clear(server, cachectl):
    client, at_ms = server.client(), in_an_hour()
    fill(client, NAMES[:100], keyv(at_ms), pxat=at_ms)
    url = limited_url(server, "audit")
    (family,) = cachectl("audit", "-u", url, "--format", "json").json["keyspace"]["families"]
    assert family["inner_expiry"] == "Keyv entry"
    client.execute_command("ACL", "SETUSER", "few", "-getrange")
    unchecked = cachectl("audit", "-u", url, "--format", "json").json["unchecked"]
    assert any(e["rule"] == "expiry-cliff" and "GETRANGE" in e["reason"] for e in unchecked)


def test_a_long_value_is_a_doubt_only_if_it_starts_like_an_envelope(server, cachectl):
    text = "x" * (1 << 20)
    fill(server.client(), numbered("page:%d", 20), f"<p>{text}", ex=900)

    def doubts():
        report = cachectl("audit", "-u", server.url, "--format", "json").json
        return [each["reason"] for each in report["unchecked"] if each["rule"] == "expiry-cliff"]

    assert doubts() == []
    fill(server.client(), NAMES[:20], json.dumps({"value": text, "expires": in_an_hour()}), ex=900)
    assert ["over 1" in reason for reason in doubts()] == [True]


def test_values_that_are_slow_to_parse_make_the_sample_smaller(server, cachectl, monkeypatch):
    at_ms = in_an_hour()
    fill(server.client(), NAMES, keyv(at_ms), pxat=at_ms)
    monkeypatch.setattr(inner_expiry, "_CPU_S_OF_A_FAMILY", -1)
    with connect(parse_url(server.url)) as deployment:
        (stats,) = survey(deployment, SurveyOptions(None, 1), lambda *_: None).families
    assert (stats.inner_expiry.sampled, stats.inner_expiry.inner_ms) == (1, (at_ms,))


@pytest.mark.system
def test_real_rails_and_keyv_still_hit_after_the_old_deadline(sandbox, cachectl, tmp_path):
    """Each has a server with the fix, and one whose TTLs were only made longer."""
    (tmp_path / "cachectl.toml").write_text("[thresholds.expiry-cliff]\nkeys_per_second = 100")
    programs = [("ruby", "rails.rb"), ("ruby", "rails.rb", "10"), ("node", "keyv.cjs")]
    servers = [(sandbox.redis(), sandbox.redis()) for _ in programs]
    at_s, env = int(time.time()) + 35.2, os.environ | NODE_MODULES
    with contextlib.ExitStack() as stack:

        def start(server, runner, name, *more):
            command = [runner, PROGRAMS / name, server.url, str(at_s), *more]
            return stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=env))

        running = [
            [start(s, *program) for s in pair]
            for program, pair in zip(programs, servers, strict=True)
        ]
        for (fixed, longer), processes in zip(servers, running, strict=True):
            assert [each.stdout.readline() for each in processes] == [b"written\n"] * 2
            paste(cachectl, *cliffs(cachectl, fixed.url))
            client = longer.client()
            for number, key in enumerate(client.keys()):
                client.pexpireat(key, int(at_s + 60 + number) * 1000)
            assert len(cliffs(cachectl, longer.url)) == 1
        hits = [[int(each.stdout.read()) for each in processes] for processes in running]
    assert [(fixed > 200, longer) for fixed, longer in hits] == [(True, 0)] * 3, hits
