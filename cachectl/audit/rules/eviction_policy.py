from cachectl import units
from cachectl.audit import eviction, fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Severity, Threshold, Verdicts
from cachectl.servers.policies import Reach
from cachectl.units import format_percent

_FILLING = 0.6


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    fill = node.used_bytes / node.limit_bytes if node.limit_bytes else 0
    evidence = {"policy": node.policy, "maxmemory": int(node.limit_bytes), "fill": round(fill, 3)}
    ready = eviction.set_policy(node, snapshot)
    if ready and not node.limit_bytes:
        return  # no-maxmemory's fix sets the policy too
    if node.policy.endswith("random"):
        message = f"{node.policy} drops hot keys as readily as cold ones."
        yield Finding("warning", message, evidence, "Use a policy that keeps hot keys:", ready)
    kinds = {resident.family.kind for resident in snapshot.residents()}
    if node.reach is not Reach.NONE or "cache" not in kinds:
        return
    # Beside state noeviction is the lesser harm, until the cache is what fills the server.
    if snapshot.holds_state and not (fill > _FILLING and _is_mostly_cache(snapshot)):
        return
    advice, fix, asks = (
        "Every key that the server would evict is known to be cache, so turn eviction on:",
        ready,
        [],
    )
    if not ready:
        reach = Reach.EXPIRING if kinds != {"cache"} or snapshot.own_keys_last else Reach.ALL
        policy = eviction.policy_named(reach, node)
        asks = [resident.stats for resident in eviction.at_risk(snapshot, reach)]
        advice = f"With {policy}, the server would evict keys instead. "
        if reach < Reach.ALL:
            advice += (
                "That policy never evicts keys without a TTL, so writes still fail if those fill "
                "the memory. "
            )
        if asks:
            advice += "Check first: a key that has a TTL may still be unsafe to evict early."
        steps = fixes.configure(node, snapshot, maxmemory_policy=policy)
        fix = eviction.if_all_cache(snapshot, policy, steps)
    if eviction.exposes_state(snapshot, Reach.EXPIRING):
        advice = (
            "Any other policy could evict this server's state, such as locks or sessions. Give the "
            "cache a server of its own."
        )
        fix, asks = fix_lines.comment("Start a second server with allkeys-lru for the cache."), []
    pressed = not (ready or snapshot.holds_state) and fill * eviction.SLACK > 1
    if pressed:
        fix = [*fix_lines.comment("To make room now:"), *eviction.raise_limit(node, snapshot), *fix]
    severity: Severity = "critical" if fill >= limits["critical_fill"] else "warning"
    when = f"full. Memory is now {format_percent(fill)} full" if node.limit_bytes else "at a limit"
    yield Finding(
        "info" if snapshot.holds_state else severity,  # memory-full then raises the alarm
        f"This server holds cache, yet noeviction will refuse writes when memory is {when}.",
        evidence,
        advice.strip(),
        fix,
        asks=asks,
        limit_bytes=eviction.larger_limit(node) if pressed else None,
    )
    yield from eviction.unjudged(snapshot)


def _is_mostly_cache(snapshot: Snapshot) -> bool:
    residents = list(snapshot.residents())
    cache = sum(r.stats.keys for r in residents if r.family.kind == "cache")
    return cache > sum(r.stats.keys for r in residents) / 2


RULE = Rule(
    id="eviction-policy",
    severity="critical",
    what="The eviction policy does not suit a cache.",
    why="With noeviction, the default, a full cache refuses every write, so nothing new is cached "
    "and code that does not expect the error fails. The random policies throw away hot keys.",
    fix="Use allkeys-lru for a pure cache, or allkeys-lfu when a few keys take most reads. Use "
    "volatile-lru beside Bloom filters, or other keys that must last and have no TTL. Keep "
    "noeviction for servers that hold state. The report's fix is ready to paste only when every "
    "key was examined, and every key that the policy could evict is known to be cache. A TTL alone "
    "does not prove that a key is cache.",
    check_node=check_node,
    fields=("maxmemory", "maxmemory_policy", "used_memory"),
    parts=("keys",),
    thresholds={"critical_fill": Threshold("85%", units.parse_percent, "critical when this full")},
)
