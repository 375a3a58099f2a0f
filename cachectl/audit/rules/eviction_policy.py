from cachectl import units
from cachectl.audit import phrases
from cachectl.audit.rule import Finding, Limits, Rule, Threshold, Verdicts
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.units import format_percent


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    if not node.limit_bytes:
        return  # no-maxmemory's fix sets the policy too
    fill = node.used_bytes / node.limit_bytes
    evidence = {"policy": node.policy, "maxmemory": int(node.limit_bytes), "fill": round(fill, 3)}
    if node.policy.endswith("random"):
        yield Finding(
            "warning",
            f"{node.policy} drops hot keys as readily as cold ones.",
            evidence,
            "Evict the least recently used instead:",
            phrases.configure(
                node, snapshot, maxmemory_policy=node.policy.replace("random", "lru")
            ),
        )
    elif node.policy == "noeviction" and any(snapshot.families()) and not snapshot.holds_state:
        unseen = not snapshot.keyspace.complete or snapshot.other_databases()
        yield Finding(
            "critical" if fill >= limits["critical_fill"] else "warning",
            "The keys examined are all cache, yet noeviction will refuse writes when memory is "
            f"full. It is {format_percent(fill)} full.",
            evidence,
            "Make sure with --full, in each database, that there is no state here. Then:"
            if unseen
            else "Let it evict:",
            phrases.configure(node, snapshot, maxmemory_policy="allkeys-lru"),
        )


RULE = Rule(
    id="eviction-policy",
    severity="critical",
    what="The eviction policy does not suit a cache.",
    why="With noeviction, the default, a full cache refuses every write, so nothing new is cached "
    "and code that does not expect the error fails. The random policies throw away hot keys.",
    fix="Use allkeys-lru for a pure cache, or allkeys-lfu when a few keys take most reads. Keep "
    "noeviction for servers that hold state.",
    check_node=check_node,
    fields=("maxmemory", "maxmemory_policy", "used_memory"),
    parts=("keys",),
    thresholds={"critical_fill": Threshold("85%", units.parse_percent, "critical when this full")},
)
