"""The policy and the limit to advise. Every rule takes them from here, so no two fixes clash.

Only what is known to be cache is ever exposed to eviction, in any of the server's databases.
"""

from collections.abc import Iterator

from cachectl.audit import fixes
from cachectl.audit.snapshot import NodeSnapshot, Resident, Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Unchecked
from cachectl.keynames.kinds import Role
from cachectl.keyspace.summary import FamilySummary
from cachectl.servers.policies import Reach
from cachectl.units import format_size

HEADROOM = 1.35  # RAM for each byte of limit: fragmentation, forks and replication buffers
SLACK = 1.3  # limit for each byte in use, which leaves the server under 80% full
_LEAST_LIMIT_BYTES = 256 << 20
_MOST_LASTING = 0.5  # of the limit, for a volatile policy to have room to work
# Whatever writes these also takes short locks, which a scan seldom meets.
_COME_AND_GO = (Role.LOCK, Role.QUEUE, Role.SESSION, Role.LIMIT, Role.TOKEN, Role.RESULT)


def evictable(stats: FamilySummary, reach: Reach | None) -> int:
    """How many of the family's keys a policy can drop."""
    if reach is Reach.EXPIRING:
        return stats.keys - stats.without_ttl
    return 0 if reach is Reach.NONE else stats.keys


def at_risk(snapshot: Snapshot, reach: Reach | None) -> list[Resident]:
    """The families that a policy can drop, and that are not known to be cache."""
    return [r for r in snapshot.residents() if not r.family.droppable and evictable(r.stats, reach)]


def exposes_state(snapshot: Snapshot, reach: Reach | None) -> bool:
    return any(resident.family.role.marked for resident in at_risk(snapshot, reach))


def is_harmless(snapshot: Snapshot, reach: Reach | None) -> bool:
    if reach is Reach.NONE:
        return True
    coming = any(resident.family.role in _COME_AND_GO for resident in snapshot.residents())
    return snapshot.saw_every_key and not coming and not at_risk(snapshot, reach)


def lasting_bytes(snapshot: Snapshot) -> tuple[float, bool]:
    """What keys without a TTL take, and whether that was measured and not estimated by count."""
    keyspaces = snapshot.keyspaces().values()
    if not snapshot.unexamined and not any("sizes" in each.missing for each in keyspaces):
        return sum(s.bytes_without_ttl or 0 for each in keyspaces for s in each.families), True
    records = [record for node in snapshot.nodes for record in node.databases().values()]
    keys, expiring = (sum(int(r.get(name, 0)) for r in records) for name in ("keys", "expires"))
    return snapshot.total("used_memory") * (keys - expiring) / max(keys, 1), False


def suits_volatile(snapshot: Snapshot) -> bool:
    limit = sum(node.limit_bytes or larger_limit(node) for node in snapshot.nodes)
    return lasting_bytes(snapshot)[0] < _MOST_LASTING * limit


def policy_named(reach: Reach, node: NodeSnapshot) -> str:
    """With the node's way of choosing keys, unless that is at random."""
    way = node.policy.partition("-")[2]
    if way in ("", "random") or (way == "ttl" and reach is Reach.ALL):
        way = "lru"
    return ("noeviction", f"volatile-{way}", f"allkeys-{way}")[reach]


def advised_policy(node: NodeSnapshot, snapshot: Snapshot) -> str:
    """The policy that can be set with no question asked, which may be the present one."""
    if node.reach is None:
        return node.policy
    evicting = node.limit_bytes and node.reach is not Reach.NONE
    choose = _while_evicting if evicting else _before_evicting
    return policy_named(choose(node.reach, snapshot), node)


def _before_evicting(now: Reach, snapshot: Snapshot) -> Reach:
    has_cache = any(resident.family.droppable for resident in snapshot.residents())
    widest = Reach.ALL if now is Reach.NONE and has_cache else now
    if widest is Reach.ALL and not snapshot.own_keys_last and is_harmless(snapshot, Reach.ALL):
        return Reach.ALL
    if widest and suits_volatile(snapshot) and is_harmless(snapshot, Reach.EXPIRING):
        return Reach.EXPIRING if has_cache or not snapshot.holds_state else Reach.NONE
    return Reach.NONE if snapshot.holds_state else now


def _while_evicting(now: Reach, snapshot: Snapshot) -> Reach:
    state = [resident for resident in at_risk(snapshot, now) if resident.family.role.marked]
    only_state = all(resident.family.role.marked for resident in snapshot.residents())
    if any(r.family.certain for r in state) and only_state and snapshot.saw_every_key:
        return Reach.NONE
    if not suits_volatile(snapshot):
        widens = not snapshot.own_keys_last and is_harmless(snapshot, Reach.ALL)
        return Reach.ALL if widens else now
    spares = snapshot.own_keys_last or any(resident.stats.without_ttl for resident in state)
    # Cache that could no longer be evicted would grow, and push out the state that has a TTL.
    crowds = any(not r.family.role.marked and r.stats.without_ttl for r in snapshot.residents())
    shifts = crowds and exposes_state(snapshot, Reach.EXPIRING)
    return Reach.EXPIRING if spares and not shifts else now


def set_policy(node: NodeSnapshot, snapshot: Snapshot) -> list[str]:
    """The commands that set the advised policy; none if that is the present one."""
    policy = advised_policy(node, snapshot)
    if policy == node.policy:
        return []
    lines = fixes.configure(node, snapshot, maxmemory_policy=policy)
    if policy == "noeviction" and 0 < node.limit_bytes < SLACK * node.used_bytes:
        return raise_limit(node, snapshot, *lines)  # or it would refuse writes at once
    return lines


def if_all_cache(snapshot: Snapshot, policy: str, steps: list[str]) -> list[str]:
    """Steps that turn eviction on, where the evidence does not allow that yet."""
    look = []
    if not snapshot.saw_every_key:
        look = fix_lines.comment(
            "A policy applies to every key, but only some keys were examined. To examine all of "
            "them:"
        )
        look.append(snapshot.paste.cachectl("audit", "--full"))
    question = f"Can every key that {policy} may evict be loaded again? If so:"
    return [*look, *fix_lines.undecided(question, steps)]


def larger_limit(node: NodeSnapshot) -> float:
    """For a server that has no limit, or has outgrown it. `size` gives the same figure."""
    if node.limit_bytes:
        return 2 * max(node.limit_bytes, node.used_bytes / SLACK)
    wanted = max(2 * node.used_bytes, _LEAST_LIMIT_BYTES)
    return max(min(wanted, 0.7 * (node.ram_bytes or float("inf"))), SLACK * node.used_bytes)


def raise_limit(node: NodeSnapshot, snapshot: Snapshot, *then: str, limit: float = 0) -> list[str]:
    limit = limit or larger_limit(node)
    steps = [*fixes.configure(node, snapshot, maxmemory=fixes.megabytes(limit)), *then]
    if node.ram_bytes and node.ram_bytes < limit * HEADROOM:
        question = f"Does the machine have {format_size(limit * HEADROOM)} of RAM yet? Then:"
        return fix_lines.undecided(question, steps)
    return steps


def lower_limit(node: NodeSnapshot, snapshot: Snapshot, limit: float) -> list[str]:
    """It is ready only if no key would go for it now, and none but cache any sooner."""
    steps = fixes.configure(node, snapshot, maxmemory=fixes.megabytes(limit))
    roomy = lasting_bytes(snapshot)[0] < _MOST_LASTING * limit * len(snapshot.nodes)
    if (
        limit >= SLACK * node.used_bytes
        and is_harmless(snapshot, node.reach)
        and (roomy or node.reach is not Reach.EXPIRING)
    ):
        return steps
    effect = "writes be refused" if node.reach is Reach.NONE else "keys be evicted"
    return fix_lines.undecided(f"May {effect} above {format_size(limit)}? If so:", steps)


def unjudged(snapshot: Snapshot) -> Iterator[Unchecked]:
    """For a rule about a setting that covers the whole server."""
    for db, why in snapshot.unexamined.items():
        yield Unchecked(f"database {db} was not examined: {why}")
