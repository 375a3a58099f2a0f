from cachectl import units
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.units import format_size


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    if len(snapshot.nodes) < 2:
        return
    top = max(snapshot.nodes, key=lambda node: node.used_bytes)
    others = (snapshot.total("used_memory") - top.used_bytes) / (len(snapshot.nodes) - 1)
    if top.used_bytes >= limits["ratio"] * others and top.used_bytes - others >= limits["bytes"]:
        tagged = [stats.pattern for stats in snapshot.families() if "{" in stats.pattern][:3]
        cause = f"hash tags, as in {', '.join(tagged)}" if tagged else "a big key or uneven slots"
        yield Finding(
            "warning",
            f"{top.endpoint} holds {format_size(top.used_bytes)}, and the other shards "
            f"{format_size(others)} on average.",
            {"used_memory": {str(node.endpoint): int(node.used_bytes) for node in snapshot.nodes}},
            f"That shard will evict keys while the others still have room. Look for {cause}. To "
            "see slots and keys:",
            [snapshot.paste.redis_cli(top.endpoint, "--cluster", "info", str(top.endpoint))],
        )


RULE = Rule(
    id="cluster-skew",
    severity="warning",
    what="One shard holds far more than the others.",
    why="Each shard has its own memory limit and CPU, so the fullest shard sets the cluster's "
    "capacity.",
    fix="Use finer hash tags, split big keys, or move slots with redis-cli --cluster rebalance.",
    check=check,
    fields=("used_memory",),
    thresholds={
        "ratio": Threshold("2", units.parse_number, "times the mean of the other shards"),
        "bytes": Threshold("10mb", units.parse_size, "least difference"),
    },
)
