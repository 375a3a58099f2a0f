"""Sizing, spelling, hashing and the stored form, and that the docs describe them."""

import json
import math
import uuid
from decimal import Decimal

import numpy as np
import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.bloom.answers import lines_of
from cachectl.bloom.bitmap import Bitmap
from cachectl.bloom.sizing import shape_for
from cachectl.keynames.ids import spell
from cachectl.protocol.filters import layout
from cachectl.protocol.filters.hashing import Scheme, Shape, positions
from cachectl.protocol.filters.layout import Filter, Origin
from tests.bloom.support import KEY, STRANGER, blocks


def test_plan_needs_no_server(cachectl):
    plan = cachectl("bloom", "plan", "--capacity", "1M", "--format", "json").json
    assert (plan["bits"], plan["hashes"]) == (9_585_059, 7)
    words = cachectl("bloom", "plan", "--capacity", "10,000,000", "--error-rate", "1%").words
    assert "11.4 MiB" in words
    assert "45.7 MiB" in words
    assert "more than a Redis string" in cachectl("bloom", "plan", "--capacity", "500M").words


@pytest.mark.parametrize("rate", ["0", "1", "1.5", "-0.1", "100%", "nan", "lots", "1e-30", ""])
def test_an_impossible_error_rate_is_refused(cachectl, rate):
    result = cachectl("bloom", "plan", "--capacity", "10", "--error-rate", rate)
    assert result.code == 2
    assert "--error-rate" in result.err


@given(st.integers(1, 10**9), st.floats(1e-9, 0.999))
def test_a_full_filter_keeps_its_rate(capacity, rate):
    shape = shape_for(capacity, rate)
    assert shape.error_rate_at(capacity) <= rate * 1.0051
    if rate < 0.1:
        assert shape.bits <= -capacity * math.log(rate) / math.log(2) ** 2 * 1.02 + 2


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=200),
    st.integers(1, 100_000),
    st.integers(1, 30),
    st.sampled_from(Scheme),
)
def test_builder_and_reader_set_the_same_bits(numbers, slice_bits, hashes, scheme):
    shape, values = Shape(slice_bits * hashes, hashes, scheme), [b"%d" % n for n in numbers]
    bitmap, expected = Bitmap(shape), bytearray(shape.size_bytes)
    bitmap.add(values)
    for position in (each for value in values for each in positions(shape, value)):
        expected[position // 8] |= 0x80 >> position % 8
    assert bitmap.data.tobytes() == expected
    assert bitmap.contains(np.array(numbers)).all()


@given(st.integers(0, 127), st.integers(0, 255), st.text())
def test_no_header_makes_the_parser_raise(place, byte, table):
    made = Filter(Shape(99, 3), "iu", 10, 0.01, Origin("db", table, ("a", "b")), 5, rows=7)
    assert layout.parse(made.header(), made.tail()) == made
    header = bytearray(made.header())
    header[place] = byte
    parsed = layout.parse(bytes(header), made.tail())
    assert parsed in ("damaged", "unknown-version") or header[:4] == layout.MAGIC


@pytest.fixture(scope="module")
def db(postgres):
    with psycopg.connect(postgres.dsn, autocommit=True) as connection:
        yield connection


def as_postgres_reads(db, text, type_name):
    try:
        return db.execute(f"SELECT %s::text::{type_name}::text", [text]).fetchone()[0].encode()
    except psycopg.DataError:
        return None


@given(st.from_regex(r"[ \t\n]?[+-]?(0[xXob])?[0-9_af]{1,6}[ \r]?", fullmatch=True))
def test_integers_are_spelled_as_postgres_reads_them(db, text):
    assert as_postgres_reads(db, text, "bigint") in (None, spell("i", [text]))


@given(st.from_regex(r"\{?([0-9a-fA-F]{4}-?){7}[0-9A-F]{4}\}?", fullmatch=True))
def test_uuids_are_spelled_as_postgres_reads_them(db, text):
    assert as_postgres_reads(db, text, "uuid") == spell("u", [text])


@pytest.mark.parametrize(
    ("kinds", "parts", "spelled"),
    [
        *(("i", [value], b"7") for value in (7, "007", "+7", " 7 ", 7.0, Decimal("7.00"))),
        *(
            ("i", [value], None)
            for value in (7.5, True, None, "7.0", "\u0667", 2.0**60, math.nan, b"7")
        ),
        ("i", ["9" * 5000], None),
        ("i", [Decimal("NaN")], None),
        ("t", ["a "], b"a "),
        ("t", [""], b""),
        ("c", ["a  "], b"a"),
        *(("t", [value], None) for value in ("\ud800", "a\0", uuid.UUID(int=1), b"a")),
        ("b", [b"\0\xff"], b"00ff"),
        ("b", ["\\x00FF"], b"00ff"),
        ("b", ["00ff"], None),
        ("ti", ["a,b", 1], b"a,b\x001"),
        ("ti", ["a"], None),
    ],
)
def test_spellings(kinds, parts, spelled):
    assert spell(kinds, parts) == spelled


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_as_people_save_them(encoding):
    assert lines_of("é\r\n\r\n b \n \n7".encode(encoding)) == ["é", " b ", "7"]


def test_the_documented_vectors():
    (vectors,) = map(json.loads, blocks("bloom-format.md", "json"))
    assert len(vectors) > 4
    for kinds, parts, spelled, bits in vectors:
        assert spell(kinds, parts) == spelled.encode()
        assert positions(shape_for(10_000, 0.01, kinds), spelled.encode()) == bits


@pytest.mark.parametrize("column", ["id", "email"])
def test_the_documented_reader(shop, column):
    scope = {}
    exec(blocks("bloom-format.md", "python")[0], scope)
    shop.build("--column", column)
    header = shop.redis.getrange(KEY, 0, 127)

    def absent(value):
        return scope["is_absent"](shop.redis, KEY, header, str(value).encode())

    assert not absent(STRANGER)  # no lease
    shop.redis.setrange(KEY, 24, (2**50).to_bytes(8))
    assert [
        value for value in [*shop.sql(f"SELECT {column} FROM users"), STRANGER] if absent(value)
    ] == [STRANGER]
    shop.redis.delete(KEY)
    assert not absent(STRANGER)
