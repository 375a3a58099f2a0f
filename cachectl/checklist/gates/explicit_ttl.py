from collections.abc import Iterator

from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.keyspace.kinds import Role
from cachectl.units import plural


def judge(evidence: Evidence) -> Iterator[Verdict]:
    yield from evidence.findings("keyspace", "missing-ttl", "lock-without-ttl", "state-without-ttl")
    cache = list(evidence.snapshot.families(Role.CACHE))
    if not cache:
        yield Verdict("unknown", "keyspace", "The database holds no cache keys.")
        return
    keys = plural(sum(stats.keys for stats in cache), "cache key")
    excused = any(stats.without_ttl and stats.family.no_ttl_reason for stats in cache)
    yield Verdict("pass", "keyspace", f"{keys}, each with a TTL{' or a written reason' * excused}.")


GATE = Gate(
    id="explicit-ttl",
    holds_when="Every cache key expires, or its family has a written reason.",
    settled_by="run it with --full on a server that the application has filled.",
    judge=judge,
)
