"""What a discovery proposes for the config file."""

from collections.abc import Iterable

from cachectl.config import StaleCheck
from cachectl.discover.result import Discovery, Mapped
from cachectl.keyspace.summary import FamilySummary


def families_in(found: Discovery, stats: FamilySummary) -> list[Mapped]:
    """Those that make up an audit's family. Empty if any part of it was not mapped."""
    if any(stats.pattern in each.sources for each in found.unmapped):
        return []
    return [each for each in found.families if stats.pattern in each.sources]


def is_cache(found: Discovery, stats: FamilySummary) -> bool:
    families = families_in(found, stats)
    return bool(families) and all(each.is_copy for each in families)


def new_checks(found: Discovery, existing: Iterable[StaleCheck]) -> list[StaleCheck]:
    """`stale --evict` trusts a check of the config, so only a plain copy gets one."""
    checks = {each.template: each.check for each in found.families if each.is_copy and each.check}
    taken = {each.name for each in existing}
    return [check for name, check in checks.items() if name not in taken]
