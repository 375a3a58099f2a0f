from cachectl import units
from cachectl.audit import phrases
from cachectl.audit.rule import Finding, Limits, Rule, Threshold, Unchecked, Verdicts
from cachectl.audit.snapshot import Snapshot
from cachectl.keyspace.kinds import Role
from cachectl.units import format_duration, format_size, plural


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    keyspace = snapshot.keyspace
    for stats in snapshot.families(Role.CACHE):
        if not stats.without_ttl or stats.family.no_ttl_reason:
            continue
        size = stats.bytes_without_ttl
        matters = stats.without_ttl >= limits["keys"] or (size or 0) >= limits["bytes"]
        ttl = format_duration(max(round(stats.ttl_s.max / 60), 1) * 60) if stats.ttl_s else "1h"
        yield Finding(
            "warning" if matters else "info",
            phrases.lacking_ttl(stats, keyspace) + (f" ({format_size(size)})." if size else "."),
            phrases.ttl_evidence(stats, keyspace),
            "A missed eviction leaves them stale for good. If they are not cache, say so in "
            "cachectl.toml; if they are, give them a TTL here and where they are written.",
            [phrases.set_missing(snapshot, stats, ttl)],
            stats.pattern,
        )
    exact, seen = snapshot.keys_without_ttl, any(s.without_ttl for s in keyspace.families)
    if exact and not seen and not keyspace.complete:
        yield Unchecked(
            f"the server counts {plural(exact, 'key')} without a TTL, which were not among those "
            "examined; --full finds them"
        )
    else:
        yield from phrases.unseen_without_ttl(snapshot)


RULE = Rule(
    id="missing-ttl",
    severity="warning",
    what="Cache keys never expire.",
    why="A TTL bounds how long a missed invalidation can serve old data, and frees the keys that "
    "nobody reads again. Under a volatile-* policy, a key without one cannot even be evicted.",
    fix="Give the keys that exist a TTL with cachectl rejitter --set-missing, and set one where "
    "they are written. A plain SET over a key removes its TTL. For a family that is meant to "
    "last, declare its kind, or a no_ttl_reason, in cachectl.toml.",
    check=check,
    parts=("keys",),
    thresholds={
        "keys": Threshold("10", units.parse_count, "a warning from this many keys; else a note"),
        "bytes": Threshold("1mb", units.parse_size, "or from this much memory"),
    },
)
