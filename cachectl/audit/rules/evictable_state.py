from cachectl.audit import eviction, fixes, phrases
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Resident, Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Cause, Finding, Limits, Severity, Verdicts
from cachectl.keynames.kinds import Role
from cachectl.servers.policies import Reach
from cachectl.units import plural

_LOSSES: dict[Role, tuple[Severity, str]] = {
    Role.LOCK: ("critical", "lets two workers in at once"),
    Role.QUEUE: ("critical", "loses jobs"),
    Role.SESSION: ("critical", "logs people out"),
    Role.TOKEN: ("critical", "breaks logins, or repeats requests"),
    Role.DENYLIST: ("critical", "revives revoked tokens"),
    Role.STATE: ("critical", "loses data"),
    Role.RESULT: ("warning", "loses job results"),
    Role.LIMIT: ("warning", "resets limits"),
    Role.INDEX: ("warning", "leaves entries that can no longer be invalidated"),
    Role.UNKNOWN: ("warning", "loses data, unless the keys are cache"),
}
_MOVE = (
    "Start a second server with noeviction, persistence and a password. Keep sessions, queues and "
    "locks there. Copy the keys that must last with MIGRATE."
)


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    evicting = [node for node in snapshot.nodes if node.reach]
    if not evicting:
        return
    node = max(evicting, key=lambda node: (bool(node.limit_bytes), node.reach))
    exposed = [r for r in eviction.at_risk(snapshot, node.reach) if r.family.role in _LOSSES]
    advice, fix = _remedy(node, exposed, snapshot)
    by_words_alone = not any(resident.family.certain for resident in exposed)
    when = "" if node.limit_bytes else ", once a limit is set"
    rate = sum(each.evictions_per_s for each in snapshot.nodes)
    evicted = snapshot.total_if_shown("evicted_keys")
    so_far = _so_far(rate, evicted)
    verb = "is evicting now, from among" if rate else "can evict"
    headline = (
        f"{node.policy} {verb} keys of {{families}} that are not known to be cache{when}.{so_far}"
    )
    for resident in sorted(exposed, key=lambda each: list(_LOSSES).index(each.family.role)):
        stats, family = resident.stats, resident.family
        keys, (severity, loss) = eviction.evictable(stats, node.reach), _LOSSES[family.role]
        name = phrases.label(stats.pattern)
        if resident.db != snapshot.db:
            name += f" (database {resident.db})"
        noun = "key" if keys == 1 else "keys"
        count = f"{phrases.about(keys, snapshot.keyspaces()[resident.db])} {noun}"
        yield Finding(
            severity if node.limit_bytes and family.certain else "warning",
            f"{name}: {node.policy} {verb} {count}{when}, which {loss}.{so_far}",
            {
                "policy": node.policy,
                "db": resident.db,
                "role": family.role.value,
                "kind_evidence": family.evidence,
                "evictable_keys": keys,
                "evicted_keys": evicted and int(evicted),
                "evictions_per_second": round(rate, 1),
            },
            advice,
            fix,
            stats.pattern,
            Cause(headline, f"Eviction {loss}", name),
            asks=[stats] if family.kind == "unknown" or by_words_alone else [],
        )
    for keyspace in snapshot.keyspaces().values():
        yield from phrases.unseen(keyspace)
    yield from eviction.unjudged(snapshot)


def _so_far(rate: float, evicted: float | None) -> str:
    if rate:
        return f" The server drops {plural(max(round(rate), 1), 'key')} a second."
    return f" The server has already dropped {plural(evicted, 'key')}." if evicted else ""


def _remedy(
    node: NodeSnapshot, exposed: list[Resident], snapshot: Snapshot
) -> tuple[str, list[str]]:
    policy = eviction.advised_policy(node, snapshot)
    ready = fix_lines.merged(eviction.set_policy(each, snapshot) for each in snapshot.nodes)
    if policy == "noeviction":
        return "These keys may be state, which cannot be loaded again, so turn eviction off:", ready
    expiring = any(r.stats.without_ttl < r.stats.keys for r in exposed)
    if node.reach is Reach.ALL and policy.startswith("volatile"):
        if not expiring:
            return "None of these keys has a TTL, so a volatile policy spares them:", ready
        advice = (
            "A volatile policy spares the keys that have no TTL. No evicting policy spares the "
            "keys that have a TTL."
        )
        return advice, [*ready, *fix_lines.comment(f"For the keys with a TTL: {_MOVE}")]
    if not expiring and eviction.suits_volatile(snapshot):
        volatile = eviction.policy_named(Reach.EXPIRING, node)
        steps = (fixes.configure(n, snapshot, maxmemory_policy=volatile) for n in snapshot.nodes)
        question = "Must these keys be kept, and does every cache key have a TTL? If so:"
        advice = "None of these keys has a TTL, so a volatile policy would spare them."
        return advice, fix_lines.undecided(question, fix_lines.merged(steps))
    return "No policy can spare these keys and still evict the cache.", fix_lines.comment(_MOVE)


RULE = Rule(
    id="evictable-state",
    severity="critical",
    what="The eviction policy can drop locks, logins, jobs, or keys of unknown kind.",
    why="When memory is full, allkeys-* policies drop any key, and volatile-* policies drop any "
    "key with a TTL. Locks and sessions have TTLs, and nothing reports their loss. The rule checks "
    "every database, since they share the policy. The finding is not critical if only a word in "
    "the keys' names suggests that they are state.",
    fix="Keep state (keys that cannot be loaded again) on its own server with noeviction. Another "
    "database number does not help, since the policy covers the whole server. Where no state has a "
    "TTL, volatile-lru is enough. If a family is really cache, declare that in cachectl.toml.",
    check=check,
    fields=("maxmemory", "maxmemory_policy"),
    parts=("keys",),
)
