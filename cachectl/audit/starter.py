"""A commented config file, written from what a server holds and the user's answers."""

import datetime
from collections.abc import Iterable, Mapping, Sequence

from cachectl import units
from cachectl.audit import fixes
from cachectl.audit.questions import entries, narrowest_first, quoted
from cachectl.audit.snapshot import Snapshot
from cachectl.config import StaleCheck
from cachectl.keynames.kinds import Kind
from cachectl.keyspace.summary import FamilySummary

_MOST_FAMILIES = 60


def answer_lines(answers: Mapping[str, Kind], snapshot: Snapshot, table: str = "families") -> str:
    return "".join("\n".join(["", *entry, ""]) for entry in entries(answers, snapshot, table))


def check_lines(checks: Iterable[StaleCheck], table: str = "stale_checks") -> str:
    pairs = ((quoted(each.key or ""), _quoted_query(each.query or "")) for each in checks)
    return "".join(f"\n[[{table}]]\nkey = {key}\nquery = {query}\n" for key, query in pairs)


def _quoted_query(query: str) -> str:
    """A literal string where TOML allows one, so that $1 reads as it is."""
    return f"'{query}'" if query.isprintable() and "'" not in query else quoted(query)


def summary(stats: FamilySummary) -> str:
    facts = [units.plural(stats.keys, "key"), "/".join(stats.types)]
    if stats.bytes:
        facts.append(units.format_size(stats.bytes))
    if stats.without_ttl:
        facts.append(f"{stats.without_ttl:,} without a TTL")
    return ", ".join(facts)


def starter_config(
    snapshot: Snapshot,
    answers: Mapping[str, Kind],
    checks: Sequence[StaleCheck],
    url: str,
    today: datetime.date,
) -> str:
    keyspace, answered = snapshot.keyspace, answer_lines(answers, snapshot)
    rest = {
        glob: stats
        for stats in list(snapshot.families())[:_MOST_FAMILIES]
        for glob in fixes.selectors(stats)
        if f"pattern = {quoted(glob)}\n" not in answered
    }
    seen = "all its keys" if keyspace.complete else f"a sample of {keyspace.examined:,} keys"
    found = f"\n# Found by 'cachectl discover'. 'cachectl stale' runs them.{check_lines(checks)}"
    if not checks:
        found = ""
    until = today + datetime.timedelta(90)
    return f"""\
# cachectl's settings. 'cachectl man config' describes them.
version = 1

# -u and REDIS_URL come first. Keep the password in REDISCLI_AUTH.
# url = {quoted(url)}

# Tables whose changes must reach the cache through an outbox; [] if there are none.
# critical_tables = ["users"]

# The families found in {seen}. Uncomment one to settle its kind: "cache" can be
# loaded again, so fixes may drop it; "state" must be kept; "index" tells what to invalidate.
# The first match wins, so a narrower pattern must stand above a wider one.
{answered}{"".join(_commented(glob, rest[glob]) for glob in narrowest_first(rest))}{found}
# [thresholds.big-key]
# bytes = "5mb"

# A waiver hides a rule's findings, or with gate = "..." lets a gate pass, until a date.
# [[waivers]]
# rule = "missing-ttl"
# family = "search:*"
# reason = "Why this is acceptable for now"
# until = {until}

# An attestation stands in for evidence that cachectl cannot gather.
# [[attestations]]
# gate = "outbox-invalidation"
# reason = "Debezium evicts from the WAL"
# until = {until}
"""


def _commented(glob: str, stats: FamilySummary) -> str:
    lines = [
        f"[[families]]  # {summary(stats)}",
        f"pattern = {quoted(glob)}",
        f'kind = "{stats.family.kind}"  # {stats.family.evidence}',
    ]
    if stats.lasting and stats.family.kind == "cache":
        lines.append('# no_ttl_reason = "Only if they are meant to last"')
    return "\n" + "".join(f"# {line}\n" for line in lines)
