from cachectl.audit import phrases
from cachectl.audit.rule import Finding, Limits, Rule, Verdicts
from cachectl.audit.snapshot import Snapshot
from cachectl.keyspace.kinds import Role


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    cache = list(snapshot.families(Role.CACHE))
    expiring = sum(s.without_ttl for s in cache) < 0.1 * sum(s.keys for s in cache)
    node = snapshot.nodes[0]
    for health in snapshot.filters:
        if health.evictable:
            volatile = node.policy.replace("allkeys", "volatile")
            first = "" if expiring else "First give every cache key a TTL. "
            yield Finding(
                "info" if health.keeper == "follower" else "warning",
                f"{node.policy} can evict the filter '{health.name}'.",
                {"filter": health.name, "policy": node.policy},
                f"{first}A filter has no TTL, so a volatile policy spares it:",
                phrases.configure_all(snapshot, maxmemory_policy=volatile),
            )


RULE = Rule(
    id="bloom-evictable",
    severity="warning",
    what="The eviction policy can drop a Bloom filter.",
    why="An evicted filter answers 'maybe' for every id, so the database loses its guard just when "
    "the cache is under pressure. It is only a note if a follower would build it again.",
    fix="Use a volatile-* policy, with a TTL on every cache key.",
    check=check,
    parts=("filters",),
)
