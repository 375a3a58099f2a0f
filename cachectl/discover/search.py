"""A whole discovery: scans the names, and tries each family, whole and then in parts."""

import itertools
import random
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from cachectl.config import DeclaredFamily
from cachectl.discover.attempt import Attempts
from cachectl.discover.catalog import read_catalog
from cachectl.discover.lookups import RowFinder
from cachectl.discover.names import KeyGroup
from cachectl.discover.result import Discovery, Mapped, Outcome
from cachectl.discover.settling import settled
from cachectl.discover.splitting import Splitting
from cachectl.errors import CannotFinish
from cachectl.keynames.kinds import Family, Role
from cachectl.keynames.templates import layout_of
from cachectl.keyspace.families import group_names
from cachectl.keyspace.survey import DEFAULT_SAMPLE, Progress, sample_names
from cachectl.servers.postgres import Connection
from cachectl.servers.postgres_catalog import TableName
from cachectl.servers.throttle import DEFAULT_MAX_LOAD
from cachectl.servers.topology import Deployment
from cachectl.stale.following import followed_templates, names_all
from cachectl.stale.runner import DEFAULT_TIMEOUT_S
from cachectl.stale.stored import TOUCHES, ValueReader

_EXAMPLES, _DEEPEST = 20, 12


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
        RowFinder(db, options.timeout_s, options.max_load),
    )
    attempts, done = Attempts(reader, rows, catalog, options.ignored_fields), itertools.count(1)

    def attempt(some: Sequence[KeyGroup]) -> dict[KeyGroup, Outcome]:
        return attempts.outcomes(some, lambda: progress(next(done), len(groups)))

    outcomes = [
        replace(outcome, sources=[group.family.pattern])
        for group, own in Splitting(attempt).outcomes(groups).items()
        for outcome in own
    ]
    mapped, unmapped = settled(outcomes, rows)
    followed = followed_templates(db)
    failures = {index.table: why for index, why in rows.failures.items()}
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


def _groups(names: list[bytes], declared: Sequence[DeclaredFamily]) -> list[KeyGroup]:
    """A pattern of the config gives keys their kind. It may cover keys of several shapes.

    So may a family: `line:*` has both `line:7` and `line:7:3`.
    """
    names = sorted(names)
    random.Random(0).shuffle(names)  # so that the same keys give the same report
    found = group_names(names)
    said = group_names(names, declared) if declared else found
    members: dict[object, list[bytes]] = defaultdict(list)
    families: dict[object, Family] = {}
    for name, family, declaration in zip(names, found, said, strict=True):
        is_declared = declaration.basis == "config"
        depth = min(name.count(b":"), _DEEPEST)
        key = family.pattern, depth, declaration.role if is_declared else None
        if key not in families:
            families[key] = replace(declaration, pattern=family.pattern) if is_declared else family
        members[key].append(name)
    groups = [KeyGroup(family, members[key]) for key, family in families.items()]
    return [group for group in groups if group.family.role is not Role.OWN]


def _is_followed(mapped: Mapped, followed: Mapping[TableName, Sequence[str]] | None) -> bool | None:
    """By a template of its own table, and in the columns that its names hold."""
    if followed is None:
        return None
    columns = set(layout_of(mapped.template).fields)
    templates = [
        each
        for each in followed.get(mapped.index.table.key, ())
        if columns.issuperset(layout_of(each).fields)
    ]
    if mapped.template in templates:
        return True
    return names_all(templates, mapped.pattern, mapped.names[:_EXAMPLES])
