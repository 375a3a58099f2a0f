from cachectl import units
from cachectl.audit import fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.servers.info import to_number
from cachectl.units import format_duration, plural


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    info = node.info
    show = [snapshot.paste.redis_cli(node.endpoint, "INFO", "replication")]
    if info.text("master_link_status") == "down":
        yield Finding(
            "critical",
            "This replica has lost its primary, so it misses every invalidation.",
            {"down_seconds": info.number("master_link_down_since_seconds")},
            "Check the primary, the network and masterauth; the replica's log says which is at "
            "fault.",
            show,
        )
    if info.text("slave_read_only") == "0":
        yield Finding(
            "warning",
            "This replica accepts writes, which the primary never sees.",
            {"replica_read_only": False},
            "Make the replica read-only:",
            fixes.configure(node, snapshot, replica_read_only="yes"),
        )
    lags = [to_number(replica.get("lag")) for replica in info.replicas()]
    if behind := [lag for lag in lags if lag >= limits["lag"]]:
        yield Finding(
            "warning",
            f"{len(behind)} of {plural(len(lags), 'replica')} have not answered for up to "
            f"{format_duration(max(behind))}.",
            {"lag_seconds": max(behind), "replicas": len(lags)},
            "Those replicas serve stale keys, and a failover would bring deleted keys back.",
            show,
        )
    if (failed := int(info.sum_of_shown("sync_partial_err"))) >= limits["resyncs"]:
        today = info.number("repl_backlog_size")
        backlog = fixes.megabytes(max(4 * (today or 0), 64 << 20))
        yield Finding(
            "warning",
            f"Replicas needed a full copy {plural(failed, 'time')} because they could not resume.",
            {"sync_partial_err": failed, "backlog_bytes": today and int(today)},
            "Each full copy makes the primary fork. A larger backlog lets replicas resume instead:",
            fixes.configure(node, snapshot, repl_backlog_size=backlog),
        )
    if snapshot.mode == "sentinel" and not lags:
        yield Finding(
            "warning",
            "The primary has no replica, so Sentinel has nothing to fail over to.",
            {"replicas": 0},
            "Start or repair a replica, and see it appear here:",
            show,
        )


RULE = Rule(
    id="replication",
    severity="critical",
    what="A replica is cut off, behind, writable, or keeps needing full copies.",
    why="A replica that is behind serves keys that were already invalidated, and keeps them if it "
    "is promoted. Having no replica is not reported, except under Sentinel.",
    fix="Repair the link, keep replicas read-only, and size repl-backlog-size for a minute of "
    "writes.",
    check_node=check_node,
    fields=("role",),
    thresholds={
        "lag": Threshold("10s", units.parse_duration, "time since a replica last answered"),
        "resyncs": Threshold("5", units.parse_count, "failed attempts to resume"),
    },
)
