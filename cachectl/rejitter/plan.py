"""Finds the keys to change and predicts the result, changing nothing."""

import marshal
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from cachectl.errors import CannotFinish
from cachectl.keyspace import globs
from cachectl.keyspace.families import Family, group_names
from cachectl.keyspace.forecast import ExpiryCounter, Forecast, Integers
from cachectl.keyspace.survey import Progress, count_keys
from cachectl.rejitter.deadlines import DENIED, Deadlines, Outcome
from cachectl.rejitter.rate import window_for
from cachectl.rejitter.request import NameFilter, Request, decide
from cachectl.servers.scan import BATCH, scan
from cachectl.servers.topology import Deployment

CHUNK = 5000  # keys read, journalled and swapped together
_SAMPLE = 50_000
_SKIPPED_SAMPLE = 10_000


class Spool:
    """The names to change, in a file that has no name and so cannot outlive the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.keys = self.name_bytes = 0

    def add(self, place: int, names: list[bytes]) -> None:
        record = marshal.dumps((place, names), 2)
        try:
            self._file.write(len(record).to_bytes(8) + record)
            self._file.flush()
        except OSError as error:
            raise CannotFinish(
                f"cannot keep the list of keys in {tempfile.gettempdir()}: {error.strerror}",
                "Nothing was changed. TMPDIR chooses another folder.",
            ) from error
        self.keys += len(names)
        self.name_bytes += len(record)

    def __iter__(self) -> Iterator[tuple[int, list[bytes]]]:
        self._file.seek(0)
        while length := self._file.read(8):
            yield marshal.loads(self._file.read(int.from_bytes(length)))


class _Sample:
    """Every `stride`th name of each node. The stride doubles whenever there are too many."""

    def __init__(self, most: int, nodes: int) -> None:
        self._most, self.stride = most, 1
        self.by_node: list[list[bytes]] = [[] for _ in range(nodes)]
        self._seen = [0] * nodes

    def add(self, place: int, names: list[bytes]) -> None:
        self.by_node[place] += names[-self._seen[place] % self.stride :: self.stride]
        self._seen[place] += len(names)
        if sum(map(len, self.by_node)) > self._most:
            self.by_node, self.stride = [kept[::2] for kept in self.by_node], self.stride * 2

    @property
    def names(self) -> list[bytes]:
        return [name for kept in self.by_node for name in kept]

    @property
    def weight(self) -> float:
        return sum(self._seen) / max(sum(map(len, self.by_node)), 1)


@dataclass(frozen=True)
class FamilyPlan:
    family: Family
    outcomes: Counter[Outcome]


@dataclass(frozen=True)
class Plan:
    request: Request  # with its window chosen
    nodes: list[Deadlines]
    spool: Spool
    matched: int
    skipped_by_name: Counter[Outcome]
    expected: Counter[Outcome]  # scaled up from the sample, if `sampled`
    before: Forecast
    after: Forecast
    sampled: bool
    families: list[FamilyPlan] = field(default_factory=list)

    @property
    def idle(self) -> bool:
        """Whether it is certain that nothing would change."""
        return not self.spool.keys or not (self.sampled or self.expected[Outcome.CHANGED])


def make_plan(deployment: Deployment, request: Request, progress: Progress) -> Plan:
    deployment.require_writable()
    clustered = deployment.mode == "cluster"
    nodes = [Deadlines(node, request.max_load, clustered=clustered) for node in deployment.nodes]
    for node in nodes if request.set_missing_s else ():
        node.require("TYPE")
    spool, skipped = Spool(), Counter[Outcome]()
    sample, left_out = _Sample(_SAMPLE, len(nodes)), _Sample(_SKIPPED_SAMPLE, 1)
    name_filter = NameFilter(request)
    for place, names in _matches(nodes, request.pattern, progress):
        outcomes = name_filter.outcomes(names)
        if any(outcomes):
            skipped.update(map(Outcome, filter(None, outcomes)))
            left_out.add(0, list(compress(names, outcomes)))
            names = [name for name, outcome in zip(names, outcomes, strict=True) if not outcome]
        spool.add(place, names)
        sample.add(place, names)

    names = sample.names
    old_ms = np.concatenate([n.read(kept) for n, kept in zip(nodes, sample.by_node, strict=True)])
    if names and (old_ms == DENIED).all():
        raise CannotFinish(
            f"the ACL does not let this user change the keys that match {request.pattern}",
            "Nothing was changed. Grant write access to them, as with ~*.",
        )
    now_ms = deployment.nodes[0].now_ms()
    before = _forecast(old_ms, now_ms, sample.weight)
    if request.spread.max_rate:
        request = _for_rate(request, names, old_ms, now_ms, sample.weight)
    predicted, new_ms = decide(request, names, request.spread.hashes(names), old_ms, now_ms)
    rows = [(Outcome(outcome), sample.weight) for outcome in predicted.tolist()]
    rows += [(Outcome(n), left_out.weight) for n in name_filter.outcomes(left_out.names)]
    counts = np.bincount(predicted, minlength=len(Outcome))
    expected = Counter({outcome: round(counts[outcome] * sample.weight) for outcome in Outcome})
    return Plan(
        request,
        nodes,
        spool,
        matched=spool.keys + skipped.total(),
        skipped_by_name=skipped,
        expected=expected + skipped,
        before=before,
        after=_forecast(new_ms, now_ms, sample.weight),
        sampled=sample.stride > 1,
        families=_by_family(group_names(names + left_out.names, request.families), rows),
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
            if found[place] and (names is None or len(found[place]) >= CHUNK):
                yield place, found[place]
                found[place] = []
            done += BATCH
            progress(min(done, total), total)


def _forecast(deadlines_ms: Integers, now_ms: int, weight: float) -> Forecast:
    counter = ExpiryCounter(now_ms)
    counter.add(deadlines_ms[deadlines_ms >= 0])
    return counter.forecast(weight)


def _for_rate(
    request: Request, names: list[bytes], old_ms: Integers, now_ms: int, weight: float
) -> Request:
    hashes = request.spread.hashes(names)

    def with_window(seconds: int) -> Request:
        # With no window, only keys that have no TTL can change.
        spread = replace(request.spread, seconds=seconds or 1)
        return replace(request, spread=spread, missing_only=request.missing_only or not seconds)

    def outcome(seconds: int) -> Forecast:
        new_ms = decide(with_window(seconds), names, hashes, old_ms, now_ms)[1]
        return _forecast(new_ms, now_ms, weight)

    return with_window(window_for(request.spread.max_rate or 0, outcome))


def _by_family(families: list[Family], rows: list[tuple[Outcome, float]]) -> list[FamilyPlan]:
    totals: dict[Family, Counter[Outcome]] = {}
    for (family, (outcome, weight)), count in Counter(zip(families, rows, strict=True)).items():
        totals.setdefault(family, Counter())[outcome] += round(count * weight)
    plans = [FamilyPlan(family, outcomes) for family, outcomes in totals.items()]
    return sorted(plans, key=lambda plan: -plan.outcomes.total())
