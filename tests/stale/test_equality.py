import datetime as dt
import json
import pickle
from decimal import Decimal
from uuid import UUID

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.stale.equality import Padded, Real, same
from cachectl.stale.rows import RowComparer
from cachectl.stale.stored import Stored
from cachectl.values import Members, Opaque, Text, from_json

NOON = dt.datetime(2026, 3, 1, 12, 0, 0, 123456, dt.UTC)
ID = UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")


@pytest.mark.parametrize(
    ("cached", "stored", "answer"),
    [
        (Decimal("19.9"), Decimal("19.90"), True),
        ("19.90", Decimal("19.9"), True),
        (Decimal("0.30000000000000004"), Decimal("0.3"), False),
        (Decimal("0.3333333333333333"), Decimal("0.33333333333333333333"), True),
        (Decimal("0.10000000149011612"), Real(0.1), True),
        (1700000000, 1700000050.0, False),
        ("2026-03-01T12:00Z", NOON.replace(second=27), True),
        ("2026-03-01T12:02Z", NOON, False),
        ("2026-03-01", NOON, True),
        ("2026-03-05", NOON, False),
        (63072000000, dt.date(1972, 1, 1), True),
        ("20260301", NOON.date(), True),
        (1772366401, NOON.replace(second=5), False),
        (["java.util.ArrayList", [1, 2]], [1, 2], True),
        (2**53, 2**53 + 1, False),
        ("$19.90", Decimal("19.9"), None),
        ("2026-03-01T13:00:00.123456+01:00", NOON, True),
        ("2026-03-01T12:00:00.123Z", NOON, True),
        ("Sun, 01 Mar 2026 12:00:00 GMT", NOON, True),
        ("2026-03-01 12:00:00 UTC", NOON, True),
        (1772366400123, NOON, True),
        ("2026-03-01T12:00:00.124999Z", NOON, False),
        ("2026-03-01T13:00:00.123456Z", NOON, False),
        ("2026-03-01 13:00:00.123456", NOON, None),
        ("1 March", NOON, None),
        ("2026-02-28T23:00:00.000Z", NOON.date(), True),
        ("2026-02-28", NOON.date(), False),
        ("PT90S", dt.timedelta(seconds=90), True),
        (90_000, dt.timedelta(seconds=90), None),
        (ID.hex.upper(), ID, True),
        (str(UUID(int=1)), ID, False),
        (Text("1"), True, True),
        (Text("False"), True, False),
        (Text(""), None, True),
        ("", None, None),
        ("x", None, False),
        (0, None, None),
        (False, None, None),
        (Members([2, 1]), [1, 2], True),
        (Members(["a", "b"]), ["b", "c"], False),
        (Members([1.0]), [1], None),
        ({"String": "", "Valid": False}, None, True),
        ({"String": "", "Valid": True}, "", True),
        ({"Int64": 7, "Valid": True}, 8, False),
        ({"Time": "0001-01-01T00:00:00Z", "Valid": False}, NOON, False),
        ("0001-01-01T00:00:00Z", None, True),
        (dt.datetime(1, 1, 1, tzinfo=dt.UTC), None, True),
        ({"present": False}, None, None),
        (Opaque("an object"), None, None),
        (Text(""), False, True),
        (Text("Sun Mar 01 2026 13:00:00 GMT+0100 (Central European Standard Time)"), NOON, True),
        (NOON, NOON.replace(tzinfo=None), True),
        (NOON.date(), dt.date(2026, 3, 2), False),
        (19.9, Decimal("19.90"), True),
        ([], {}, True),
        ("Tom &amp; Jerry", "Tom & Jerry", None),
        ("[draft] Old", "New", False),
        ("31", "1", None),
        (Text('s:3:"Ada";'), "Ada", True),
        (Text("i:7;"), 8, False),
        (Text("\udcff\0\udcfe"), "Ada", None),
        (Text("None"), 7, False),
        (None, 0, False),
        ("ab", Padded("ab  "), True),
        ("ab", "ab ", False),
        ("007", "7", False),
        ("Ada", "ada", False),
        (2, "paid", None),
        ("YWI=", b"ab", True),
        (Text('{"b": [1.0], "aB": 2}'), {"a_b": 2, "b": [1], "c": None}, True),
        ({"b": [2, 1]}, {"b": [1, 2]}, False),
        ({"b": 1}, {"b": 1, "c": 2}, False),
    ],
)
def test_spellings(cached, stored, answer):
    assert same(cached, stored) is answer


COLUMN = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.decimals(allow_nan=False, allow_infinity=False),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(),
    st.uuids(),
    st.binary(),
    st.dates(),
    st.times(),
    st.datetimes(dt.datetime(1971, 1, 1), dt.datetime(3000, 1, 1), timezones=st.just(dt.UTC)),
)


@given(COLUMN, COLUMN)
def test_a_value_equals_its_json_and_no_pair_raises(value, other):
    cached = from_json(msgspec.json.encode(value))
    assert same(cached, value) is True
    assert same(cached, other) in (True, False, None)


def judged(value, *rows, columns=("id", "first_name")):
    raw = value if isinstance(value, bytes) else json.dumps(value).encode()
    verdict = RowComparer(columns, ["id"], []).judge(Stored(1, raw), rows)
    return verdict.stale or ("unknown" if verdict.unknown else "fresh")


@pytest.mark.parametrize(
    ("value", "rows", "expected"),
    [
        ({"id": 1, "firstName": "a", "extra": 1}, [(1, "a")], "fresh"),
        ({"at": 1, "data": {"id": 1, "firstName": "b"}}, [(1, "a")], "differs"),
        ({"first_name": "a", "data": {"id": 1, "first_name": "b"}}, [(1, "a")], "differs"),
        ({"first_name": "b", "user": {"id": 1, "first_name": "a"}}, [(1, "a")], "fresh"),
        ({"id": 1, "customer": {"id": 9, "first_name": "b"}}, [(1, "a")], "unknown"),
        ({"customer": {"id": 9, "first_name": "b"}}, [(1, "a")], "unknown"),
        ({"id": 1, "found": False}, [], "unknown"),
        ({"id": 1, "name": "a"}, [(1, "a")], "unknown"),
        ({"id": 1, "first_name": "a"}, [], "row-gone"),
        ({"found": False}, [], "unknown"),
        (json.dumps({"id": 1, "first_name": "a"}), [(1, "a")], "fresh"),
        ({"id": 1, "first_name": {"String": "a", "Valid": True}}, [(1, "a")], "fresh"),
        ({"value": None}, [(1, "a")], "row-exists"),
        (None, [], "fresh"),
        (b"__NULL__", [(1, "a")], "row-exists"),
        (b"", [(1, "a")], "row-exists"),
        (pickle.dumps({"id": 1}), [], "unknown"),
        (b'{"id": 1, "first_na', [(1, "a")], "unknown"),
        (b"[" * 100_000, [(1, "a")], "unknown"),
        (b"a", [(1, "a")], "unknown"),
        (
            [{"id": 2, "first_name": "b"}, {"id": 1, "first_name": "a"}],
            [(1, "a"), (2, "b")],
            "fresh",
        ),
        ([{"id": 1, "first_name": "a"}], [(1, "a"), (2, "b")], "differs"),
        ([1, "a"], [(1, "a")], "unknown"),
        ([], [], "fresh"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_whole_values(value, rows, expected):
    assert judged(value, *rows) == expected


@pytest.mark.parametrize(
    ("raw", "column", "expected"),
    [
        (b"Ada", "Ada", "fresh"),
        (b'"Ada"', "Ada", "fresh"),
        (b"Ada", "Grace", "differs"),
        (b"null", "null", "fresh"),
        (b"null", None, "fresh"),
        (b"19.9", Decimal("19.90"), "fresh"),
        (b"12", 13, "differs"),
        (b's:3:"Ada";', "Ada", "fresh"),
        (b's:3:"Ada";', 's:3:"Ada";', "fresh"),
        (b"a:1:{i:0;i:1;}", "a:1:{i:0;i:1;}", "fresh"),
        (pickle.dumps("Ada", 0), "Grace", "differs"),
        (pickle.dumps((1e9, "Ada")), "Ada", "unknown"),
        (json.dumps('"Ada"').encode(), "Ada", "fresh"),
        (json.dumps('"Ada"').encode(), "Grace", "differs"),
        (b"<name>Ada</name>", "Ada", "unknown"),
        (b"<div><p>Ada</p></div>", "<p>Ada</p>", "unknown"),
        (b"<p>Ada</p>", "<p>Grace</p>", "differs"),
        (b"QWRh", "Ada", "fresh"),
        (b"q83vEjRWeJCrze8SNFZ4kA==", "Ada", "unknown"),
        (b"q83vEjRWeJCrze8SNFZ4kA==", "r83vEjRWeJCrze8SNFZ4kA==", "differs"),
        (b"Anna", "Ada", "differs"),
        (b'{"value": "Ada"}', "Ada", "fresh"),
        (b'{"value": 1}', {"value": 1}, "fresh"),
        (b"a:0:{}", {}, "fresh"),
        (b"\xff\0", b"\xff\0", "fresh"),
        (b'{"theme": "dark", "admin": true}', {"theme": "dark"}, "differs"),
        (b'{"theme": "dark"}', {"theme": "dark", "banned": True}, "differs"),
        (b"[]", None, "fresh"),
        (b"[1, 2]", [1, 2], "fresh"),
    ],
)
def test_a_query_of_one_column(raw, column, expected):
    assert judged(raw, (column,), columns=["value"]) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"data": None}, "unknown"),
        ({"not_found": True}, "unknown"),
        ({"items": [], "total": 0}, "unknown"),
        (b"NOT_EXISTS", "fresh"),
        ({"theme": "dark"}, "row-gone"),
    ],
)
def test_ways_to_say_that_there_is_no_row(value, expected):
    assert judged(value, columns=["value"]) == expected


@pytest.mark.parametrize("as_object", [False, True])
def test_a_list_in_another_order_takes_one_comparison_a_row(monkeypatch, as_object):
    rows = [{"plan": "free", "id": n} for n in range(200)]
    comparer = RowComparer(["row"] if as_object else ["plan", "id"], [], [], as_object=as_object)
    calls, compare = [], comparer._row
    monkeypatch.setattr(comparer, "_row", lambda *pair: calls.append(pair) or compare(*pair))
    stored = Stored(9, json.dumps(rows[::-1]).encode())
    verdict = comparer.judge(stored, [[row] if as_object else [*row.values()] for row in rows])
    assert (verdict.stale, verdict.unknown, len(calls)) == (None, None, 200)
