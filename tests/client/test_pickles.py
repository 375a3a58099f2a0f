"""PickleCodec, and compression."""

import os
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.client import CacheUsageError, PickleCodec
from cachectl.protocol.entries import FREE, MAGIC, VALUE, Entry, pack, parse
from cachectl.values import read
from tests.client.support import Address, Origin, never, start


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_it_takes_what_json_cannot(anywhere):
    value = {Address: [Address("Oslo"), range(3), 1j]}
    for loader in (lambda: value, never):
        assert anywhere(codec=PickleCodec("secret")).get_or_load("k", loader, 900) == value


@pytest.mark.parametrize(
    "forge",
    [
        pickle.dumps,
        PickleCodec("another secret").encode,
        lambda trap: PickleCodec("secret").encode(1)[:36] + pickle.dumps(trap),
    ],
)
def test_it_loads_nothing_that_it_did_not_sign(open_cache, admin, forge):
    admin.set("k", pack(Entry(VALUE, FREE, 0, bytes(8), forge(Trap()), 0), 0))
    cache = open_cache(codec=PickleCodec(b"secret"))
    assert [cache.get_or_load("k", load, 900) for load in (Origin(), never)] == ["old"] * 2
    assert (Path("sprung").exists(), cache.stats().total.not_stored) == (False, {"unreadable": 1})


def test_what_cannot_be_pickled_is_returned(open_sync, caplog):
    assert open_sync(codec=PickleCodec("secret")).get_or_load("k", lambda: lambda: 7, 9)() == 7
    assert "unstorable" in caplog.text


@pytest.mark.parametrize("secret", ["", None, 7])
def test_it_needs_a_secret(secret):
    with pytest.raises(CacheUsageError, match="needs a secret"):
        PickleCodec(secret)


@pytest.mark.parametrize("codec", [None, PickleCodec("secret")])
def test_a_large_entry_is_compressed_for_any_reader(open_cache, admin, codec):
    rows = [{"id": n, "name": "Ada Lovelace"} for n in range(1000)]
    cache = open_cache(codec=codec, compress_over=4096)
    cache.get_or_load("large", lambda: rows, 900, tags=["t"])
    cache.get_or_load("small", lambda: rows[:9], 900)
    assert admin.strlen("large") < 5000
    assert (admin.get("large")[3], admin.get("small")[3]) == (3, 2)
    assert open_cache(codec=codec).get_or_load("large", never, 900) == rows
    assert read(admin.get("large")).data == rows


def test_it_can_be_refreshed_and_evicted_by_tag(anywhere):
    cache, origin = anywhere(compress_over=10, local_ttl=0, beta=1e7), Origin("a" * 999, held=True)
    loading = start(cache.get_or_load, "k", origin, 9, tags=["t"])
    origin.await_load()
    origin.release()
    loading.result()
    origin.value = "b" * 999
    while cache.get_or_load("k", origin, 9, tags=["t"]) != origin.value:
        pass
    cache.invalidate_tags("t")
    assert (cache.get_or_load("k", int, 9), cache.stats().total.misses) == (0, 2)


@given(st.binary(), st.binary(), st.integers(0, 20))
def test_compression_changes_nothing(payload, repairs, over):
    entry = Entry(VALUE, FREE, 0, bytes(8), payload * 9, 1, repairs=repairs)
    raw = pack(entry, 0, over)
    assert parse(raw, 1000) == entry
    assert raw[3] == 2 or parse(raw[:-1], 1000) is None


@given(st.binary(max_size=80))
def test_any_bytes_of_that_version_are_declined(tail):
    assert parse(MAGIC + b"\3V-" + tail, 1000) is None
