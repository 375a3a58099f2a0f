"""The library writes a key, and `stale` reads the same values out of it."""

from hypothesis import given
from hypothesis import strategies as st

from cachectl.client.keys.templates import KeyTemplate
from cachectl.keynames.templates import key_part, layout_of, value_in
from cachectl.stale.keys import KeyPattern

texts = st.text("7a-:./%sx é", min_size=1)


@given(texts | st.binary() | st.booleans() | st.none(), st.sampled_from(":-/"), st.booleans())
def test_a_part_reads_back_as_its_value(value, separator, mixed_types):
    assert value_in(key_part(value, separator, mixed_types=mixed_types)) == value


@given(texts, texts, st.sampled_from(["k:{a}:{b}", "k.{a}-{b}/x", "{a}/k:{b}"]))
def test_stale_finds_the_arguments_of_any_key(a, b, template):
    key = KeyTemplate(template, lambda a, b: None, ()).key((a, b), {})
    assert KeyPattern(template).ids(key.encode(), escaped=True) == [a, b]


def test_a_field_stops_at_a_colon():
    layout = layout_of("user:{id}")
    assert layout.parts_in("user:7", escaped=False) == ("7",)
    assert layout.parts_in("user:7:cart", escaped=False) is layout.parts_in("user:7:cart") is None
