from cachectl import units
from cachectl.audit import eviction
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.units import format_size


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    info = node.info
    machine = node.ram_bytes
    forks = bool(
        node.config.get("save")
        or any(map(info.number, ("aof_enabled", "connected_slaves", "total_forks")))
    )
    size = node.limit_bytes or node.used_bytes
    factor = limits["factor"] if forks else limits["factor_without_forks"]
    if machine and size * factor > machine:
        limit = 0.99 * machine / factor
        reason = "copy-on-write during a fork" if forks else "fragmentation and buffers"
        yield Finding(
            "critical" if node.used_bytes * factor > machine else "warning",
            f"Redis may use {format_size(size)} of the machine's {format_size(machine)}, which "
            f"leaves too little for {reason}.",
            {"bytes": int(size), "total_system_memory": int(machine), "forks": forks},
            "Add RAM, or lower the memory limit. Above the new limit, the server evicts keys or "
            "refuses writes:",
            eviction.lower_limit(node, snapshot, limit),
            limit_bytes=limit if limit >= eviction.SLACK * node.used_bytes else None,
        )


RULE = Rule(
    id="fork-headroom",
    severity="critical",
    what="The memory limit leaves the machine no room for a fork.",
    why="Saving, rewriting the AOF and syncing a replica all fork, and each page written meanwhile "
    "is copied. INFO shows the machine's RAM. If Redis runs in a container with a lower limit, set "
    "machine_memory in cachectl.toml.",
    fix="Keep maxmemory under three quarters of RAM, or under half if writes are heavy.",
    check_node=check_node,
    fields=("total_system_memory", "maxmemory", "used_memory"),
    thresholds={
        "factor": Threshold("1.35", units.parse_number, "RAM needed for each byte of limit"),
        "factor_without_forks": Threshold(
            "1.15", units.parse_number, "the same, if the server never forks"
        ),
    },
)
