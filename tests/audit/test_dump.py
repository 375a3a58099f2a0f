"""`audit --rdb`."""

import functools
import os
import random
import shutil
import string
import time

import pytest

from cachectl.sandbox import dump as loading
from cachectl.sandbox import rdb
from cachectl.sandbox.binaries import REDIS_CHOICE
from cachectl.sandbox.processes import wait_until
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


def note(when, *items):
    """Of RediSearch, whose type is scdtype00. `when` is 1 before the keys and 2 after."""
    letters = string.ascii_uppercase + string.ascii_lowercase + string.digits + "-_"
    id = functools.reduce(lambda id, letter: id << 6 | letters.index(letter), "scdtype00", 0)
    return b"\xf7\x81%b\x02%c%b\0" % ((id << 10 | 2).to_bytes(8), when, b"".join(items))


@pytest.mark.parametrize("places", [(1,), (2,), (1, 2)])
def test_a_modules_notes_beside_plain_keys_are_passed_over(saved, cachectl, places):
    raw = saved.read_bytes()
    items = (b"\x02\x40\xff", b"\x05\x03\xf7\x81x", b"\x04" + bytes(8), b"\x05\xc1\x01\x01")
    before, after = (note(when, *items) * 2 if when in places else b"" for when in (1, 2))
    keys_at = raw.index(b"\xfe\x00\xfb")
    saved.write_bytes(raw[:keys_at] + before + raw[keys_at:-9] + after + b"\xff" + bytes(8))
    keyspace = cachectl("audit", "--rdb", saved, "--format", "json").json["keyspace"]
    assert (keyspace["keys"], keyspace["complete"]) == (2001, True)


def test_damaged_notes_are_copied_or_refused(tmp_path):
    rng, refused = random.Random(7), 0
    notes = note(1, b"\x02\x40\xff", b"\x05\xc3\x02\x09ab", b"\x04" + bytes(8))
    head, keys, end = b"REDIS0009\xfa\x01a\xc0\x01", b"\xfe\0\0\x01a\x01v", b"\xff" + bytes(8)
    path, copy = tmp_path / "dump.rdb", tmp_path / "copy.rdb"
    path.write_bytes(whole := head + notes + keys + notes + end)
    rdb.copy_without_module_notes(path, copy)
    assert copy.read_bytes() == head + keys + end
    for _ in range(1000):
        at, damaged = rng.randrange(9, len(whole)), bytearray(whole)
        damaged[at : at + rng.choice([0, 1, 1, 999])] = rng.randbytes(rng.choice([0, 1, 1]))
        path.write_bytes(damaged)
        copy.unlink(missing_ok=True)
        try:
            rdb.copy_without_module_notes(path, copy)
        except (ValueError, IndexError):
            refused += 1
    assert refused > 50


def test_a_dump_with_no_date_is_audited_as_of_the_files(cachectl, tmp_path):
    at_s = int(time.time()) - 86_400
    key = b"\xfc%b\0\x06page:1\x01v" % ((at_s + 600) * 1000).to_bytes(8, "little")
    (path := tmp_path / "old.rdb").write_bytes(b"REDIS0006\xfe\0" + key + b"\xff" + bytes(8))
    os.utime(path, (at_s, at_s))
    keyspace = cachectl("audit", "--rdb", path, "--format", "json").json["keyspace"]
    assert keyspace["families"][0]["ttl_seconds"]["max"] == 600
    assert "times count from the file's date" in keyspace["gaps"][0]


def test_no_part_of_an_append_only_file_passes_for_the_whole(server, cachectl, tmp_path):
    client = server.client()
    fill(client, numbered("page:%d", 10))
    client.config_set("appendonly", "yes")
    rewriting = ("aof_rewrite_in_progress", "aof_rewrite_scheduled")
    wait_until(lambda: not any(map(client.info().get, rewriting)), "the rewrite")
    client.config_set("appendfsync", "always")
    fill(client, numbered("later:%d", 600))
    files = [path for path in server.folder.rglob("*appendonly*") if path.is_file()]
    for path in files:
        done = cachectl("audit", "--rdb", path)
        assert (done.code, "append-only file" in done.words) == (2, True), path
    # Redis 6.2 keeps both parts in one file.
    preamble = b"REDIS0009\xfa\x0caof-preamble\xc0\x01\xfe\0\0\x01a\x01v\xff" + bytes(8)
    (path := tmp_path / "appendonly.aof").write_bytes(
        preamble + b"*3\r\n$3\r\nSET\r\n$1\r\nb\r\n$1\r\nv\r\n"
    )
    done = cachectl("audit", "--rdb", path)
    assert (bool(files), done.code, "only its start is a dump" in done.words) == (True, 2, True)


def test_one_too_large_and_other_mistakes(saved, cachectl, monkeypatch):
    monkeypatch.setattr(loading, "free_memory_bytes", lambda: 500_000)
    assert "too large for this machine" in cachectl("audit", "--rdb", saved).err
    assert "no traffic" in cachectl("audit", "--rdb", saved, "--observe", 1).err
    assert "No such file" in cachectl("audit", "--rdb", "gone.rdb").err
    assert "overwrite the dump" in cachectl("audit", "--rdb", saved, "-o", saved).err
    os.mkfifo("pipe")
    assert "not a file" in cachectl("audit", "--rdb", "pipe").err


def test_a_dump_is_a_gate_for_its_keys_and_says_what_it_cannot_show(saved, cachectl):
    done = cachectl("audit", "--rdb", saved, "--fail-on", "critical")
    assert (done.code != 3, "Most rules need the server" in done.words) == (True, True)
