"""Entries, codecs and bad input."""

import datetime
import decimal
import functools
import http
import math
from typing import Any

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.client import Cache, CacheUsageError, EncodeError
from cachectl.protocol.entries import FREE, MAGIC, NOT_FOUND, VALUE, Entry, pack, parse
from tests.client.support import Address, never


@given(
    kind=st.sampled_from([VALUE, NOT_FOUND]),
    load_us=st.integers(0, 2**32 - 1),
    grace_ms=st.integers(0, 2**32 - 1),
    token=st.binary(min_size=8, max_size=8),
    payload=st.binary(),
    pttl_ms=st.integers(0, 2**40),
    rest=st.tuples(st.binary(min_size=12, max_size=12), st.binary()),
)
def test_an_entry_survives_the_round_trip(kind, load_us, grace_ms, token, payload, pttl_ms, rest):
    entry = Entry(kind, FREE, load_us / 1e6, token, payload, (pttl_ms - grace_ms) / 1000, *rest)
    raw = pack(entry, grace_ms / 1000)
    assert parse(raw, pttl_ms) == entry
    assert parse(raw, -1).fresh_s == math.inf


@given(st.sampled_from([b"", MAGIC, MAGIC + b"\1V-", MAGIC + b"\2V-"]), st.binary(max_size=60))
def test_any_bytes_parse_or_are_declined(head, tail):
    raw = head + tail
    entry = parse(raw, 1000)
    assert entry is None or (raw.startswith(MAGIC) and raw.endswith(entry.payload))


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (object(), "object cannot be encoded"),
        (Address("Oslo"), "Address would come back as dict"),
        ({"at": [range(3)]}, "does not know range"),
    ],
)
def test_a_value_that_would_change_is_refused(open_sync, value, complaint):
    cache = open_sync(strict=True)
    with pytest.raises(EncodeError, match=complaint):
        cache.get_or_load("k", lambda: value, 300)
    assert cache.get_or_load("k", lambda: (1, "a row"), 300) == (1, "a row")


def test_the_type_comes_from_the_loader_or_the_call(open_sync):
    cache, price = open_sync(strict=True), {7: decimal.Decimal("1.10")}

    def load(city) -> Address | None:
        return Address(city)

    for _ in range(2):
        assert cache.get_or_load("a", functools.partial(load, "Oslo"), 300) == Address("Oslo")
        assert cache.get_or_load("b", lambda: price, 300, type=dict[int, decimal.Decimal]) == price
    with pytest.raises(EncodeError, match="cannot be decoded"):
        cache.get_or_load("c", lambda: Address("Oslo"), 300, type=int)


def test_the_codec_is_pluggable(open_sync, admin):
    class MessagePack:
        encode = staticmethod(msgspec.msgpack.encode)

        def decoder(self, type: Any):
            return msgspec.msgpack.Decoder(type).decode

    cache = open_sync(codec=MessagePack())
    assert cache.get_or_load("k", lambda: b"\x00", 300) == b"\x00"
    assert admin.get("k")[50:] == b"\xc4\x01\x00"
    with cache.clone(local_ttl=0) as copy:
        assert copy.get_or_load("k", never, 300) == b"\x00"
        assert copy.settings == cache.settings.changed({"local_ttl": 0})


@pytest.mark.parametrize("ttl", [0, -1, math.nan, math.inf, None, "300", datetime.timedelta()])
def test_a_bad_ttl_is_refused_even_on_a_hit(open_sync, ttl):
    cache = open_sync(local_ttl=60)
    cache.get_or_load("cached", lambda: 1, datetime.timedelta(minutes=5))
    for key in ("cached", "missing"):
        with pytest.raises(CacheUsageError, match="ttl must be"):
            cache.get_or_load(key, never, ttl)


async def asynchronous(): ...


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda cache: cache.get_or_load(7, never, 1), "must be a str, not int"),
        (lambda cache: cache.get_or_load([], never, 1), "must be a str, not list"),
        (lambda cache: cache.get_or_load("", never, 1), "must not be empty"),
        (lambda cache: cache.get_or_load("\ud800", never, 1), "valid Unicode"),
        (lambda cache: cache.get_or_load("k", "a value", 1), "must be a function"),
        (lambda cache: cache.get_or_load("k", asynchronous, 1), "Use AsyncCache"),
        (lambda cache: cache.get_or_load_many("abc", never, 1), "not one string"),
        (lambda cache: cache.invalidate("k", again_after=-1), "again_after must be"),
        (lambda cache: cache.clone(local_tll=1), "Did you mean 'local_ttl'"),
        (lambda cache: cache.clone(jitter=15), "jitter must be at most 1"),
        (lambda cache: cache.clone(jitter_mode="both"), "'add' or 'centre'"),
        (lambda cache: cache.clone(max_connections=0), "must be above 0"),
        (lambda cache: cache.clone(lock="no"), "True or False"),
        (lambda cache: cache.clone(codec=msgspec.json), "a codec needs"),
        (lambda cache: Cache("localhost:1"), "has no scheme"),
        (lambda cache: Cache(None), "expected a Redis URL"),
    ],
)
def test_bad_input_names_its_cause(open_sync, call, complaint):
    with pytest.raises(CacheUsageError, match=complaint):
        call(open_sync())


def test_a_fixed_offset_keeps_its_name(open_sync):
    zone = datetime.timezone(datetime.timedelta(hours=1), "CET")
    times = [datetime.datetime(2026, 1, 1, tzinfo=zone), datetime.time(9, tzinfo=zone)]
    for load in (lambda: times, never):
        assert repr(open_sync().get_or_load("k", load, 900)) == repr(times)


def test_a_value_whose_check_fails_is_returned(open_sync):
    class Nameless(datetime.tzinfo):  # its `tzname` raises
        def utcoffset(self, _):
            return datetime.timedelta(0)

    value, cache = [datetime.time(9, tzinfo=Nameless())], open_sync()
    assert cache.get_or_load("k", lambda: value, 900) is value
    assert cache.stats().total.not_stored == {"unstorable": 1}


def test_keys_that_are_text_stay_text_whatever_the_annotation(open_sync):
    for load in (lambda: {"GET": 1}, never):
        found = open_sync().get_or_load("k", load, 900, type=dict[http.HTTPMethod, int])
        assert [*map(type, found)] == [str]
