"""Wording and fixes that several rules share."""

import math
from collections.abc import Iterator

from cachectl.audit.rule import Unchecked
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.bloom.health import FilterHealth
from cachectl.bloom.layout import Origin
from cachectl.keyspace import globs
from cachectl.keyspace.kinds import Role
from cachectl.keyspace.summary import FamilyStats, Keyspace
from cachectl.units import format_percent, plural

_MIB = 1 << 20


class Setting(str):
    """A fix that is a line of configuration, and no command."""


def about(count: float, keyspace: Keyspace) -> str:
    """A number of keys, with its error if it comes from a sample."""
    margin = keyspace.margin(count)
    return f"about {count:,.0f} (±{margin:,})" if margin else f"{count:,.0f}"


def lacking_ttl(stats: FamilyStats, keyspace: Keyspace) -> str:
    name, count = label(stats.pattern), about(stats.without_ttl, keyspace)
    if stats.keys == 1:
        return f"{name} has no TTL"
    verb = "has" if stats.without_ttl == 1 else "have"
    return f"{name}: {count} of {plural(stats.keys, 'key')} {verb} no TTL"


def label(pattern: str) -> str:
    return pattern or "(the empty name)"


def ttl_evidence(stats: FamilyStats, keyspace: Keyspace) -> dict[str, object]:
    return {
        "keys": stats.keys,
        "without_ttl": stats.without_ttl,
        "margin": keyspace.margin(stats.without_ttl),
        "bytes_without_ttl": stats.bytes_without_ttl,
    }


def unseen(keyspace: Keyspace) -> Iterator[Unchecked]:
    """For a rule that one key can break, which only a complete walk can clear."""
    if keyspace.gaps:
        yield Unchecked(f"some keys were not examined: {keyspace.gaps[0]}")
    elif not keyspace.complete:
        share = format_percent(1 / keyspace.weight)
        yield Unchecked(f"beyond the {share} of keys sampled; --full examines all")


def unseen_without_ttl(snapshot: Snapshot) -> Iterator[Unchecked]:
    """Nothing was missed if the server says that every key has a TTL."""
    if snapshot.keys_without_ttl != 0 or snapshot.unreachable:
        yield from unseen(snapshot.keyspace)


def configure(node: NodeSnapshot, snapshot: Snapshot, **settings: object) -> list[str]:
    """CONFIG SET commands, or where there is no CONFIG, the settings for the provider's console."""
    pairs = [(name.replace("_", "-"), str(value)) for name, value in settings.items()]
    if node.missing.get("config", "").startswith("the server has no"):
        return [Setting(f"{name} {value}") for name, value in pairs]
    return [snapshot.paste.redis_cli(node.endpoint, "CONFIG", "SET", *pair) for pair in pairs]


def configure_all(snapshot: Snapshot, **settings: object) -> list[str]:
    lines = (line for node in snapshot.nodes for line in configure(node, snapshot, **settings))
    return list(dict.fromkeys(lines))


def megabytes(size_bytes: float) -> str:
    return f"{math.ceil(size_bytes / _MIB)}mb"


def rejitter(snapshot: Snapshot, pattern: str, *options: str, state: bool = False) -> str:
    """The command for one family alone, though its glob may match others too."""
    others = [
        word
        for stats in (snapshot.families() if state else snapshot.families(Role.CACHE))
        if globs.covers(pattern, stats.pattern) and not globs.covers(stats.pattern, pattern)
        for word in ("--except", stats.pattern)
    ]
    return snapshot.paste.cachectl("rejitter", *options, *others, operand=pattern)


def set_missing(snapshot: Snapshot, stats: FamilyStats, ttl: str) -> str:
    """The command that gives a TTL to the family's keys that have none, and moves no other."""
    state = stats.family.kind != "cache"
    options = [*["--include-state"] * state, "--set-missing", ttl, "--missing-only"]
    return rejitter(snapshot, stats.pattern, *options, state=state)


def rebuild(snapshot: Snapshot, health: FilterHealth) -> str:
    """The command that built a filter, as far as the filter remembers it."""
    origin = health.filter.origin if health.filter else Origin(table=health.name)
    source = ["--query", origin.query] if origin.query else ["--table", origin.table or health.name]
    if not origin.query:
        source += [word for column in origin.columns for word in ("--column", column)]
        source += ["--where", origin.where] if origin.where else []
    return snapshot.paste.cachectl("bloom", "build", *source, "--name", health.name)
