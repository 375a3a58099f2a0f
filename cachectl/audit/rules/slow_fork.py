from cachectl import units
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.units import format_duration


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    took_s = node.info.need("latest_fork_usec") / 1e6
    if took_s >= limits["duration"]:
        yield Finding(
            "warning",
            f"The last fork froze the server for {format_duration(took_s)}.",
            {"seconds": took_s},
            "Save from a replica, or use smaller shards. To see why the server forks:",
            [snapshot.paste.redis_cli(node.endpoint, "INFO", "persistence")],
        )


RULE = Rule(
    id="slow-fork",
    severity="warning",
    what="Forking, to save or to sync a replica, freezes the server for too long.",
    why="Clients with short timeouts take the pause for an outage, and go to the database.",
    fix="Turn off snapshots on a pure cache, save from a replica, or use smaller shards.",
    check_node=check_node,
    fields=("latest_fork_usec",),
    thresholds={"duration": Threshold("250ms", units.parse_duration, "reported from here")},
)
