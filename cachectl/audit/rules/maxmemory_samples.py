from cachectl import units
from cachectl.audit import fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Unchecked, Verdicts
from cachectl.units import plural

_DEFAULT, _NEAR_EXACT = 5, 10


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    if not node.limit_bytes or node.policy == "noeviction" or node.policy.endswith("random"):
        return
    if "maxmemory-samples" not in node.config:
        yield Unchecked("CONFIG does not show maxmemory-samples")
        return
    samples, rate = int(node.config["maxmemory-samples"]), node.hit_rate
    evicted = node.info.number("evicted_keys")
    hurting = evicted and rate is not None and rate < limits["hit_rate"]
    if samples < _DEFAULT or (samples < _NEAR_EXACT and hurting):
        yield Finding(
            "warning" if samples < _DEFAULT else "info",
            f"Each eviction chooses among only {plural(samples, 'key')}, so some hot keys get "
            "evicted.",
            {"maxmemory_samples": samples, "evicted_keys": evicted and int(evicted)},
            "With 10 samples, Redis comes close to picking the best key, for a little more CPU:",
            fixes.configure(node, snapshot, maxmemory_samples=_NEAR_EXACT),
        )


RULE = Rule(
    id="maxmemory-samples",
    severity="warning",
    what="Eviction looks at too few keys to choose well.",
    why="Redis approximates LRU and LFU by sampling. With fewer samples than the default of 5, the "
    "choice is close to random. The default itself is reported only on a cache that evicts and "
    "misses.",
    fix="Set maxmemory-samples to 10.",
    check_node=check_node,
    fields=("maxmemory", "maxmemory_policy"),
    parts=("config",),
    thresholds={
        "hit_rate": Threshold("90%", units.parse_percent, "the default matters below this")
    },
)
