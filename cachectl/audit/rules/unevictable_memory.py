from cachectl import units
from cachectl.audit import phrases
from cachectl.audit.rule import Finding, Limits, Rule, Threshold, Verdicts
from cachectl.audit.snapshot import Snapshot
from cachectl.keyspace.kinds import Role
from cachectl.units import format_percent, format_size


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    if not all(n.policy.startswith("volatile") and n.limit_bytes for n in snapshot.nodes):
        return
    families, limit = snapshot.keyspace.families, snapshot.total("maxmemory")
    measured = "sizes" not in snapshot.keyspace.missing and not snapshot.other_databases()
    if measured:
        stuck = float(sum(stats.bytes_without_ttl or 0 for stats in families))
    else:
        records = [record for node in snapshot.nodes for record in node.databases().values()]
        keys, expiring = (sum(int(r.get(n, 0)) for r in records) for n in ("keys", "expires"))
        stuck = snapshot.total("used_memory") * (keys - expiring) / max(keys, 1)
    if stuck < limits["share"] * limit:
        return
    cache = [stats for stats in snapshot.families(Role.CACHE) if stats.without_ttl]
    if not snapshot.holds_state and not snapshot.other_databases():
        advice = "Everything here looks like cache, so let any key be evicted:"
        fix = phrases.configure_all(snapshot, maxmemory_policy="allkeys-lru")
    elif cache:
        advice = "Give the cache keys a TTL, so that they can be evicted:"
        fix = [phrases.set_missing(snapshot, s, "1h") for s in cache[:3]]
    else:
        advice = "Trim the state, or if the machine has the memory, raise the limit:"
        doubled = phrases.megabytes(2 * limit / len(snapshot.nodes))
        fix = phrases.configure_all(snapshot, maxmemory=doubled)
    policy = snapshot.nodes[0].policy
    yield Finding(
        "critical" if stuck >= limits["critical_share"] * limit else "warning",
        f"Keys without a TTL take {format_size(stuck)}{'' if measured else ' (estimated by count)'}"
        f", {format_percent(stuck / limit)} of the limit, and {policy} cannot evict them.",
        {"bytes": round(stuck), "measured": measured, "maxmemory": int(limit), "policy": policy},
        advice,
        fix,
    )


RULE = Rule(
    id="unevictable-memory",
    severity="critical",
    what="Keys without a TTL are filling a cache that evicts only keys with one.",
    why="Under volatile-* policies they squeeze out the rest of the cache, and when nothing "
    "evictable is left, writes fail with OOM.",
    fix="Give cache keys a TTL. If the server holds nothing but cache, use allkeys-lru.",
    check=check,
    fields=("maxmemory", "maxmemory_policy", "used_memory"),
    parts=("keys",),
    thresholds={
        "share": Threshold("50%", units.parse_percent, "of maxmemory held by such keys"),
        "critical_share": Threshold("75%", units.parse_percent, "critical from here"),
    },
)
