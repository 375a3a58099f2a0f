"""The families that may be cache, and that nothing evicts or checks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.findings import causes, fix_lines
from cachectl.keynames import globs
from cachectl.keynames.kinds import Role
from cachectl.stale.following import names_all

if TYPE_CHECKING:
    from cachectl.follow.status import TableStatus


def unevicted(evidence: Evidence, table: "TableStatus") -> Iterator[Verdict]:
    """The families that were found to hold its rows, and that none of its templates names."""
    from cachectl.discover.document import fix_for, reasons_of  # it brings psycopg
    from cachectl.follow.keys import is_tag

    excused = [each.pattern for each in evidence.config.families if each.no_evict_reason]
    for family in (evidence.caching or {}).get(table.table, ()):
        is_excused = any(globs.covers(glob, family.pattern) for glob in excused)
        # Nothing shows which keys carry a tag, so such a family is left to `uncovered`.
        if family.followed or is_excused or (family.tagged and any(map(is_tag, table.evict))):
            continue
        fix, reasons = fix_for(family, evidence.snapshot.paste), " ".join(reasons_of(family))
        if family.is_copy:
            reason = f"{family.template} caches {table.table}, and nothing evicts it. {reasons}"
            advice = "Evict its keys as the rows change."
            yield Verdict("fail", "discover", reason.strip(), advice, fix, only_absence=True)
        else:
            reason = f"{family.template} may cache {table.table}, and nothing evicts it. {reasons}"
            yield Verdict(
                "unknown",
                "discover",
                reason,
                "Say in cachectl.toml whether the family is cache or state.",
                fix,
            )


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
        finding = (
            " With --dsn and --yes, the checklist finds out." if evidence.caching is None else ""
        )
        named = causes.listed(patterns, None if evidence.everything else causes.MOST_NAMED)
        yield Verdict(
            "unknown",
            "keyspace",
            f"Neither cachectl follow nor a stale check covers {named}.",
            f"Those families may also cache rows of the tables that are covered.{finding} Add each "
            "family to its table with cachectl follow install --evict, or to the config's "
            "stale_checks.",
            fix_lines.comment(
                "If a family holds no row that must be current, give it a no_evict_reason under "
                "families in cachectl.toml."
            ),
        )
    if templates and (gaps := evidence.snapshot.keyspace.gaps):
        yield Verdict("unknown", "keyspace", f"Some keys were not examined: {gaps[0]}.")
