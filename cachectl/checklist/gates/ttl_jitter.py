from collections.abc import Iterator

from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.checklist.ways import USE_A_FILLED_SERVER
from cachectl.keynames.kinds import Role
from cachectl.units import plural


def judge(evidence: Evidence) -> Iterator[Verdict]:
    yield from evidence.findings("keyspace", "expiry-cliff")
    yield from evidence.settings(lambda s: s.jitter, "", "TTLs have no jitter", "jitter=0.15")
    if any(stats.ttl_s for stats in evidence.snapshot.families(Role.CACHE)):
        keyspace = evidence.snapshot.keyspace
        peak = plural(keyspace.forecast.peak_per_s, "expiry", "expiries")
        sample = ", estimated from a sample" if keyspace.weight > 1 else ""
        yield Verdict("pass", "keyspace", f"No expiry cliff: at most {peak} a second{sample}.")
    else:
        yield Verdict("unknown", "keyspace", "No cache key has a TTL to forecast.")


GATE = Gate(
    id="ttl-jitter",
    holds_when="No expiry cliff lies ahead, and the library's jitter is on.",
    settled_by=(USE_A_FILLED_SERVER,),
    judge=judge,
)
