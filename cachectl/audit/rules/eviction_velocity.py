from cachectl import units
from cachectl.audit import eviction
from cachectl.audit.rule import Finding, Limits, Rule, Threshold, Verdicts
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.units import format_duration


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    rate = node.evictions_per_s
    if not rate or rate < limits["keys_per_second"]:
        return
    turnover_s = sum(int(record.get("keys", 0)) for record in node.databases().values()) / rate
    if turnover_s < limits["turnover"]:
        yield Finding(
            "critical" if turnover_s < limits["critical_turnover"] else "warning",
            f"During the audit it evicted {rate:,.0f} keys a second, which replaces the whole "
            f"cache every {format_duration(turnover_s)}.",
            {"keys_per_second": round(rate), "turnover_seconds": round(turnover_s, 1)},
            "Keys are gone before they are read again. Cache less, or raise the limit:",
            eviction.raise_limit(node, snapshot),
            limit_bytes=eviction.larger_limit(node),
        )


RULE = Rule(
    id="eviction-velocity",
    severity="critical",
    what="Keys are evicted so fast that the cache turns over in minutes.",
    why="A full cache that evicts slowly is healthy. One that replaces itself in less time than "
    "its TTLs is too small for its working set, and the database pays the difference.",
    fix="Add memory, or stop caching the family that is written most and read least.",
    check_node=check_node,
    fields=("evicted_keys", "maxmemory"),
    parts=("evictions",),
    thresholds={
        "keys_per_second": Threshold("10", units.parse_count, "slowest rate that counts"),
        "turnover": Threshold("30m", units.parse_duration, "reported when shorter"),
        "critical_turnover": Threshold("1m", units.parse_duration, "critical when shorter"),
    },
)
