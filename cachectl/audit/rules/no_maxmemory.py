from cachectl import units
from cachectl.audit import eviction, fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.servers.policies import reach_of
from cachectl.units import format_size


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    if node.limit_bytes:
        return
    limit, policy = eviction.larger_limit(node), eviction.advised_policy(node, snapshot)
    fix, asks = eviction.raise_limit(node, snapshot), []
    # The limit is what sets an evicting policy to work.
    if eviction.is_harmless(snapshot, reach_of(policy)):
        fix = [*eviction.set_policy(node, snapshot), *fix]
    else:
        steps = fixes.configure(node, snapshot, maxmemory=fixes.megabytes(limit))
        fix = eviction.if_all_cache(
            snapshot, policy, [*eviction.set_policy(node, snapshot), *steps]
        )
        exposed = eviction.at_risk(snapshot, reach_of(policy))
        asks = [resident.stats for resident in exposed if not resident.family.role.marked]
    critical = node.ram_bytes and limits["critical_share"] * node.ram_bytes <= node.used_bytes
    yield Finding(
        "critical" if critical else "warning",
        f"There is no memory limit, and {format_size(node.used_bytes)} is in use.",
        {"used_memory": int(node.used_bytes), "policy": node.policy},
        "Redis can grow until the kernel kills it. Set a limit that leaves room for forks:",
        fix,
        asks=asks,
        limit_bytes=limit,
    )


RULE = Rule(
    id="no-maxmemory",
    severity="critical",
    what="The server has no memory limit.",
    why="Nothing is ever evicted, whatever the policy. The server grows until the machine swaps "
    "or the kernel kills it, and the database then takes every read.",
    fix="Set maxmemory to at most 70% of the memory that the machine or container has.",
    check_node=check_node,
    fields=("maxmemory", "used_memory"),
    thresholds={
        "critical_share": Threshold("70%", units.parse_percent, "critical at this share of RAM")
    },
)
