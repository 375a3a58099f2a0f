from collections.abc import Iterator

from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.checklist.ways import EXAMINE_ALL, USE_A_FILLED_SERVER
from cachectl.keynames.kinds import Role
from cachectl.units import plural


def judge(evidence: Evidence) -> Iterator[Verdict]:
    rules = ("missing-ttl", "lock-without-ttl", "state-without-ttl")
    verdicts = list(evidence.findings("keyspace", *rules))
    yield from verdicts
    families = evidence.snapshot.families(Role.CACHE, Role.UNKNOWN)
    cache = [s for s in families if s.family.kind == "cache" or s.family.no_ttl_reason]
    if not cache:
        if not verdicts:
            yield Verdict("unknown", "keyspace", "The database holds no cache keys.")
        return
    keys = plural(sum(stats.keys for stats in cache), "cache key")
    excused = any(stats.without_ttl and stats.family.no_ttl_reason for stats in cache)
    what = "a TTL or a written reason" if excused else "a TTL"
    yield Verdict("pass", "keyspace", f"{keys}, each with {what}.")


GATE = Gate(
    id="explicit-ttl",
    holds_when="Every cache key expires, or its family has a written reason.",
    settled_by=(EXAMINE_ALL, USE_A_FILLED_SERVER),
    judge=judge,
)
