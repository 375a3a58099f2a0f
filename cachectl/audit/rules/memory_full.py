from cachectl import units
from cachectl.audit import eviction
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.servers.info import to_number
from cachectl.servers.policies import Reach
from cachectl.units import format_percent, format_size


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    if node.reach is not Reach.NONE or not node.limit_bytes:
        return
    if not snapshot.holds_state and any(r.family.kind == "cache" for r in snapshot.residents()):
        return  # eviction-policy reports it
    fill = node.used_bytes / node.limit_bytes
    if fill >= limits["fill"]:
        refused = int(to_number(node.info.record("errorstat_OOM").get("count"))) or None
        so_far = f" Writes refused so far: {refused:,}." if refused else ""
        if refused is None and "total_error_replies" in node.info:
            refused = 0
        yield Finding(
            "critical" if fill >= limits["critical_fill"] else "warning",
            f"Memory is {format_percent(fill)} full. At the limit of "
            f"{format_size(node.limit_bytes)}, the noeviction policy refuses writes.{so_far}",
            {"fill": round(fill, 3), "maxmemory": int(node.limit_bytes), "refused": refused},
            "This server may hold keys that cannot be loaded again, so keep eviction off. Raise "
            "the memory limit:",
            eviction.raise_limit(node, snapshot),
            limit_bytes=eviction.larger_limit(node),
        )


RULE = Rule(
    id="memory-full",
    severity="critical",
    what="A server that may hold state and never evicts is nearly full.",
    why="At the limit every write fails, logins and new jobs too. A full cache that evicts is "
    "normal, and is not reported.",
    fix="Raise maxmemory, move the cache keys to another server, or trim the largest families.",
    check_node=check_node,
    fields=("maxmemory", "maxmemory_policy", "used_memory"),
    parts=("keys",),
    thresholds={
        "fill": Threshold("80%", units.parse_percent, "of maxmemory in use"),
        "critical_fill": Threshold("90%", units.parse_percent, "critical from here"),
    },
)
