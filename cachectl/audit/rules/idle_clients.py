from cachectl import units
from cachectl.audit import fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.units import format_duration, plural


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    # Subscribers, blocked workers and replicas are idle by design.
    idle = [
        c for c in node.clients if c.idle_s >= limits["idle"] and not set(c.flags) & set("PbSM")
    ]
    if idle and len(idle) >= limits["clients"]:
        yield Finding(
            "info",
            f"{plural(len(idle), 'connection')} have been idle for over "
            f"{format_duration(limits['idle'])}.",
            {"idle_clients": len(idle), "clients": len(node.clients)},
            "Something may leak connections. To have the server close them:",
            fixes.configure(node, snapshot, timeout=int(limits["idle"])),
        )


RULE = Rule(
    id="idle-clients",
    severity="info",
    what="Many connections have done nothing for a long time.",
    why="They are usually leaked, and each takes a place under maxclients.",
    fix="Share one pool in each process, and set the server's timeout.",
    check_node=check_node,
    parts=("clients",),
    thresholds={
        "idle": Threshold("1h", units.parse_duration, "time without a command"),
        "clients": Threshold("500", units.parse_count, "fewest such connections"),
    },
)
