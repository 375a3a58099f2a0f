import random
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.keynames.masking import mask
from cachectl.keynames.shapes import squeeze
from cachectl.keyspace.families import group_names
from cachectl.keyspace.squeezing import squeeze_many

UUID = str(uuid.UUID(int=0xA0EEBC999C0B4EF8BB6D6BB9BD380A11))
PIECES = [
    *"-:x7aF\xff",
    "12",
    "345",
    "-1234",
    "abcd",
    "12345678",
    "0a1b2c3d",
    "f" * 60,
    UUID,
    UUID[8:],
]
NAMES = st.lists(st.sampled_from(PIECES), max_size=9).map(lambda p: "".join(p).encode("latin-1"))


@given(st.lists(st.one_of(NAMES, NAMES, st.binary(max_size=5)), min_size=1, max_size=3))
def test_arrays_give_what_the_expression_does(names):
    assert squeeze_many(names * 100) == squeeze(names) * 100


def test_they_do_on_many_more_names():
    rng = random.Random(1)
    for _ in range(3000):
        name = "".join(rng.choices(PIECES, k=rng.randint(0, 8))).encode("latin-1")
        assert squeeze_many([name] * 100)[0] == squeeze([name])[0], name


@pytest.mark.parametrize(
    ("template", "pattern", "kind"),
    [
        ("q:{}", "q:*", "unknown"),
        ("q:{}:result", "q:*:result", "unknown"),
        ("q:{}:lock", "q:*:lock", "state"),
        ("graphql_{}", "graphql_*", "unknown"),
        ("graphql_{}_lock", "graphql_*_lock", "state"),
        ("app:session_{}", "app:session_*", "state"),
        ("app:lock.{}", "app:lock.*", "state"),
        ("app:locks/{}", "app:locks/*", "state"),
        ("api:ratelimit|{}", "api:ratelimit|*", "state"),
        ("myapp.prod.session.{}", "myapp.prod.session.*", "state"),
        ("page:https://shop.example/{}", "page:*", "unknown"),
    ],
)
def test_a_long_names_family_shows_in_its_start_and_end(template, pattern, kind):
    rng = random.Random(1)
    names = [template.format(rng.randbytes(1000).hex()).encode() for _ in range(200)]
    assert {(family.pattern, family.kind) for family in group_names(names)} == {(pattern, kind)}
    assert mask(names[0], pattern) == pattern.replace("*", "<hidden>")


@pytest.mark.parametrize(
    ("template", "pattern"),
    [
        ("q:{}", "q:*"),
        (":1:q:{}", ":1:q:*"),
        ("q:{}:lock", "q:*:lock"),
        ("a:lock:{}", "a:lock:*"),
        ("shop:v2:basket:{}", "shop:v2:basket:*"),
        ("shop:x:{}:lock:owner", "shop:x:*:lock:owner"),
        ("report:{}:" + "revenue_" * 10 + "lock", "report:*_revenue_lock"),
    ],
)
def test_a_long_list_of_values_is_one_id(template, pattern):
    rng = random.Random(1)
    lists = (":".join(map(str, rng.sample(range(1000, 9999), 200))) for _ in range(200))
    names = [template.format(each).encode() for each in lists]
    assert {family.pattern for family in group_names(names)} == {pattern}


@pytest.mark.parametrize(
    ("starts", "patterns"),
    [(["shop:tags:", "shop:basket:"], {"shop:tags:*", "shop:basket:*"}), (["q:"], {"q:*"})],
)
def test_a_long_list_of_words_keeps_the_words_that_name_its_family(starts, patterns):
    rng = random.Random(1)
    words = ["".join(rng.choices("bdgmnpt", k=4)).replace("", "a") for _ in range(9000)]
    names = [rng.choice(starts) + ":".join(rng.choices(words, k=80)) for _ in range(9000)]
    assert {family.pattern for family in group_names([*map(str.encode, names)])} == patterns
