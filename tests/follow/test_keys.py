import datetime
import re
import uuid

from hypothesis import given
from hypothesis import strategies as st

from cachectl.client.keys.templates import KeyTemplate
from cachectl.follow import keys

# A value as an application has it, as the trigger prints it, and its column's kind.
VALUES = st.one_of(
    st.integers().map(lambda n: (n, str(n), "i")),
    st.integers().map(lambda n: (str(n), str(n), "i")),
    st.text("7e-:%*a[\\é").map(lambda text: (text, text, "t")),
    st.floats().map(lambda number: (str(number), str(number), "t")),
    st.uuids().map(lambda each: (each, str(each), "u")),
    st.binary().map(lambda raw: (raw, "\\x" + raw.hex(), "b")),
    st.booleans().map(lambda truth: (truth, "t" if truth else "f", "?")),
    st.sampled_from(
        [
            (None, None, "i"),
            ("ab", "ab  ", "c"),
            (datetime.date(2026, 1, 2), "2026-01-02", "t"),
            (uuid.UUID(int=1).hex, str(uuid.UUID(int=1)), "u"),
        ]
    ),
)


def untyped(a, b): ...
def typed(a: str, b: int): ...


@given(VALUES, VALUES, st.sampled_from(["k:{a}:{b}", "k.{a}-{b}/x", "{a}/k:{b}"]))
def test_every_key_that_the_library_makes_is_evicted(a, b, text):
    template, kinds = keys.parse(text), {"a": a[2], "b": b[2]}
    for function in (untyped, typed)[: 1 if b[2] == "u" else 2]:
        key = KeyTemplate(text, function, ()).key((a[0], b[0]), {})
        assert key in template.heads({"a": a[1], "b": b[1]}, kinds)
        assert template.any_row_matcher(kinds)(key.encode())


TEXTS = st.text("a:/*", max_size=3)


@given(st.lists(st.tuples(TEXTS, TEXTS), max_size=4), TEXTS, TEXTS, TEXTS, TEXTS)
def test_a_star_is_one_segment_and_a_value_is_never_one(rows, a, b, first, second):
    template = keys.parse("*/k:{a}/*:{b}")
    heads, _ = template.heads_of([{"a": a, "b": b} for a, b in rows], {})
    key = f"{first}/k:{a}/{second}:{b}"
    exact = [f"[^/]*/k:{re.escape(a)}/[^:]*:{re.escape(b)}" for a, b in rows]
    expected = any(re.fullmatch(pattern, key) for pattern in exact)
    assert template.rows_matcher(map(template.stored, heads))(key.encode()) == expected
    assert not expected or template.any_row_matcher({}, lambda _: True)(key.encode())
