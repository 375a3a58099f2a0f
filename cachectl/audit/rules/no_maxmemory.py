import math

from cachectl import units
from cachectl.audit import phrases
from cachectl.audit.rule import Finding, Limits, Rule, Threshold, Verdicts
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.units import format_size


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    if node.limit_bytes:
        return
    machine = node.info.number("total_system_memory") or math.inf
    # Never under what is in use: that would evict, or refuse writes, on the spot.
    limit = max(min(max(2 * node.used_bytes, 256 << 20), 0.7 * machine), 1.1 * node.used_bytes)
    settings = {"maxmemory": phrases.megabytes(limit)}
    known = snapshot.keyspace.complete and not snapshot.other_databases()
    if node.policy == "noeviction" and known and not snapshot.holds_state:
        settings["maxmemory_policy"] = "allkeys-lru"
    yield Finding(
        "critical" if node.used_bytes >= limits["critical_share"] * machine else "warning",
        f"There is no memory limit, and {format_size(node.used_bytes)} is in use.",
        {"used_memory": int(node.used_bytes), "policy": node.policy},
        "It will grow until the kernel kills it. Set a limit that leaves room for forks:",
        phrases.configure(node, snapshot, **settings),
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
