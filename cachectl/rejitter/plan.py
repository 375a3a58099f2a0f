"""Finds the keys to change and predicts the result, changing nothing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from cachectl.errors import CannotFinish, UsageError
from cachectl.keynames import globs
from cachectl.keyspace.forecast import ExpiryCounter, Forecast, Integers
from cachectl.keyspace.summary import FamilySummary
from cachectl.keyspace.survey import Progress, count_keys
from cachectl.rejitter.deadlines import DENIED, NO_TTL, Deadlines, Outcome
from cachectl.rejitter.rate import window_for
from cachectl.rejitter.request import Keys, RejitterRequest, decide
from cachectl.rejitter.selection import Selection
from cachectl.rejitter.spool import Spool
from cachectl.servers.scan import BATCH, scan
from cachectl.servers.topology import Deployment

CHUNK = 5000  # keys read, journalled and swapped together
_SAMPLE = 50_000


class _Sample:
    """Every `stride`th name of each node, with its family. The stride doubles when it is full."""

    def __init__(self, nodes: int) -> None:
        self.stride = 1
        self.by_node: list[list[tuple[bytes, int]]] = [[] for _ in range(nodes)]
        self._seen = [0] * nodes

    def add(self, place: int, names: list[bytes], families: Integers) -> None:
        taken = slice(-self._seen[place] % self.stride, None, self.stride)
        self.by_node[place] += zip(names[taken], families[taken].tolist(), strict=True)
        self._seen[place] += len(names)
        if sum(map(len, self.by_node)) > _SAMPLE:
            self.by_node, self.stride = [kept[::2] for kept in self.by_node], self.stride * 2

    @property
    def weight(self) -> float:
        return sum(self._seen) / max(sum(map(len, self.by_node)), 1)


@dataclass(frozen=True)
class FamilyPlan:
    stats: FamilySummary
    changing: int
    getting_ttl: int  # of those


@dataclass(frozen=True)
class RejitterPlan:
    request: RejitterRequest  # with its window chosen
    nodes: list[Deadlines]
    spool: Spool[tuple[int, list[bytes]]]  # a node's place, and names that may change
    matched: int
    left_alone: Counter[Outcome]  # for their kind or their name; exact
    expected: Counter[Outcome]  # with the rest, which are scaled up if `sampled`
    before: Forecast
    after: Forecast
    sampled: bool
    families: list[FamilyPlan]  # those that change come first
    reads_values: bool  # some TTLs end after the expiries in their values, so each must be read

    @property
    def candidates(self) -> int:
        return self.matched - self.left_alone.total()

    @property
    def idle(self) -> bool:
        """Whether it is certain that nothing would change."""
        return not self.candidates or not (self.sampled or self.expected[Outcome.CHANGED])

    @property
    def given_ttls(self) -> list[str]:
        """The families that would pass for cache once they have the TTLs that this gives."""
        given = (each.stats.family for each in self.families if each.getting_ttl)
        return [f.pattern for f in given if f.kind != "cache" and f.basis in ("none", "type")]

    @property
    def given_for_s(self) -> tuple[float, float]:
        """The shortest and the longest TTL that a key without one gets."""
        ttl_s = self.request.set_missing_s or 0
        back_ms, width_ms = self.request.spread.window_ms(np.array([round(ttl_s * 1000)]))
        return ttl_s - back_ms[0] / 1000, ttl_s + (width_ms[0] - back_ms[0]) / 1000


def make_plan(deployment: Deployment, request: RejitterRequest, progress: Progress) -> RejitterPlan:
    deployment.require_writable()
    clustered = deployment.mode == "cluster"
    nodes = [Deadlines(node, request.max_load, clustered=clustered) for node in deployment.nodes]
    for node in nodes if request.set_missing_s else ():
        node.require("TYPE")
    selection = Selection(request)
    for place, names in _matches(nodes, request.pattern, progress):
        selection.add(place, names)
    selection.classify(deployment, nodes)

    spool, sample = Spool[tuple[int, list[bytes]]](), _Sample(len(nodes))
    counts = np.zeros((len(selection.families), len(Outcome)), np.int64)
    for place, names, families, outcomes in selection.outcomes():
        np.add.at(counts, (families, outcomes), 1)
        if outcomes.any():
            free = outcomes == Outcome.CHANGED
            names, families = list(compress(names, free.tolist())), families[free]
        spool.add((place, names))
        sample.add(place, names, families)
    left_alone = +Counter(dict(zip(Outcome, counts.sum(axis=0).tolist(), strict=True)))
    del left_alone[Outcome.CHANGED]

    candidates = counts[:, Outcome.CHANGED]
    holding = [
        stats
        for stats, free in zip(selection.families, candidates.tolist(), strict=True)
        if free and stats.inner_expiry
    ]
    if holding and request.spread.direction != "earlier":
        raise _cannot_go_later(holding)
    reads_values = any(stats.inner_expiry and stats.inner_expiry.lags for stats in holding)

    by_node = [[name for name, _ in kept] for kept in sample.by_node]
    names = [name for kept in by_node for name in kept]
    old_ms = np.concatenate([node.read(kept) for node, kept in zip(nodes, by_node, strict=True)])
    if (names or left_alone[Outcome.DENIED]) and (old_ms == DENIED).all():
        raise CannotFinish(
            f"the ACL does not let this user change the keys that match {request.pattern}",
            "Nothing was changed. Grant write access to them, as with ~*.",
        )
    keys = Keys(names, old_ms)
    if reads_values:
        inner_ms = [node.read_inner(kept) for node, kept in zip(nodes, by_node, strict=True)]
        keys = replace(keys, inner_ms=np.concatenate(inner_ms))
    now_ms = deployment.nodes[0].now_ms()
    before = _forecast(keys.ends_ms(old_ms), now_ms, sample.weight)
    if request.spread.max_rate:
        request = _for_rate(request, keys, now_ms, sample.weight)
    predicted, new_ms = decide(request, keys, request.spread.hashes(names), now_ms)
    drawn = np.bincount(predicted, minlength=len(Outcome))
    expected = Counter({outcome: round(drawn[outcome] * sample.weight) for outcome in Outcome})
    families = np.array([family for kept in sample.by_node for _, family in kept], np.int64)
    changing = predicted == Outcome.CHANGED
    return RejitterPlan(
        request,
        nodes,
        spool,
        matched=int(counts.sum()),
        left_alone=left_alone,
        expected=expected + left_alone,
        before=before,
        after=_forecast(keys.ends_ms(new_ms), now_ms, sample.weight),
        sampled=sample.stride > 1,
        families=_by_family(
            request,
            selection.families,
            candidates,
            (families, families[changing], families[changing & (old_ms == NO_TTL)]),
        ),
        reads_values=reads_values,
    )


def _cannot_go_later(holding: list[FamilySummary]) -> UsageError:
    named = [f"{s.pattern} ({s.inner_expiry.format})" for s in holding[:3] if s.inner_expiry]
    more = f" and {len(holding) - len(named)} more" if len(holding) > len(named) else ""
    return UsageError(
        f"the values of {', '.join(named)}{more} hold their own expiry, so a longer TTL would not "
        "delay any miss",
        "Nothing was changed. Use --direction earlier, or leave them out with --except.",
    )


def _matches(
    nodes: list[Deadlines], pattern: str, progress: Progress
) -> Iterator[tuple[int, list[bytes]]]:
    """Chunks of names, from each node in turn so that one can rest while another works."""
    total, done, glob = sum(count_keys(n.node) for n in nodes), 0, globs.from_text(pattern)
    scans = {place: scan(n.node.open_link(), n.throttle, glob) for place, n in enumerate(nodes)}
    found: list[list[bytes]] = [[] for _ in nodes]
    while scans:
        for place in list(scans):
            names = next(scans[place], None)
            found[place] += names or []
            if names is None:
                del scans[place]
            # The first names teach the families. Each costs far more than a later one, so they
            # come in small chunks.
            enough = CHUNK if done > CHUNK else 1
            if found[place] and (names is None or len(found[place]) >= enough):
                yield place, found[place]
                found[place] = []
            done += BATCH
            progress(min(done, total), total)


def _forecast(deadlines_ms: Integers, now_ms: int, weight: float) -> Forecast:
    counter = ExpiryCounter(now_ms)
    counter.add(deadlines_ms[deadlines_ms >= 0])
    return counter.forecast(weight)


def _for_rate(request: RejitterRequest, keys: Keys, now_ms: int, weight: float) -> RejitterRequest:
    hashes = request.spread.hashes(keys.names)

    def with_window(seconds: int) -> RejitterRequest:
        # With no window, only keys that have no TTL can change.
        spread = replace(request.spread, seconds=seconds or 1)
        return replace(request, spread=spread, missing_only=request.missing_only or not seconds)

    def outcome(seconds: int) -> Forecast:
        new_ms = decide(with_window(seconds), keys, hashes, now_ms)[1]
        return _forecast(keys.ends_ms(new_ms), now_ms, weight)

    return with_window(window_for(request.spread.max_rate or 0, outcome))


def _by_family(
    request: RejitterRequest,
    families: list[FamilySummary],
    candidates: Integers,
    sampled: tuple[Integers, Integers, Integers],
) -> list[FamilyPlan]:
    """`sampled` has the family of each key of the sample: all, changing, and getting a TTL."""
    drawn, changing, given = (np.bincount(each, minlength=len(families)) for each in sampled)
    plans = []
    for place, stats in enumerate(families):
        free = int(candidates[place])
        if drawn[place]:
            weight = free / drawn[place]
            plan = FamilyPlan(stats, round(changing[place] * weight), round(given[place] * weight))
        else:  # too small for the sample, and must still be listed
            lasting = min(stats.without_ttl, free) if request.set_missing_s else 0
            moving = 0 if request.missing_only else min(stats.keys - stats.without_ttl, free)
            plan = FamilyPlan(stats, lasting + moving, lasting)
        if stats.keys:
            plans.append(plan)
    return sorted(plans, key=lambda plan: (-plan.getting_ttl, -plan.changing, -plan.stats.keys))
