from cachectl import units
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Unchecked, Verdicts
from cachectl.units import format_duration


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    latencies = node.latencies()
    if not node.info.records("latency_percentiles_"):
        yield Unchecked("latency percentiles need Redis 7 or Valkey, with latency-tracking on")
    elif not node.info.records("cmdstat_"):
        yield Unchecked("this server's INFO has no command statistics")
    slow = [
        each
        for each in latencies
        if each.p99_s >= limits["p99"] and each.calls >= limits["calls"] and each.command != "keys"
    ]
    if slow:
        listed = ", ".join(f"{each.command} {format_duration(each.p99_s)}" for each in slow[:4])
        yield Finding(
            "warning",
            f"Inside the server, the slowest 1% of calls take at least: {listed}. A round trip "
            f"from here takes {format_duration(node.round_trip_s)}.",
            {
                "p99_seconds": {each.command: each.p99_s for each in slow},
                "round_trip_seconds": node.round_trip_s,
            },
            "The commands are slow, not the network. To see which keys they work on:",
            [snapshot.paste.redis_cli(node.endpoint, "SLOWLOG", "GET", "20")],
        )


RULE = Rule(
    id="command-latency",
    severity="warning",
    what="A frequent command is slow at its 99th percentile.",
    why="These times are spent in the server's one main thread, so they delay every other client. "
    "The figures cover all calls since the server's statistics were last reset.",
    fix="Make the values or collections that the command works on smaller, or page through them.",
    check_node=check_node,
    fields=("total_commands_processed",),
    thresholds={
        "p99": Threshold("10ms", units.parse_duration, "reported from here"),
        "calls": Threshold("100", units.parse_count, "fewest calls to judge by"),
    },
)
