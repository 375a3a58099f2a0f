"""What the library stored in 0.2.0 still opens."""

import json

import pytest

from tests.client import sample_program as program
from tests.client.support import CALM
from tests.support import ROOT

STORED = json.loads((ROOT / "tests/samples/library-0.2.0.json").read_text())


@pytest.fixture
def cache(url, admin):
    admin.mset({key: bytes.fromhex(raw) for key, raw in STORED["strings"].items()})
    for key, fields in STORED["hashes"].items():
        admin.hset(key, mapping=fields)
    for key, members in STORED["sorted_sets"].items():
        admin.zadd(key, members)
    program.loads.clear()
    with program.cache.override(url, **CALM):
        yield program.cache


def test_its_entries_are_hits_until_their_tag_is_evicted(cache):
    expected = [program.ORDER, (8,), (2, {"text": "a:b"}), 3, "10 EUR"]
    assert (repr(program.call_each()), program.loads) == (repr(expected), [])
    cache.invalidate_tags("order:7")
    assert (program.call_each(), program.loads) == (expected, [7])


def test_its_unfinished_batch_keeps_its_id(cache):
    flushed = []
    cache.clone(publish_interval=0).counter("views", lambda *batch: flushed.append(batch)).flush()
    old_id = STORED["hashes"]["cachectl:counter:{views}:flusher"]["id"]
    assert (flushed[0], flushed[1][1]) == ((old_id, {"a": 3}), {"b": 4})
