"""The families that may be cache, and that no followed template or stale check covers."""

from collections.abc import Iterator

from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.findings import causes, fix_lines
from cachectl.keynames.kinds import Role
from cachectl.stale.following import names_all


def all_outside(prefix: str, names: list[bytes]) -> bool:
    return bool(names) and not any(name.startswith(prefix.encode()) for name in names)


def uncovered(evidence: Evidence) -> Iterator[Verdict]:
    """One followed family says nothing of another that holds the same rows."""
    tables = evidence.follower.tables if evidence.follower else ()
    templates = [template for table in tables for template in table.evict]
    templates += [each.template for each in evidence.stale]
    patterns = [
        stats.pattern
        for stats in evidence.snapshot.families(Role.CACHE, Role.UNKNOWN)
        if not stats.family.no_evict_reason
        and not all_outside(evidence.prefix, [key.name for key in stats.examples])
        and not names_all(templates, stats.pattern, [key.name for key in stats.examples])
    ]
    if templates and patterns:
        named = causes.listed(patterns, None if evidence.everything else causes.MOST_NAMED)
        yield Verdict(
            "unknown",
            "keyspace",
            f"No followed template or stale check covers {named}.",
            "They may hold the same rows. Add each to its table with cachectl follow install "
            "--evict, or to the config's stale_checks.",
            fix_lines.comment(
                "If a family holds no row that must be current, give it a no_evict_reason under "
                "families in cachectl.toml."
            ),
        )
    if templates and (gaps := evidence.snapshot.keyspace.gaps):
        yield Verdict("unknown", "keyspace", f"Some keys were not examined: {gaps[0]}.")
