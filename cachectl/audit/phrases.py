"""Wording that several rules share."""

from collections.abc import Iterator

from cachectl.audit.snapshot import Snapshot
from cachectl.findings.rule import Unchecked
from cachectl.keyspace.summary import FamilySummary, Keyspace
from cachectl.units import format_percent, plural


def about(count: float, keyspace: Keyspace) -> str:
    """A number of keys, with its error if it comes from a sample."""
    margin = keyspace.margin(count)
    return f"about {count:,.0f} (±{margin:,})" if margin else f"{count:,.0f}"


def lacking_ttl(stats: FamilySummary, keyspace: Keyspace) -> str:
    name, count = label(stats.pattern), about(stats.without_ttl, keyspace)
    if stats.keys == 1:
        return f"{name} has no TTL"
    verb = "has" if stats.without_ttl == 1 else "have"
    return f"{name}: {count} of {plural(stats.keys, 'key')} {verb} no TTL"


def label(pattern: str) -> str:
    return pattern or "(the empty name)"


def ttl_evidence(stats: FamilySummary, keyspace: Keyspace) -> dict[str, object]:
    return {
        "keys": stats.keys,
        "without_ttl": stats.without_ttl,
        "margin": keyspace.margin(stats.without_ttl),
        "bytes_without_ttl": stats.bytes_without_ttl,
        "kind": stats.family.kind,
        "kind_evidence": stats.family.evidence,
    }


def unseen(keyspace: Keyspace) -> Iterator[Unchecked]:
    """For a rule that one key can break, which only a complete walk can clear."""
    if keyspace.gaps:
        yield Unchecked(f"some keys were not examined: {keyspace.gaps[0]}")
    elif not keyspace.complete:
        share = format_percent(1 / keyspace.weight)
        yield Unchecked(f"only {share} of keys were sampled; --full examines all")


def unseen_without_ttl(snapshot: Snapshot) -> Iterator[Unchecked]:
    """Nothing was missed if the server says that every key has a TTL."""
    if snapshot.keys_without_ttl != 0 or snapshot.unreachable:
        yield from unseen(snapshot.keyspace)
