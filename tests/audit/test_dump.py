"""`audit --rdb`."""

import os
import shutil
import time

import pytest

from cachectl.sandbox import dump as loading
from cachectl.sandbox.binaries import REDIS_CHOICE
from tests.support import by_pattern, fill, numbered


@pytest.fixture
def saved(server, tmp_path):
    client = server.client()
    fill(client, [*numbered("page:%d", 2000), "lock:1"], "private" * 30)
    client.save()
    return shutil.copy(server.folder / "dump.rdb", tmp_path / "my dump.rdb")


@pytest.mark.parametrize("product", ["redis-server", "valkey-server"])
def test_it_is_audited_as_it_was_saved(sandbox, cachectl, monkeypatch, product):
    monkeypatch.setenv(REDIS_CHOICE, product)
    server = sandbox.redis()
    client, file = server.client(), server.folder / "dump.rdb"
    fill(client, numbered("page:%d", 3000), pxat=int(time.time() + 600) * 1000)
    fill(client, numbered("brief:%d", 50), px=1500)
    client.set("lock:1", 1)
    server.client(db=2).set("cart:1", 1)
    client.save()
    saved_at, before = time.time(), (file.read_bytes(), file.stat().st_mtime_ns)
    server.kill()
    time.sleep(2)
    done = cachectl("audit", "--rdb", file, "--format", "json", "-u", "redis://cache.invalid:6380")
    report, families = done.json, by_pattern(done.json["keyspace"]["families"])
    assert (families["brief:*"]["keys"], families["brief:*"]["ttl_seconds"]["max"] < 3) == (
        50,
        True,
    )
    assert families["page:*"]["ttl_seconds"]["p50"] == pytest.approx(600, abs=3)
    assert time.mktime(
        time.strptime(report["taken_at"][:19], "%Y-%m-%dT%H:%M:%S")
    ) - time.timezone == pytest.approx(saved_at, abs=2)
    assert {each["rule"] for each in report["findings"]} == {"expiry-cliff", "lock-without-ttl"}
    assert all("cache.invalid:6380" in each["fix"] for each in report["findings"])
    assert {"no-maxmemory", "open-access", "slow-commands"} <= {
        e["rule"] for e in report["unchecked"]
    }
    assert (report["server"]["other_databases"], "redis.sock" in done.words) == ({"2": 1}, False)
    assert (file.read_bytes(), file.stat().st_mtime_ns) == before
    assert "cart:*" in cachectl("audit", "--rdb", file, "-n", 2).out


# A header, and then a key of a module's type: its id spells ReJSON-RL.
MODULE = b"REDIS0009\xfe\x00\x07\x01k\x81\x45\xe2\x52\x38\xdf\x91\x2c\x03"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda raw: raw[: len(raw) // 2], "is cut short"),
        (lambda raw: raw[:-4], "is cut short"),
        (lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), "checksum is wrong"),
        (lambda raw: b"REDIS0099" + raw[9:], "format 99"),
        (lambda raw: b"\x1f\x8b" + raw, "unpack it first"),
        (lambda raw: b"", "is not a Redis or Valkey dump"),
        (lambda raw: MODULE, "module type ReJSON-RL"),
    ],
    ids=["half", "end", "checksum", "newer", "gzip", "empty", "module"],
)
def test_a_bad_file_is_refused(saved, cachectl, change, said):
    saved.write_bytes(raw := change(saved.read_bytes()))
    done = cachectl("audit", "--rdb", saved)
    assert (done.code, done.out, said in done.words) == (2, "", True), done.err
    assert ("private" * 2 not in done.err, saved.read_bytes()) == (True, raw)


def test_one_too_large_and_other_mistakes(saved, cachectl, monkeypatch):
    monkeypatch.setattr(loading, "free_memory_bytes", lambda: 500_000)
    assert "too large for this machine" in cachectl("audit", "--rdb", saved).err
    assert "no traffic" in cachectl("audit", "--rdb", saved, "--observe", 1).err
    assert "No such file" in cachectl("audit", "--rdb", "gone.rdb").err
    assert "overwrite the dump" in cachectl("audit", "--rdb", saved, "-o", saved).err
    os.mkfifo("pipe")
    assert "not a file" in cachectl("audit", "--rdb", "pipe").err
