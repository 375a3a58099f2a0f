"""The TTLs, sizes and hit rates that have changed since a saved audit, by more than chance."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from cachectl.audit.phrases import label
from cachectl.audit.saved import SavedAudit, SavedFamily
from cachectl.audit.snapshot import Snapshot
from cachectl.keyspace.sampling import wilson
from cachectl.keyspace.summary import FamilySummary
from cachectl.report.model import Block, Table
from cachectl.units import format_duration, format_percent, format_size

Measure = Literal["ttl_seconds", "median_ttl_seconds", "without_ttl", "bytes_per_key", "hit_rate"]

_LEAST_KEYS, _LEAST_READS = 10, 100
_LEAST_RATIO, _LEAST_POINTS = 1.25, 0.02
_TTL_SLACK_S = 5
_MOST_SHOWN = 15
_MEASURES: dict[Measure, tuple[str, Callable[[float], str]]] = {
    "ttl_seconds": ("Longest TTL", format_duration),
    "median_ttl_seconds": ("Median TTL", format_duration),
    "without_ttl": ("Keys with no TTL", format_percent),
    "bytes_per_key": ("Size of a key", format_size),
    "hit_rate": ("Hit rate", format_percent),
}


@dataclass(frozen=True)
class Drift:
    family: str | None  # None for the whole server
    measure: Measure
    before: float
    now: float


def drifts(old: SavedAudit, snapshot: Snapshot, seconds: float) -> list[Drift]:
    then = {family.pattern: family for family in old.keyspace.families}
    found = [
        drift
        for stats in snapshot.families()
        if (saved := then.get(stats.pattern)) and min(saved.examined, stats.examined) >= _LEAST_KEYS
        for drift in _of_keys(saved, stats, max(seconds, 0))
    ]
    return [*_hit_rates(old, snapshot), *found]


def _of_keys(saved: SavedFamily, stats: FamilySummary, seconds: float) -> Iterator[Drift]:
    if (was := saved.ttl_seconds) and (now := stats.ttl_s):
        # The longest is the TTL that keys are given. A shorter one shows in the median first.
        if _ttl_differs(was.max, now.max, seconds, was.p50):
            yield Drift(stats.pattern, "ttl_seconds", was.max, now.max)
        elif _ttl_differs(was.p50, now.p50, seconds, was.p50, ratio=2):
            yield Drift(stats.pattern, "median_ttl_seconds", was.p50, now.p50)
    lasting = saved.without_ttl / max(saved.keys, 1), stats.without_ttl / stats.keys
    if _shares_differ(lasting[0], saved.examined, lasting[1], stats.examined):
        yield Drift(stats.pattern, "without_ttl", *lasting)
    if saved.bytes and stats.bytes:
        sizes = saved.bytes / max(saved.keys, 1), stats.bytes / stats.keys
        # Sizes have long tails, so a small sample must differ by more.
        sampled = saved.keys_margin or stats.examined < stats.keys
        chance = 4 / min(saved.examined, stats.examined) ** 0.5 if sampled else 0
        if max(sizes) > (_LEAST_RATIO + chance) * min(sizes):
            yield Drift(stats.pattern, "bytes_per_key", *sizes)


def _ttl_differs(
    was_s: float, now_s: float, passed_s: float, median_s: float, ratio: float = _LEAST_RATIO
) -> bool:
    """What is left of a TTL runs down by itself, for as long as the same keys are there."""
    least_s = was_s - passed_s if passed_s < median_s else was_s / 1.5
    return not least_s / ratio - _TTL_SLACK_S <= now_s <= was_s * ratio + _TTL_SLACK_S


def _shares_differ(before: float, of_before: float, now: float, of_now: float) -> bool:
    margins = (
        wilson(min(share, 1), round(n))[1] for share, n in ((before, of_before), (now, of_now))
    )
    return abs(now - before) > max(sum(margins), _LEAST_POINTS)


def _hit_rates(old: SavedAudit, snapshot: Snapshot) -> Iterator[Drift]:
    counts: list[tuple[str | None, float, float, float, float]] = []
    counting = [str(node.endpoint) for node in snapshot.nodes if node.counts_lookups]
    if [node.address for node in old.server.nodes] == counting:
        hits = sum(node.hits for node in old.server.nodes)
        misses = float(sum(node.keyspace_misses for node in old.server.nodes))
        new_hits, new_misses = (
            sum(n.hits for n in snapshot.nodes),
            sum(n.misses for n in snapshot.nodes),
        )
        restarted = new_misses < misses or new_hits < hits - 1
        since = (new_hits, new_misses) if restarted else (new_hits - hits, new_misses - misses)
        counts.append((None, hits, misses, max(since[0], 0), since[1]))
    then = {each.pattern: each for each in old.traffic.families} if old.traffic else {}
    for each in snapshot.shown_traffic.families if snapshot.shown_traffic else ():
        if saved := then.get(each.family.pattern):
            counts.append((saved.pattern, saved.hits, saved.misses, each.hits, each.misses))
    for family, hits, misses, new_hits, new_misses in counts:
        reads, new_reads = hits + misses, new_hits + new_misses
        if min(reads, new_reads) >= _LEAST_READS and _shares_differ(
            hits / reads, reads, new_hits / new_reads, new_reads
        ):
            yield Drift(family, "hit_rate", hits / reads, new_hits / new_reads)


def drift_blocks(found: Sequence[Drift]) -> Iterator[Block]:
    rows = []
    for drift in found[:_MOST_SHOWN]:
        title, shown = _MEASURES[drift.measure]
        family = label(drift.family) if drift.family else "(the server)"
        rows.append((family, title, shown(drift.before), shown(drift.now)))
    if rows:
        yield Table(("Family", "What changed", "Before", "Now"), rows, text_columns=2)
