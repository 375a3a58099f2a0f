from cachectl.audit import eviction, fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Unchecked, Verdicts
from cachectl.servers.policies import Reach


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    evicting = [node for node in snapshot.nodes if node.reach is Reach.ALL]
    fix = fix_lines.merged(eviction.set_policy(node, snapshot) for node in evicting)
    if not eviction.suits_volatile(snapshot) or not fix:
        volatile = (
            fixes.configure(n, snapshot, maxmemory_policy=eviction.policy_named(Reach.EXPIRING, n))
            for n in evicting
        )
        fix = fix_lines.undecided(
            "Does every cache key have a TTL yet? Then:", fix_lines.merged(volatile)
        )
    for health in snapshot.filters:
        if health.evictable is None:
            yield Unchecked("the server does not show what it may evict")
        if health.evictable:
            policy = evicting[0].policy
            yield Finding(
                "info" if health.keeper == "follower" else "warning",
                f"{policy} can evict the filter '{health.name}'.",
                {"filter": health.name, "policy": policy},
                "A filter has no TTL, so a volatile policy spares it:",
                fix,
            )


RULE = Rule(
    id="bloom-evictable",
    severity="warning",
    what="The eviction policy can drop a Bloom filter.",
    why="An evicted filter answers 'maybe' for every id, so reads of ids that do not exist reach "
    "the database just when the cache is under pressure. The finding is only a note if 'cachectl "
    "follow run' would rebuild the filter.",
    fix="Use a volatile-* policy, with a TTL on every cache key.",
    check=check,
    parts=("filters",),
)
