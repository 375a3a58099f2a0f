from dataclasses import replace

from cachectl import units
from cachectl.audit import fixes, phrases
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Cause, Finding, Limits, Threshold, Unchecked, Verdicts
from cachectl.keynames.kinds import Role
from cachectl.keyspace.summary import FamilySummary
from cachectl.units import format_duration, format_size, plural

_ASK = (
    "If these keys are cache, one missed invalidation leaves a key stale for good. If they are "
    "not, a TTL would delete real data. Say which in cachectl.toml. The next audit then gives a "
    "fix, or drops this finding."
)


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    keyspace = snapshot.keyspace
    for stats in snapshot.families(Role.CACHE, Role.UNKNOWN):
        if stats.fields_expire is None:
            yield Unchecked("hashes may have TTLs on their fields (grant +hrandfield +hpttl)")
        elif stats.lasting and not stats.family.no_ttl_reason:
            yield _finding(stats, snapshot, limits)
    exact, seen = snapshot.keys_without_ttl, any(s.without_ttl for s in keyspace.families)
    if exact and not seen and not keyspace.complete:
        yield Unchecked(
            f"the server counts {plural(exact, 'key')} without a TTL, which were not among those "
            "examined; --full finds them"
        )
    else:
        yield from phrases.unseen_without_ttl(snapshot)


def _finding(stats: FamilySummary, snapshot: Snapshot, limits: Limits) -> Finding:
    keyspace, family, size = snapshot.keyspace, stats.family, stats.bytes_without_ttl
    matters = stats.without_ttl >= limits["keys"] or (size or 0) >= limits["bytes"]
    ttl = format_duration(max(round(stats.ttl_s.max / 60), 1) * 60) if stats.ttl_s else "1h"
    finding = Finding(
        "warning" if matters else "info",
        phrases.lacking_ttl(stats, keyspace) + (f" ({format_size(size)})." if size else "."),
        phrases.ttl_evidence(stats, keyspace),
        "These keys are cache, so one missed invalidation leaves a key stale for good. Set a TTL "
        "in the code that writes them, and give the existing keys a TTL:",
        fixes.set_missing(snapshot, stats, ttl)
        or fix_lines.comment(
            "No pattern picks out these keys, so set a TTL where they are written."
        ),
        stats.pattern,
    )
    if family.droppable:
        return finding
    effect = "No key has a TTL" if stats.without_ttl == stats.keys else "Some keys have no TTL"
    headline = "Keys without a TTL are in {families} that may or may not be cache."
    cause = Cause(headline, effect, phrases.label(stats.pattern))
    return replace(finding, advice=_ASK, fix=[], cause=cause, asks=[stats])


RULE = Rule(
    id="missing-ttl",
    severity="warning",
    what="Keys that are cache, or of unknown kind, never expire.",
    why="A TTL bounds how long a missed invalidation can serve old data, and frees the keys that "
    "nobody reads again. Under a volatile-* policy, a key without one cannot even be evicted.",
    fix="Say in cachectl.toml whether each family is cache; cachectl init asks you. Give existing "
    "cache keys a TTL with cachectl rejitter --set-missing. Also set a TTL in the code that writes "
    "them, since a plain SET removes a key's TTL. If a family is meant to last, give it a "
    "no_ttl_reason.",
    check=check,
    parts=("keys",),
    thresholds={
        "keys": Threshold(
            "10", units.parse_count, "a warning from this many keys; fewer is a note"
        ),
        "bytes": Threshold("1mb", units.parse_size, "also a warning from this much memory"),
    },
)
