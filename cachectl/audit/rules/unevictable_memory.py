from cachectl import units
from cachectl.audit import eviction
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.servers.policies import Reach
from cachectl.units import format_percent, format_size


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    nodes, limit = snapshot.nodes, snapshot.total("maxmemory")
    if not all(node.reach is Reach.EXPIRING and node.limit_bytes for node in nodes):
        return
    stuck, measured = eviction.lasting_bytes(snapshot)
    if stuck < limits["share"] * limit:
        return
    policy, advised = nodes[0].policy, None
    if eviction.advised_policy(nodes[0], snapshot).startswith("allkeys"):
        advice = "Everything here is known to be cache, so let any key be evicted:"
        fix = fix_lines.merged(eviction.set_policy(node, snapshot) for node in nodes)
    else:
        advice = (
            "Give a TTL to the keys that are cache, trim the other keys, or raise the memory limit:"
        )
        fix = fix_lines.merged(eviction.raise_limit(node, snapshot) for node in nodes)
        advised = max(map(eviction.larger_limit, nodes))
    yield Finding(
        "critical" if stuck >= limits["critical_share"] * limit else "warning",
        "Keys without a TTL take "
        f"{format_size(stuck)}{'' if measured else ' (estimated by count)'}, which is "
        f"{format_percent(stuck / limit)} of the memory limit. {policy} cannot evict them.",
        {"bytes": round(stuck), "measured": measured, "maxmemory": int(limit), "policy": policy},
        advice,
        fix,
        limit_bytes=advised,
    )


RULE = Rule(
    id="unevictable-memory",
    severity="critical",
    what="Keys without a TTL are filling a cache that evicts only keys with one.",
    why="Under volatile-* policies, keys without a TTL squeeze out the rest of the cache. When "
    "nothing evictable is left, writes fail with OOM.",
    fix="Give cache keys a TTL. If the server holds nothing but cache, use allkeys-lru.",
    check=check,
    fields=("maxmemory", "maxmemory_policy", "used_memory"),
    parts=("keys",),
    thresholds={
        "share": Threshold("50%", units.parse_percent, "of maxmemory held by such keys"),
        "critical_share": Threshold("75%", units.parse_percent, "critical from here"),
    },
)
