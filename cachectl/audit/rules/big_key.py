from cachectl import units
from cachectl.audit import phrases
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.keynames import globs
from cachectl.keynames.frameworks import convention_of
from cachectl.keynames.kinds import Family
from cachectl.keynames.masking import mask
from cachectl.keyspace.summary import ExaminedKey
from cachectl.text import escape
from cachectl.units import format_size

_PRUNE = {
    "list": "trim it with LTRIM",
    "stream": "trim it with XTRIM",
    "zset": "trim it with ZREMRANGEBYRANK",
    "string": "split or compress the value",
}


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    keyspace = snapshot.keyspace
    families = {stats.pattern: stats.family for stats in snapshot.families()}
    by_family: dict[str, list[ExaminedKey]] = {}
    for key in keyspace.biggest:
        if (key.bytes or 0) >= limits["bytes"] and key.pattern in families:
            by_family.setdefault(key.pattern, []).append(key)
    for pattern, keys in by_family.items():
        key, name = keys[0], mask(keys[0].name, pattern)
        more = f" The family has at least {len(keys)} big keys." if len(keys) > 1 else ""
        advice, fix = _remedy(key, families[pattern], snapshot)
        yield Finding(
            "critical" if (key.bytes or 0) >= limits["critical_bytes"] else "warning",
            f"{phrases.label(name)} is a {key.type} of {format_size(key.bytes or 0)}.{more}",
            {"key": name, "type": key.type, "bytes": key.bytes, "big_keys": len(keys)},
            "Reading or deleting the whole key stalls every client, so "
            f"{_PRUNE.get(key.type, 'split it across several keys')}. {advice}",
            [fix],
            pattern,
        )
    yield from phrases.unseen(keyspace)


def _remedy(key: ExaminedKey, family: Family, snapshot: Snapshot) -> tuple[str, str]:
    name, node = mask(key.name, key.pattern), snapshot.nodes[0].endpoint
    if name != escape(key.name) or "\\" in name or name.startswith("-"):
        return "To see its full name:", snapshot.paste.cachectl("audit", "--full", "--reveal-keys")
    follow = ["-c"] if snapshot.mode == "cluster" else []
    # A family's name does not show how each id is spelled: `q:17` is not `q:<digest>`.
    fits = family.basis != "framework" or convention_of(
        globs.to_shape(key.pattern), [key.name], [key.type]
    )
    if family.droppable and fits and key.type == "string":
        return "The key is cache, so you can delete it now:", snapshot.paste.redis_cli(
            node, *follow, "UNLINK", name
        )
    count = {"hash": "HLEN", "list": "LLEN", "set": "SCARD", "zset": "ZCARD", "stream": "XLEN"}
    command = count.get(key.type, "MEMORY USAGE").split()
    return "To watch its size:", snapshot.paste.redis_cli(node, *follow, *command, name)


RULE = Rule(
    id="big-key",
    severity="critical",
    what="A single key is very large.",
    why="Reading, deleting, expiring or evicting a big key blocks the server. In a cluster, the "
    "key also weighs on one shard. The server estimates a collection's size from a few members, "
    "because measuring all of them would block it too. If the members vary in size, the real size "
    "can be twice the estimate.",
    fix="Split or compress the value, or trim the collection. Delete with UNLINK, not DEL, and "
    "turn on the lazyfree-lazy-expire and lazyfree-lazy-eviction settings.",
    check=check,
    parts=("keys", "sizes"),
    thresholds={
        "bytes": Threshold("1mb", units.parse_size, "smallest key reported"),
        "critical_bytes": Threshold("50mb", units.parse_size, "critical from here"),
    },
)
