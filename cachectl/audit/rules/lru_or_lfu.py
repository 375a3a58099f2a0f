from cachectl import units
from cachectl.audit import eviction, fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.units import format_percent, plural


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    evicted, rate = int(node.info.need("evicted_keys")), node.hit_rate
    if not node.policy.endswith("lru") or evicted < limits["evicted_keys"] or rate is None:
        return
    # LFU drops the newest keys first, which a lock or a login often is.
    exposes = any(r.family.kind != "cache" for r in eviction.at_risk(snapshot, node.reach))
    if rate < limits["hit_rate"] and not exposes and not eviction.set_policy(node, snapshot):
        yield Finding(
            "info",
            f"{node.policy} has evicted {plural(evicted, 'key')}, and the hit rate is "
            f"{format_percent(rate)}.",
            {"policy": node.policy, "evicted_keys": evicted, "hit_rate": round(rate, 4)},
            "If keys that are read once push out popular ones, LFU does better. Try it, and "
            "compare the hit rate:",
            fixes.configure(node, snapshot, maxmemory_policy=node.policy.replace("lru", "lfu")),
        )


RULE = Rule(
    id="lru-or-lfu",
    severity="info",
    what="An LRU cache is evicting and missing, and LFU may suit it better.",
    why="LRU keeps whatever was touched last, so a crawler or a batch job can flush the popular "
    "keys. LFU keeps what is read often. LRU is still better when popularity changes quickly, "
    "and only a trial can tell which holds.",
    fix="Switch to the matching LFU policy, which needs no restart, and compare hit rates.",
    check_node=check_node,
    fields=("maxmemory_policy", "evicted_keys", "keyspace_hits", "keyspace_misses"),
    thresholds={
        "evicted_keys": Threshold("1000", units.parse_count, "fewest evictions that count"),
        "hit_rate": Threshold("90%", units.parse_percent, "reported below this"),
    },
)
