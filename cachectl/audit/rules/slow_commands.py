from collections import Counter

from cachectl import units
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Unchecked, Verdicts
from cachectl.servers.info import to_number
from cachectl.units import format_duration


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    if to_number(node.config.get("slowlog-log-slower-than")) < 0:
        yield Unchecked("the slow log is off (slowlog-log-slower-than is negative)")
    slow = [
        call
        for call in node.slow_calls
        if call.took_s >= limits["duration"]
        and call.age_s <= limits["age"]
        and call.command != "KEYS"
    ]
    if slow:
        worst = max(slow, key=lambda call: call.took_s)
        counts = Counter(call.command for call in slow)
        listed = ", ".join(f"{name} ×{count}" for name, count in counts.most_common(4))
        yield Finding(
            "warning" if len(slow) >= limits["calls"] or worst.took_s >= 1 else "info",
            f"Slow calls in the last {format_duration(limits['age'])}: {listed}. The worst, "
            f"{worst.command}, blocked the server for {format_duration(worst.took_s)}.",
            {"calls": dict(counts), "worst_seconds": worst.took_s},
            "Read big collections in pages, and keep scripts short. To see the calls:",
            [snapshot.paste.redis_cli(node.endpoint, "SLOWLOG", "GET", "20")],
        )


RULE = Rule(
    id="slow-commands",
    severity="warning",
    what="Commands have recently blocked the server.",
    why="Every client waits behind a slow command, and those with short timeouts fall through to "
    "the database. Only command names are reported, because arguments hold values.",
    fix="Replace whole-collection reads with HSCAN, SSCAN or ranges, and DEL with UNLINK.",
    check_node=check_node,
    parts=("slowlog",),
    thresholds={
        "duration": Threshold("50ms", units.parse_duration, "shortest call that counts"),
        "age": Threshold("1d", units.parse_duration, "oldest call that counts"),
        "calls": Threshold(
            "10", units.parse_count, "a warning from this many calls; fewer is a note"
        ),
    },
)
