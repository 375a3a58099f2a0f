"""A whole discovery: scans the names, and tries each family, whole and then in parts."""

import itertools
import random
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from cachectl.config import DeclaredFamily
from cachectl.discover.attempt import Attempts, Outcome
from cachectl.discover.catalog import read_catalog
from cachectl.discover.lookups import Rows
from cachectl.discover.names import Group
from cachectl.discover.result import Discovery, Doubt, Mapped, Unmapped
from cachectl.errors import CannotFinish
from cachectl.keynames import globs
from cachectl.keynames.kinds import Family, Role
from cachectl.keynames.templates import layout_of
from cachectl.keyspace.families import group_names
from cachectl.keyspace.survey import DEFAULT_SAMPLE, Progress, sample_names
from cachectl.servers.postgres import Connection
from cachectl.servers.postgres_catalog import TableName
from cachectl.servers.throttle import DEFAULT_MAX_LOAD
from cachectl.servers.topology import Deployment
from cachectl.stale.following import followed_templates, names_all
from cachectl.stale.keys import KeyPattern
from cachectl.stale.runner import DEFAULT_TIMEOUT_S
from cachectl.stale.stored import TOUCHES, ValueReader

_FIRST_PARTS, _MOST_PARTS = 4, 1000
_EXAMPLES = 20


@dataclass(frozen=True)
class DiscoveryOptions:
    sample: int = DEFAULT_SAMPLE
    max_load: float = DEFAULT_MAX_LOAD
    timeout_s: float = DEFAULT_TIMEOUT_S
    families: Sequence[DeclaredFamily] = ()
    ignored_fields: Collection[str] = ()


def discover(
    deployment: Deployment,
    db: Connection,
    options: DiscoveryOptions,
    progress: Progress = lambda *_: None,
) -> Discovery:
    if deployment.unreachable:
        raise CannotFinish(next(iter(deployment.unreachable.values())))
    catalog = read_catalog(db)
    names, weight = sample_names(deployment, options.sample, options.max_load)
    groups = _groups(names, options.families)
    reader, rows = (
        ValueReader(deployment, options.max_load),
        Rows(db, options.timeout_s, options.max_load),
    )
    attempts, done = Attempts(reader, rows, catalog, options.ignored_fields), itertools.count(1)

    def attempt(some: Sequence[Group]) -> dict[Group, Outcome]:
        return attempts.outcomes(some, lambda: progress(min(next(done), len(groups)), len(groups)))

    whole = attempt(groups)
    parts = {group: _parts_of(group, whole[group]) for group in groups}
    tried = attempt([part for each in parts.values() for part in each[:_FIRST_PARTS]])
    parts = {
        group: each
        for group, each in parts.items()
        if _are_telling([tried[part] for part in each[:_FIRST_PARTS]], whole[group])
    }
    tried |= attempt(
        [part for each in parts.values() for part in each[_FIRST_PARTS:]][:_MOST_PARTS]
    )
    outcomes: list[Outcome] = []
    for group in groups:
        own = _of_parts(group, parts[group], tried) if group in parts else [whole[group]]
        outcomes += (replace(each, sources=[group.family.pattern]) for each in own)
    mapped, unmapped = _settled(outcomes)
    followed = followed_templates(db)
    failures = {index.table.label: why for index, why in rows.failures.items()}
    return Discovery(
        families=[replace(each, followed=_is_followed(each, followed)) for each in mapped],
        unmapped=unmapped,
        weight=weight,
        tables=catalog.tables,
        tables_left_out=catalog.left_out | failures,
        queries=rows.queries,
        lookups=rows.ids,
        notes=[TOUCHES] if reader.touches and groups else [],
    )


def _groups(names: list[bytes], declared: Sequence[DeclaredFamily]) -> list[Group]:
    """A pattern of the config gives keys their kind. It may cover keys of several shapes."""
    names = sorted(names)
    random.Random(0).shuffle(names)  # so that the same keys give the same report
    found = group_names(names)
    said = group_names(names, declared) if declared else found
    members: dict[tuple[str, Role | None], list[bytes]] = defaultdict(list)
    families: dict[tuple[str, Role | None], Family] = {}
    for name, family, declaration in zip(names, found, said, strict=True):
        is_declared = declaration.basis == "config"
        key = family.pattern, declaration.role if is_declared else None
        if key not in families:
            families[key] = replace(declaration, pattern=family.pattern) if is_declared else family
        members[key].append(name)
    groups = [Group(family, members[key]) for key, family in families.items()]
    return [group for group in groups if group.family.role is not Role.OWN]


def _parts_of(group: Group, outcome: Outcome) -> list[Group]:
    """If it may be several families that look alike."""
    is_mapped = isinstance(outcome, Mapped)
    if not group.family.may_be_cache or (isinstance(outcome, Mapped) and _is_plain(outcome)):
        return []
    if (not is_mapped or _has_star(outcome)) and (parts := group.by_label()):
        return parts
    parts = group.by_kind_of_id()
    return parts if len(parts) > 1 else []


def _is_plain(mapped: Mapped) -> bool:
    return mapped.matched == mapped.sampled and not _has_star(mapped)


def _has_star(outcome: Outcome) -> bool:
    return isinstance(outcome, Mapped) and "*" in outcome.template


def _source(mapped: Mapped) -> tuple[str, tuple[str, ...]]:
    return mapped.table, layout_of(mapped.template).fields


def _are_telling(parts: Sequence[Outcome], whole: Outcome) -> bool:
    """Whether the parts show more than the whole did."""
    sources = [_source(each) for each in parts if isinstance(each, Mapped)]
    if isinstance(whole, Unmapped) or not sources:
        return bool(sources)
    if _has_star(whole):  # a star that only tells users apart must not be spelled out
        return set(sources) != {_source(whole)}
    return sources != [_source(whole)] * len(parts)


def _of_parts(
    group: Group, parts: Sequence[Group], tried: Mapping[Group, Outcome]
) -> list[Outcome]:
    """Those that were not mapped stay together, since what tells them apart may be private."""
    outcomes: list[Outcome] = []
    rest: dict[str, list[bytes]] = defaultdict(list)
    for part in parts:
        outcome = tried.get(part)
        if isinstance(outcome, Mapped):
            outcomes.append(outcome)
        else:
            rest[outcome.reason if outcome else "there are too many families to try"] += part.names
    for reason, names in rest.items():
        outcomes.append(Unmapped(group.family.pattern, f"for some of its keys, {reason}", names))
    return outcomes


def _settled(outcomes: Sequence[Outcome]) -> tuple[list[Mapped], list[Unmapped]]:
    """One family for each template, with only the names that fit it."""
    unmapped = [each for each in outcomes if isinstance(each, Unmapped)]
    by_template: dict[tuple[str, str], Mapped] = {}
    for each in sorted(outcomes, key=lambda each: -len(each.names)):
        if isinstance(each, Unmapped):
            continue
        if each.check:
            fitting = KeyPattern(each.template).select(list(each.names))
            if len(fitting) < len(each.names):
                others = list(set(each.names).difference(fitting))
                why = f"some of its keys do not fit {each.template}"
                unmapped.append(Unmapped(each.pattern, why, others, sources=each.sources))
            each = replace(each, names=fitting)
        key = each.template, each.table
        by_template[key] = _joined(by_template[key], each) if key in by_template else each
    everything: list[Outcome] = [*by_template.values(), *unmapped]
    mapped = [_with_overlap(each, everything) for each in by_template.values()]
    return (
        sorted(mapped, key=lambda each: (-len(each.names), each.template)),
        sorted(unmapped, key=lambda each: (-len(each.names), each.pattern)),
    )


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


def _with_overlap(mapped: Mapped, everything: Sequence[Outcome]) -> Mapped:
    """A text field takes anything up to a colon, so `page/{slug}` also names `page/home/draft`."""
    if not (mapped.has_text_id and mapped.check):
        return mapped
    pattern = KeyPattern(mapped.template)
    for other in everything:
        is_harmless = other is mapped or (isinstance(other, Mapped) and other.is_copy)
        if not is_harmless and pattern.select(list(other.names[:_EXAMPLES])):
            reason = f"Its template also fits keys of {other.pattern} that are no such copies."
            doubt = Doubt(reason, "May those keys be deleted too?", comparable=True)
            return replace(mapped, doubts=[*mapped.doubts, doubt])
    return mapped


def _is_followed(mapped: Mapped, followed: Mapping[TableName, Sequence[str]] | None) -> bool | None:
    """By a template of its own table, and in the columns that its names hold."""
    if followed is None:
        return None
    columns = set(layout_of(mapped.template).fields)
    templates = [
        each
        for each in followed.get(mapped.table_key, ())
        if columns.issuperset(layout_of(each).fields)
    ]
    if mapped.template in templates:
        return True
    return names_all(templates, mapped.pattern, mapped.names[:_EXAMPLES])
