from dataclasses import replace

from cachectl import units
from cachectl.audit import eviction
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.units import format_duration


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    rate = node.evictions_per_s
    if not rate or rate < limits["keys_per_second"]:
        return
    turnover_s = sum(int(record.get("keys", 0)) for record in node.databases().values()) / rate
    if turnover_s >= limits["turnover"]:
        return
    finding = Finding(
        "critical" if turnover_s < limits["critical_turnover"] else "warning",
        f"During the audit the server evicted {rate:,.0f} keys a second. That rate replaces the "
        f"whole cache every {format_duration(turnover_s)}.",
        {"keys_per_second": round(rate), "turnover_seconds": round(turnover_s, 1)},
        "Keys are evicted before they are read again. Cache less, or raise the memory limit:",
        eviction.raise_limit(node, snapshot),
        limit_bytes=eviction.larger_limit(node),
    )
    yield _by_the_curve(finding, node, snapshot)


def _by_the_curve(finding: Finding, node: NodeSnapshot, snapshot: Snapshot) -> Finding:
    curve = snapshot.curve
    if not (curve and (best := curve.worth_buying)):
        return finding
    today, shown = curve.at(1), best if best.factor > 1 else curve.known[-1]
    measured = replace(
        finding,
        message=f"{finding.message} With {shown.factor:g}× the memory, the hit rate would go from "
        f"{today.hit_rate:.1%} to {shown.hit_rate:.1%}.",
        evidence={**finding.evidence, "factor": shown.factor, "predicted_hit_rate": shown.hit_rate},
    )
    if best.factor > 1:
        limit = best.factor * node.limit_bytes
        fix = eviction.raise_limit(node, snapshot, limit=limit)
        return replace(measured, advice="Raise the limit:", fix=fix, limit_bytes=limit)
    advice = (
        "More memory would gain little. Stop caching keys that are written but not read. To find "
        "them:"
    )
    return replace(measured, advice=advice, fix=[snapshot.paste.cachectl("top")], limit_bytes=None)


RULE = Rule(
    id="eviction-velocity",
    severity="critical",
    what="Keys are evicted so fast that the cache turns over in minutes.",
    why="A full cache that evicts slowly is healthy. A cache that evicts its keys before their "
    "TTLs end is too small for its working set, so the database gets extra reads.",
    fix="Add memory, or stop caching the family that is written most and read least. With "
    "--observe, audit chooses the limit to advise from the measured hit rate at each size.",
    check_node=check_node,
    fields=("evicted_keys", "maxmemory"),
    parts=("evictions",),
    thresholds={
        "keys_per_second": Threshold("10", units.parse_count, "slowest rate that counts"),
        "turnover": Threshold("30m", units.parse_duration, "reported when shorter"),
        "critical_turnover": Threshold("1m", units.parse_duration, "critical when shorter"),
    },
)
