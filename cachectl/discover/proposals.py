"""What a discovery proposes for the config file."""

import re
from collections.abc import Collection, Iterable, Sequence

from cachectl.config import DeclaredFamily, StaleCheck
from cachectl.discover.result import Discovery, Mapped, Outcome
from cachectl.keynames import globs

_EXAMPLES = 200


def families_in(found: Discovery, pattern: str) -> list[Mapped]:
    """Those that make up a family of an audit. Empty if any part of it was not mapped."""
    if any(pattern in each.sources for each in found.unmapped):
        return []
    return [each for each in found.families if pattern in each.sources]


def cache_patterns(
    found: Discovery, declared: Sequence[DeclaredFamily], audited: Collection[str]
) -> list[str]:
    """Globs for the plain copies, where they would call nothing else cache.

    A narrower family of the audit does not stand in the way: it gets an entry of its own.
    """
    others: list[Outcome] = [*found.unmapped, *(f for f in found.families if not f.is_copy)]

    def takes_others(pattern: str) -> bool:
        fits = re.compile(globs.to_regex(pattern)).fullmatch
        return any(
            any(map(fits, other.names[:_EXAMPLES]))
            for other in others
            if other.pattern == pattern
            or not (other.pattern in audited and globs.covers(pattern, other.pattern))
        )

    copies = (each.pattern for each in found.families if each.is_copy and not each.known_cache)
    return [
        pattern
        for pattern in dict.fromkeys(copies)
        if any(map(str.isalnum, pattern))
        and not any(globs.covers(each.pattern, pattern) for each in declared)
        and not takes_others(pattern)
    ]


def new_checks(found: Discovery, existing: Iterable[StaleCheck]) -> list[StaleCheck]:
    """`stale --evict` trusts a check of the config, so only a plain copy gets one."""
    checks = {each.template: each.check for each in found.families if each.is_copy and each.check}
    taken = {each.name for each in existing}
    return [check for name, check in checks.items() if name not in taken]
