"""A family's kind, from the table of frameworks and from other evidence."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.config import DeclaredFamily
from cachectl.keynames.frameworks import convention_of, conventions
from cachectl.keynames.masking import mask
from cachectl.keynames.shapes import canonical, shape_of, squeeze
from cachectl.keyspace.classify import Usage, classified
from cachectl.keyspace.examples import Examples
from cachectl.keyspace.tally import Probed, Tally
from tests.keyspace.keyspaces import BASE64, Names


def survey(names, type_="string", expiring=0.0, declared=()):
    ttl_ms = np.array([900_000 if n < expiring * len(names) else -1 for n in range(len(names))])
    keys, types = [name.encode() for name in names], [type_.encode()] * len(names)
    tally = Tally(declared, 0, lfu=False)
    tally.add(Probed(keys, types, ttl_ms, ttl_ms * 0 + 80, ttl_ms * 0, 0))
    return tally.finish(len(names), 1, complete=True, sized=True).families


def judged(make, count=100, **facts):
    r = Names(1)
    (stats,) = survey([make(n, r) for n in range(count)], **facts)
    return stats.family.kind, stats.family.basis, stats.family.certain


@pytest.mark.parametrize("row", conventions(), ids=lambda row: f"{row.framework} {row.role}")
def test_each_row_of_the_table_is_the_first_to_fit_its_example(row):
    name, type_ = row.example.encode(), row.type or "string"
    assert convention_of(canonical(shape_of(squeeze([name])[0])), [name], [type_]) is row
    (stats,) = survey([row.example], type_)
    assert (stats.family.role, stats.family.basis) == (row.role, "framework")
    assert row.framework in stats.family.evidence
    assert row.source
    if row.secret:
        assert "<" in mask(name, stats.pattern)


UNKNOWN = ("unknown", "none", False)


@pytest.mark.parametrize(
    ("make", "facts", "expected"),
    [
        (lambda n, r: f"cart:{n}", {"type_": "hash"}, UNKNOWN),
        (lambda n, r: f"cache:job:{n}", {}, UNKNOWN),
        (lambda n, r: f":1:country:{n}", {}, UNKNOWN),
        (lambda n, r: f"books::{n}", {}, UNKNOWN),
        (lambda n, r: f"by-tag:{n}", {"type_": "set"}, UNKNOWN),
        (lambda n, r: f"q:{n}", {}, UNKNOWN),
        (lambda n, r: f"q:{r.hex()}", {"type_": "list"}, UNKNOWN),
        (lambda n, r: f"user:auth0|{r.hex(24)}", {}, UNKNOWN),
        (lambda n, r: f"flask_cache_{n}", {}, UNKNOWN),
        (lambda n, r: f"page:{n}", {"expiring": 0.9}, UNKNOWN),
        (lambda n, r: f"page:{n}", {"expiring": 0.96}, ("cache", "ttl", False)),
        (lambda n, r: f"q:{r.hex()}", {}, ("cache", "framework", False)),
        (lambda n, r: f"q:{r.hex()}", {"expiring": 1}, ("cache", "framework", True)),
        (lambda n, r: f"shop:get_session_count|{n}", {}, ("cache", "framework", True)),
        (lambda n, r: f":1:template.cache.x.{r.hex()}_lock", {}, ("state", "word", False)),
        (lambda n, r: f"get_session_count|{n}", {"expiring": 1}, ("state", "word", False)),
        (lambda n, r: f"session_report:{r.hex()}", {"expiring": 1}, ("state", "word", False)),
        (lambda n, r: f"my_session:{r.text(BASE64, 30)}", {}, ("state", "word", True)),
        (lambda n, r: f"door:{n}:lock", {"type_": "hash"}, ("state", "word", False)),
        (lambda n, r: f"order:{n}:lock", {"expiring": 0.5}, ("state", "word", True)),
        (lambda n, r: f"queue:{n}", {}, ("state", "word", False)),
        (lambda n, r: f"queue:{n}", {"type_": "list"}, ("state", "word", True)),
        (lambda n, r: f"log:{n}", {"type_": "stream", "expiring": 1}, ("state", "type", True)),
        (lambda n, r: "emails", {"type_": "list", "count": 1}, ("state", "type", True)),
    ],
)
def test_evidence(make, facts, expected):
    assert judged(make, **facts) == expected


@pytest.mark.parametrize(
    ("usage", "expiring", "expected"),
    [
        (Usage(fills=20, other_writes=0, changes=0), 0, ("cache", False)),
        (Usage(fills=20, other_writes=0, changes=0), 1, ("cache", False)),
        (Usage(fills=20, other_writes=9, changes=0), 0, ("unknown", False)),
        (Usage(fills=3, other_writes=0, changes=0), 0, ("unknown", False)),
        (Usage(fills=0, other_writes=0, changes=50), 1, ("state", True)),
    ],
)
def test_traffic_counts(usage, expiring, expected):
    (stats,) = survey([f"a:{n}" for n in range(50)], expiring=expiring)
    family = classified(stats, usage).family
    assert (family.kind, family.certain) == expected


def test_declaring_cache_says_nothing_of_the_state_under_its_prefix():
    names = ["p:1", "p:best-lock-of-the-year", "p:1:lock", "p:session:ab12cd34", "p:1:queue"]
    declared = [DeclaredFamily("p:*", "cache"), DeclaredFamily("p:*:queue", "cache")]
    assert {s.pattern: (s.family.kind, s.keys) for s in survey(names, declared=declared)} == {
        "p:*": ("cache", 2),
        "p:*:queue": ("cache", 1),
        "p:*:lock": ("state", 1),
        "p:session:*": ("state", 1),
    }


@given(st.lists(st.lists(st.integers(0, 5), max_size=60), max_size=5), st.integers(1, 8))
def test_examples_stay_with_their_slot_through_a_merge(batches, most):
    examples, counts = Examples(most), np.zeros(6, int)
    for slots in map(lambda batch: np.array(batch, np.int64), batches):  # noqa: C417
        examples.add(slots, np.arange(len(slots)), slots.tolist().__getitem__)
        counts += np.bincount(slots, minlength=6)
    examples.move(np.arange(6) // 2)
    for slot, keys in enumerate(counts.reshape(3, 2).sum(axis=1)):
        assert [old // 2 for old in examples.of(slot)] == [slot] * min(most, keys)
