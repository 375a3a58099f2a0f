from hypothesis import given, settings
from hypothesis import strategies as st

from cachectl.discover.names import KeyGroup
from cachectl.keyspace.families import group_names

PARTS = st.one_of(
    st.integers(0, 10**6).map(str),
    st.uuids().map(str),
    st.sampled_from(["user", "v2", "Xk3+a9ZbQw", "é", "a@b.org", "2026-01-02", "{", "*", " ", ""]),
)


@settings(max_examples=150)
@given(st.lists(st.sampled_from(":/-_."), max_size=3), st.data())
def test_the_pieces_of_a_name_make_up_the_name(separators, data):
    rows = data.draw(st.lists(st.tuples(*[PARTS] * (len(separators) + 1)), min_size=1, max_size=8))
    names = list({"".join(map(str.__add__, row, [*separators, ""])).encode() for row in rows})
    names.sort()
    families = group_names(names)
    for family in set(families):
        group = KeyGroup(family, [n for n, f in zip(names, families, strict=True) if f == family])
        for place, name in enumerate(group.cut_names):
            assert "".join(piece.texts[place] for piece in group.pieces).encode() == name
            assert all(span.texts[place].encode() in name for span in group.spans)
