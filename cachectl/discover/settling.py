"""Makes one family of each template, with exactly the names that belong to it."""

from collections.abc import Sequence
from dataclasses import replace

from cachectl.discover.catalog import TEXT_TYPES, TypedColumn
from cachectl.discover.lookups import MOST_IDS, IndexLookup, RowFinder
from cachectl.discover.result import Doubt, Mapped, Outcome, Unmapped
from cachectl.keynames import globs
from cachectl.keynames.markers import has_secret_marker
from cachectl.keynames.templates import layout_of
from cachectl.stale.keys import KeyPattern

_EXAMPLES = 20
_MOST_STRAYS, _LEAST_WITH_ROWS = 0.1, 0.8  # shares of a family, and of its strays


def settled(outcomes: Sequence[Outcome], rows: RowFinder) -> tuple[list[Mapped], list[Unmapped]]:
    """Largest first."""
    unmapped = [each for each in outcomes if isinstance(each, Unmapped)]
    by_template: dict[tuple[str, str], Mapped] = {}
    for each in sorted(outcomes, key=lambda each: -len(each.names)):
        if isinstance(each, Unmapped):
            continue
        if each.check:
            fitting = KeyPattern(each.template).select(list(each.names))
            if others := sorted(set(each.names).difference(fitting)):
                why = f"some of its keys do not fit {each.template}"
                unmapped.append(Unmapped(each.pattern, why, others, sources=each.sources))
            each = replace(each, names=fitting)
        key = each.template, each.table
        by_template[key] = _joined(by_template[key], each) if key in by_template else each
    mapped = list(by_template.values())
    # A text field takes anything up to a colon, so `page/{slug}` also names `page/home/draft`.
    wide = [
        place
        for place, each in enumerate(mapped)
        if each.check and any(column.type in (*TEXT_TYPES, "enum") for column in each.index.columns)
    ]
    for place in wide:
        mapped[place], unmapped = _with_strays(mapped[place], unmapped, rows)
    for place in wide:
        mapped[place] = _with_overlap(mapped[place], [*mapped, *unmapped])
    return (
        sorted(mapped, key=lambda each: (-len(each.names), each.template)),
        sorted(_by_reason(unmapped), key=lambda each: (-len(each.names), each.pattern)),
    )


def _by_reason(unmapped: Sequence[Unmapped]) -> list[Unmapped]:
    merged: dict[tuple[str, str], Unmapped] = {}
    for each in unmapped:
        if same := merged.get((each.pattern, each.reason)):
            each = replace(each, names=[*same.names, *each.names])
        merged[each.pattern, each.reason] = each
    return list(merged.values())


def _joined(larger: Mapped, smaller: Mapped) -> Mapped:
    """Text ids can make several families of one, such as `sku:AB-*` and `sku:XY-*`."""
    literals = (text.encode() for text in layout_of(larger.template).literals)
    doubts = list(dict.fromkeys([*larger.doubts, *smaller.doubts]))
    return replace(
        larger,
        pattern=globs.to_text(b"*".join(map(globs.quote, literals))),
        other_fields=list(dict.fromkeys([*larger.other_fields, *smaller.other_fields])),
        sampled=larger.sampled + smaller.sampled,
        matched=larger.matched + smaller.matched,
        names=[*larger.names, *smaller.names],
        sources=[*larger.sources, *smaller.sources],
        doubts=doubts,
        follow_problem=larger.follow_problem or smaller.follow_problem,
        known_cache=larger.known_cache and smaller.known_cache,
    )


def _with_strays(
    mapped: Mapped, unmapped: Sequence[Unmapped], rows: RowFinder
) -> tuple[Mapped, list[Unmapped]]:
    """The code RL-7 is spelled like a rate limit, and so made a family by itself. It has a row."""
    pattern, index = KeyPattern(mapped.template), mapped.index
    places = [pattern.fields.index(column.name) for column in index.columns]
    asked = {}
    for place, other in enumerate(unmapped):
        is_few = len(other.names) <= max(_MOST_STRAYS * len(mapped.names), 4)
        is_off_limits = other.is_declared or has_secret_marker(globs.to_shape(other.pattern))
        if is_off_limits or not is_few or pattern.select([*other.names]) != [*other.names]:
            continue
        found = (pattern.ids(name, escaped=False) for name in other.names[:_EXAMPLES])
        ids = [tuple(each[n] for n in places) for each in found if each]
        asked[place] = [i for i in ids if all(map(TypedColumn.can_hold, index.columns, i))]
    all_ids = list(dict.fromkeys(ids for each in asked.values() for ids in each))[:MOST_IDS]
    if not all_ids:
        return mapped, list(unmapped)
    there = {ids for _, found in rows.fetch([IndexLookup(index, ["1"], all_ids)]) for ids in found}
    rest = []
    for place, other in enumerate(unmapped):
        with_rows = sum(ids in there for ids in asked.get(place, ()))
        if with_rows and with_rows >= _LEAST_WITH_ROWS * len(other.names[:_EXAMPLES]):
            names, sources = [*mapped.names, *other.names], [*mapped.sources, *other.sources]
            mapped = replace(mapped, names=names, sources=sources)
        else:
            rest.append(other)
    return mapped, rest


def _with_overlap(mapped: Mapped, everything: Sequence[Outcome]) -> Mapped:
    pattern = KeyPattern(mapped.template)
    for other in everything:
        is_harmless = other is mapped or (isinstance(other, Mapped) and other.is_copy)
        if not is_harmless and pattern.select(list(other.names[:_EXAMPLES])):
            reason = f"Its template also fits other keys, of {other.pattern}."
            doubt = Doubt(reason, "May those keys be deleted too?", comparable=True)
            return replace(mapped, doubts=[*mapped.doubts, doubt])
    return mapped
