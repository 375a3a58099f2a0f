import base64
import datetime as dt
import gzip
import json
import pickle
import random
import sys
import zlib
import zoneinfo
from decimal import Decimal

import cramjam
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.values import Members, Opaque, envelope, pickles, read
from tests.values.samples import STRINGS

WITH_AN_EXPIRY = ("rails", "symfony", "keyv:", "keyv.", "keyv-twice", "keyv-brotli", "keyv-gzip")


def test_every_sample_is_read_and_the_right_ones_hold_an_expiry():
    readings = {key: read(raw) for key, raw in STRINGS.items()}
    assert {key: each.problem for key, each in readings.items() if each.problem} == {}
    expiries = {key: each.expires_at_s for key, each in readings.items() if each.expires_at_s}
    assert set(expiries) == {key for key in STRINGS if key.startswith(WITH_AN_EXPIRY)}
    assert max(expiries.values()) - min(expiries.values()) < 60  # all were written for an hour
    assert readings["rails-model-compressed:2"].format == "Rails entry > zlib > Marshal"
    versioned = ("rails-model-versioned:1", "rails-7.1-model:1")
    assert {readings[key].version for key in versioned} == {"20260301120000123456"}


def test_the_envelope_alone_has_the_same_expiry_and_version():
    for key, raw in STRINGS.items():
        whole = read(raw)
        for each in (raw, gzip.compress(raw)):
            outer = envelope(each)
            found = (outer.expires_at_s, outer.version) if outer else (None, None)
            assert found == (whole.expires_at_s, whole.version), key


def test_a_value_that_can_hold_no_expiry_is_not_parsed_for_one(monkeypatch):
    monkeypatch.delattr(pickles, "_Machine")
    raw = pickle.dumps({"id": 1})
    assert [envelope(raw), envelope(zlib.compress(raw)), envelope(b"")] == [None] * 3


DATA = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.text()
    | st.floats(allow_nan=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)
ZONES = st.sampled_from([None, dt.UTC, zoneinfo.ZoneInfo("Asia/Kolkata")])
TYPED = st.one_of(
    st.binary(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.times(),
    st.datetimes(timezones=ZONES),
    st.timedeltas(),
)
WRAPPINGS = st.lists(
    st.sampled_from(
        [zlib.compress, gzip.compress, base64.b64encode]
        + [each.compress for each in (cramjam.zstd, cramjam.lz4, cramjam.snappy, cramjam.bzip2)]
    ),
    max_size=3,
).filter(lambda chosen: chosen.count(base64.b64encode) < 2)


@given(DATA, TYPED, st.integers(0, 5), WRAPPINGS)
def test_a_pickle_comes_back_from_any_wrapping(data, typed, protocol, wrappings):
    value = {"data": data, "again": data, "typed": typed}
    raw = pickle.dumps(value, protocol)
    for wrap in wrappings:
        raw = bytes(wrap(raw))
    assert read(raw).data == value


@given(DATA)
def test_messagepack_comes_back(data):
    assert read(msgspec.msgpack.encode({"data": data})).data == {"data": data}


def test_damage_to_a_sample_never_raises():
    rng, unread = random.Random(27), 0
    inner = {source for raw in STRINGS.values() for source in read(raw).sources}
    for raw in sorted(each for each in inner if isinstance(each, bytes)):
        for _ in range(40):
            at, damaged = rng.randrange(len(raw)), bytearray(raw)
            damaged[at : at + rng.choice([0, 1, 1, 4, 9999])] = rng.randbytes(rng.choice([0, 1, 1]))
            unread += bool(read(bytes(damaged)).problem)
            envelope(bytes(damaged))
    assert unread > 1000


class Trap:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_nothing_is_run_or_imported(tmp_path):
    raw = pickle.dumps({"id": 1, "trap": Trap(open, (str(tmp_path / "made"), "w"))})
    assert read(raw).data == {"id": 1, "trap": Opaque("a Python object")}
    assert read(b"cthis\ns\np0\n.").problem == "a Python object"
    assert ((tmp_path / "made").exists(), "this" in sys.modules) == (False, False)


def doubled(times):
    value = ["x"]
    for _ in range(times):
        value = [value, value]
    return value


def wrapped(raw, times):
    return wrapped(zlib.compress(raw), times - 1) if times else raw


@pytest.mark.parametrize(
    ("raw", "said"),
    [
        (zlib.compress(bytes(9 << 20)), "unpacks to over 8"),
        (bytes(cramjam.zstd.compress(bytes(9 << 20))), "unpacks to over 8"),
        (wrapped(b"x", 20), "wrapped over 8 times"),
        (pickle.dumps(doubled(60)), "items"),
        (pickle.dumps(["x" * 100_000] * 1000), "items"),
        (b"\x04\x08" + b"[\x06" * 5000 + b"0", "nested over 100"),
        (b"a:1:{i:0;" * 5000, "nested over 100"),
        (b"\0\0\0\x02" + b"\x14\x01\x06\0" * 5000, "nested over 100"),
        (b"\x04\x08[\x04\xff\xff\xff\x3f0", "starts like Marshal"),
        (pickle.dumps(1 << 100_000), "a very long number"),
        (b"\x91" * 100_000, "binary"),
        (b"\xac\xed\0\x05sr\0\x04User", "Java serialization"),
        (base64.b64encode(b"\xac\xed\0\x05sr\0\x04User"), "Java serialization"),
        (b"---\nid: 1\n", "YAML"),
        (b"\x08\x96\x01\x12\x03Ada", "binary, in no known format"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_read_is_named(raw, said):
    assert said in read(raw).problem


@pytest.mark.parametrize(
    "text", ["Very good\n.", "x^2", "a:1", "Anna", "password", "12", "I5", "d:x", "héllo"]
)
def test_text_that_is_like_a_format_stays_text(text):
    assert read(pickle.dumps(text)).data == text
    assert read(text.encode()).data == text


def test_an_expiry_outlasts_a_payload_that_cannot_be_read():
    header = STRINGS["rails-7.1-compressed:1"][:15]
    reading = read(header + b"\xff\0another compressor's")
    assert reading.problem
    assert reading.expires_at_s == read(STRINGS["rails-7.1-compressed:1"]).expires_at_s


def test_only_keyvs_own_envelope_is_taken_for_it():
    token = {"value": "abc", "expires": 1_800_000_000}  # seconds, where Keyv has milliseconds
    assert (read(json.dumps(token).encode()).data, read(b'{"value":1}').expires_at_s) == (
        token,
        None,
    )
    raw = b'{"value":{"a":"::-)","b":":base64:AP8=","c":1.10},"expires":1800000000500}'
    assert read(raw).data == {"a": ":-)", "b": b"\0\xff", "c": Decimal("1.10")}
    assert read(raw).expires_at_s == 1_800_000_000.5


def test_phps_references_keep_their_places():
    """PHP 8.2 wrote these for [&$a, &$a, &$b, &$b, $list, $list]."""
    binary = bytes.fromhex(
        "000000021406060025060106012501010602251101620603250102060414010600060206050103"
    )
    text = b'a:6:{i:0;i:1;i:1;R:2;i:2;s:1:"b";i:3;R:3;i:4;a:1:{i:0;i:2;}i:5;a:1:{i:0;i:2;}}'
    assert read(binary).data == read(text).data == [1, 1, "b", "b", [2], [2]]


def test_symfonys_wrapper_since_6_1():
    """By its source: a class with a name of one byte, and the expiry in its first key."""
    key = (1_800_000_000 - 1_648_206_727).to_bytes(4, "little") + b"\0\x1e"
    binary = b"\0\0\0\x02\x17\x01\xa9\x14\x01\x11\x06%b\x06\x07"
    for raw in (b'O:1:"\xa9":1:{s:6:"%b";i:7;}' % key, binary % key):
        assert (read(raw).data, envelope(raw).expires_at_s) == (7, 1_800_000_000)


def test_a_model_in_rails_messagepack():
    """By its source: extensions 2, 7 and 120 are a BigDecimal, a Time and a model."""
    ext, pack = msgspec.msgpack.Ext, msgspec.msgpack.encode
    columns = {"price": ext(2, b"18:0.199e2"), "at": ext(7, pack(86_400) + pack(5000) + pack(0))}
    model = ext(120, pack([1, 0, [["Product", columns | {"range": ext(11, b"\1")}, False]]]))
    assert read(b"\xcc\x80" + pack(model)).data == {
        "price": Decimal("19.9"),
        "at": dt.datetime(1970, 1, 2, 0, 0, 0, 5, dt.UTC),
        "range": Opaque("an extension of MessagePack"),
    }


def test_a_set_is_known_for_one():
    sets = [pickle.dumps(kind([2, 1]), n) for kind in (set, frozenset) for n in range(6)]
    sets.append(b"\x04\x08o:\x08Set\x06:\x0a@hash}\x07i\x07Ti\x06TF")  # Ruby 3.1 wrote it
    sets.append(b"\xcc\x80\xc7\x03\x0c\x92\x02\x01")  # Rails' MessagePack
    for raw in sets:
        assert (type(read(raw).data), sorted(read(raw).data)) == (Members, [1, 2]), raw


@pytest.mark.parametrize(
    "field",
    [b"\xa2\xff\xfe", b"\xc7\x0c\xff\0\0\0\0\x7f" + b"\xff" * 7, b"\x81\x81\x01\x01\x01"],
    ids=["bytes as text", "a time past the year 9999", "a map as a key"],
)
def test_an_odd_field_of_messagepack_leaves_out_only_itself(field):
    row = b"\x82\xa2id\x01\xa3odd" + field
    for found in (read(row).data, read(b"\x91" + row).data[0]):
        assert (found["id"], type(found["odd"])) == (1, Opaque)
