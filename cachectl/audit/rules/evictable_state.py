from cachectl.audit import phrases
from cachectl.audit.rule import Finding, Limits, Rule, Severity, Verdicts
from cachectl.audit.snapshot import Snapshot
from cachectl.keyspace.kinds import Role

_LOSSES: dict[Role, tuple[Severity, str]] = {
    Role.LOCK: ("critical", "lets two workers in at once"),
    Role.QUEUE: ("critical", "loses jobs"),
    Role.SESSION: ("critical", "logs people out"),
    Role.TOKEN: ("critical", "breaks logins, or revives revoked tokens"),
    Role.STATE: ("critical", "loses data"),
    Role.RESULT: ("warning", "loses job results"),
    Role.LIMIT: ("warning", "resets limits"),
    Role.INDEX: ("warning", "leaves entries that can no longer be invalidated"),
}
_STATE_SERVER = "redis-server --port 6380 --maxmemory-policy noeviction --appendonly yes"


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    evicting = [node for node in snapshot.nodes if node.policy != "noeviction"]
    if not evicting:
        return
    node = min(evicting, key=lambda node: (not node.limit_bytes, node.policy))
    for stats in snapshot.families(*_LOSSES):
        volatile = node.policy.startswith("volatile")
        exposed = stats.keys - stats.without_ttl if volatile else stats.keys
        if exposed <= 0:
            continue
        severity, loss = _LOSSES[stats.family.role]
        when = "" if node.limit_bytes else ", once a limit is set"
        count = f"{phrases.about(exposed, snapshot.keyspace)} key{'s' * (exposed != 1)}"
        advice, fix = _remedy(snapshot)
        yield Finding(
            severity if node.limit_bytes else "warning",
            f"{stats.pattern}: {node.policy} can evict {count}{when}, which {loss}.",
            {
                "policy": node.policy,
                "role": stats.family.role.value,
                "evictable_keys": exposed,
                "evicted_keys": int(snapshot.total("evicted_keys")),
            },
            advice,
            fix,
            stats.pattern,
        )
    yield from phrases.unseen(snapshot.keyspace)


def _remedy(snapshot: Snapshot) -> tuple[str, list[str]]:
    cache = list(snapshot.families(Role.CACHE))
    # The policy covers the keys that were not examined too.
    known = not snapshot.other_databases() and not snapshot.keyspace.gaps
    if (
        known
        and all(stats.without_ttl == stats.keys for stats in snapshot.families(*_LOSSES))
        and (sum(stats.without_ttl for stats in cache) < 0.1 * sum(stats.keys for stats in cache))
    ):
        advice = "None of this state has a TTL, so a volatile policy spares it:"
        return advice, phrases.configure_all(snapshot, maxmemory_policy="volatile-lru")
    if known and not cache:
        advice = "There is no cache here, so nothing should be evicted:"
        return advice, phrases.configure_all(snapshot, maxmemory_policy="noeviction")
    advice = "No policy can tell these from cache. Move them to a Redis that never evicts:"
    return advice, [_STATE_SERVER]


RULE = Rule(
    id="evictable-state",
    severity="critical",
    what="The eviction policy can drop locks, logins, jobs or other state.",
    why="When memory is full, allkeys-* policies drop any key, and volatile-* policies any key "
    "with a TTL, which locks and sessions have. Nothing reports the loss.",
    fix="Keep state on its own server with noeviction; another database number does not help, "
    "since the policy covers the whole server. Where no state has a TTL, volatile-lru is enough. "
    "If a family is really cache, declare that in cachectl.toml.",
    check=check,
    fields=("maxmemory", "maxmemory_policy"),
    parts=("keys",),
)
