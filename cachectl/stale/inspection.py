"""One check: samples the keys, compares them, and looks at each difference again."""

import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cachectl.errors import CannotFinish
from cachectl.keyspace.sampling import wilson
from cachectl.servers import scan
from cachectl.servers.interrupts import deferred_interrupt
from cachectl.servers.throttle import Throttle
from cachectl.servers.topology import Deployment
from cachectl.stale.judgement import Judgement, Truth, Why
from cachectl.stale.keys import KeyPattern
from cachectl.stale.stored import TOUCHES, Stored, ValueReader

MOST_LISTED = 100_000
_MOST_AT_ONCE, _FIRST_BATCH = 200, 2
_FIRST_KNOWN_BATCH = 50  # a discovery has found that they are quick to look up
_BATCH_S = 0.1  # a slow source gets smaller batches
# An eviction can be on its way at each look, so one more look is not enough for a busy row.
_LOOKS, _BETWEEN_LOOKS = 3, 0.1  # of the time to settle
_MOST_FIELDS = 200


@dataclass(frozen=True)
class CheckOptions:
    sample: int | None  # None for every key
    settle_s: float
    max_rate: float
    max_load: float
    keeps_values: bool = False


@dataclass(frozen=True)
class StaleEntry:
    key: bytes = field(repr=False)
    why: Why
    fields: tuple[str, ...]
    life_s: float
    digest: bytes
    values: Mapping[str, tuple[Any, Any]] = field(repr=False)


@dataclass(frozen=True)
class Question:
    reason: str
    fix: Sequence[str]


@dataclass
class Staleness:
    template: str
    family: str
    sampled: int = 0
    stale: int = 0
    settled: int = 0  # they differed at first, and then no longer did
    unknown: Counter[str] = field(default_factory=Counter)  # by reason
    compared: Counter[str] = field(default_factory=Counter)  # entries, by field
    uncompared: Counter[str] = field(default_factory=Counter)  # those that had to leave it out
    formats: Counter[str] = field(default_factory=Counter)
    differing: Counter[str] = field(default_factory=Counter)
    entries: list[StaleEntry] = field(default_factory=list)
    left_out: int = 0  # keys that start like the template and do not fit it
    complete: bool = False
    interrupted: bool = False
    failure: str | None = None
    notes: list[str] = field(default_factory=list)
    following: tuple[str, str] | None = None  # a table, and its template
    followed: bool | None = False  # whether its keys already are; None if Postgres will not say
    evicted: int | None = None
    question: Question | None = None  # to answer before its keys are evicted or followed

    @property
    def judged(self) -> int:
        return self.sampled - self.unknown.total()

    @property
    def mostly_unknown(self) -> bool:
        return self.judged < self.sampled / 2

    @property
    def unseen_fields(self) -> list[str]:
        """Those that could not be compared in most of the entries that have them."""
        return [name for name, count in self.uncompared.items() if count > self.compared[name]]

    @property
    def share(self) -> float | None:
        """None where the entries that were compared cannot speak for the rest."""
        return self.stale / self.judged if self.judged and not self.mostly_unknown else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Wilson's 95% interval, unless every key was compared."""
        if (share := self.share) is None:
            return None
        centre, half = (share, 0) if self.complete else wilson(share, self.judged)
        return max(centre - half, 0), min(centre + half, 1)


@dataclass
class _Suspect:
    key: bytes
    digest: bytes
    due_s: float
    verdict: Judgement
    looks: int = 0
    steady: bool = False  # some field has had one right value for as long as it took to settle


class Access:
    """The reader and the rests, which checks that run together share."""

    def __init__(self, deployment: Deployment, max_load: float, waiting_s: float = 0) -> None:
        """`waiting_s` is the part of each call to the truth that is spent on the network."""
        self.deployment, self.reader = deployment, ValueReader(deployment, max_load)
        self.throttle, self.ready_at_s = Throttle(max_load, waiting_s), 0.0


@dataclass(frozen=True)
class KnownKeys:
    """In random order. With them a check needs no scan of its own."""

    names: Sequence[bytes] = field(repr=False)
    are_all: bool


def run_together(checks: Sequence["Inspection"], progress: Callable[[int, int], None]) -> None:
    """They wait only once for differences to settle.

    Ctrl-C or a lost server ends them early, with what they have.
    """
    failure = None

    def look_again() -> bool:
        return any(check.look_again() for check in checks)

    with deferred_interrupt() as interrupt:
        try:
            for check, keys in ((each, keys) for each in checks for keys in each.batches()):
                if interrupt.is_set():
                    break
                check.look(keys)
                while look_again():
                    pass
                progress(sum(c.outcome.sampled for c in checks), sum(c.expected for c in checks))
            while any(check.waiting for check in checks) and not interrupt.is_set():
                if not look_again():
                    time.sleep(0.01)
        except CannotFinish as error:
            if not any(check.outcome.sampled for check in checks):
                raise
            failure = str(error)
    for check in checks:
        check.conclude(failure, interrupted=interrupt.is_set())


class Inspection:
    def __init__(
        self, access: Access, truth: Truth, options: CheckOptions, known: KnownKeys | None = None
    ) -> None:
        self._access, self._truth, self._options, self._known = access, truth, options, known
        self._deployment, self._reader = access.deployment, access.reader
        self._pattern = KeyPattern(truth.template)
        self._size = _FIRST_KNOWN_BATCH if known else _FIRST_BATCH
        self._queues: list[deque[_Suspect]] = [deque() for _ in range(_LOOKS)]
        self.outcome = Staleness(truth.template, self._pattern.family)

    @property
    def expected(self) -> int:
        """How many keys it will look at; 0 if that is not known."""
        if self._known:
            return min(len(self._known.names), self._options.sample or len(self._known.names))
        return 0  # a scan may find far fewer than the sample

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues))

    def conclude(self, failure: str | None, *, interrupted: bool) -> None:
        outcome = self.outcome
        if self.waiting:
            why = "it differed, and the check ended before a second look"
            outcome.unknown[why] += self.waiting
        outcome.interrupted = interrupted
        outcome.failure = failure or next(iter(self._deployment.unreachable.values()), None)
        outcome.complete &= not (outcome.interrupted or outcome.failure)
        if self._reader.touches and outcome.sampled:
            outcome.notes.append(TOUCHES)

    def evict(self) -> None:
        entries = self.outcome.entries
        self.outcome.evicted = sum(
            self._reader.evict_if_unchanged(e.key, e.digest) for e in entries
        )

    def batches(self) -> Iterator[Sequence[bytes]]:
        return self._known_batches(self._known) if self._known else self._scanned_batches()

    def _known_batches(self, known: KnownKeys) -> Iterator[Sequence[bytes]]:
        start = 0
        while start < self.expected:
            batch = known.names[start : min(start + self._size, self.expected)]
            start += len(batch)
            yield batch
        self.outcome.complete = known.are_all and start == len(known.names)

    def _scanned_batches(self) -> Iterator[list[bytes]]:
        """SCAN's order has nothing to do with age or use, so its start is a fair sample."""
        sample, nodes, cut = self._options.sample or math.inf, self._deployment.nodes, False
        for place, node in enumerate(nodes):
            quota = (sample - self.outcome.sampled) / (len(nodes) - place)
            throttle, link = (
                Throttle(self._options.max_load, node.round_trips_s[0]),
                node.open_link(),
            )
            for names in scan.scan(link, throttle, self._pattern.glob):
                keys = self._pattern.select(names)
                self.outcome.left_out += len(names) - len(keys)
                yield []  # lets it answer Ctrl-C while few keys match
                while keys and quota > 0:
                    count = math.ceil(min(self._size, quota))
                    batch, keys, quota = keys[:count], keys[count:], quota - len(keys[:count])
                    yield batch
                if keys:
                    cut = True
                    break
            node.close_link(link)
        self.outcome.complete = not cut

    def _judge(self, stored: Mapping[bytes, Stored]) -> dict[bytes, Judgement]:
        readable = {key: each for key, each in stored.items() if not each.problem}
        verdicts = {
            key: Judgement(unknown=each.problem) for key, each in stored.items() if each.problem
        }
        if readable:
            began = time.monotonic()
            self._access.ready_at_s = began + len(readable) / self._options.max_rate
            with self._access.throttle.turn():
                verdicts |= self._truth.judge(readable)
            for key in readable:
                if verdicts[key].stale == "row-gone" and self._pattern.may_be_state(key):
                    verdicts[key] = Judgement(unknown="it has no row, and is named like state")
            busy_s = self._access.throttle.last_busy_s
            each_s = max(busy_s / len(readable), 1 / self._options.max_rate)
            self._size = max(min(2 * self._size, _MOST_AT_ONCE, int(_BATCH_S / each_s)), 1)
        return verdicts

    def _read(self, keys: Sequence[bytes]) -> dict[bytes, Stored]:
        """It rests first, so that the source is asked right after."""
        time.sleep(max(self._access.ready_at_s - time.monotonic(), 0))
        self._access.throttle.rest()
        return self._reader.read(keys)

    def look(self, keys: Sequence[bytes]) -> None:
        stored, outcome = self._read(keys) if keys else {}, self.outcome
        verdicts = self._judge(stored)
        due_s = time.monotonic() + self._options.settle_s
        for key, verdict in verdicts.items():
            outcome.sampled += 1
            if len(outcome.compared) < _MOST_FIELDS:
                outcome.compared.update(verdict.compared)
            if len(outcome.uncompared) < _MOST_FIELDS:
                outcome.uncompared.update(verdict.left_out)
            if verdict.format and len(outcome.formats) < _MOST_FIELDS:
                outcome.formats[verdict.format] += 1
            if verdict.unknown:
                outcome.unknown[verdict.unknown] += 1
            elif verdict.stale:
                self._queues[0].append(_Suspect(key, stored[key].digest, due_s, verdict))

    def look_again(self) -> bool:
        """At a batch of those that are due. Whether there were any."""
        now_s = time.monotonic()
        queue = next(
            (each for each in reversed(self._queues) if each and each[0].due_s <= now_s), None
        )
        if queue is None:
            return False
        due = [each for each in itertools.islice(queue, self._size) if each.due_s <= now_s]
        stored = self._read([each.key for each in due])
        still = {
            s.key: stored[s.key]
            for s in due
            if s.key in stored and stored[s.key].digest == s.digest
        }
        verdicts = self._judge(still)
        for suspect in due:
            queue.popleft()
            self._follow_up(suspect, verdicts.get(suspect.key, Judgement()), still.get(suspect.key))
        return True

    def _follow_up(self, suspect: _Suspect, verdict: Judgement, stored: Stored | None) -> None:
        outcome, earlier = self.outcome, suspect.verdict.differences
        if verdict.unknown:
            outcome.unknown[verdict.unknown] += 1
            return
        if not (verdict.stale and stored):
            outcome.settled += 1
            return
        if not suspect.looks:  # later looks come too soon for a clock to have moved
            suspect.steady = not earlier or any(
                earlier.get(name) == pair for name, pair in verdict.differences.items()
            )
        suspect.verdict, suspect.looks = verdict, suspect.looks + 1
        if suspect.looks < _LOOKS:
            suspect.due_s = time.monotonic() + self._options.settle_s * _BETWEEN_LOOKS
            self._queues[suspect.looks].append(suspect)
        elif self._truth.changes_by_itself and not suspect.steady and verdict.differences:
            name = next(iter(verdict.differences))
            outcome.unknown[f"its field {name} changes with every call; see --ignore-field"] += 1
        else:
            outcome.stale += 1
            if len(outcome.differing) < _MOST_FIELDS:
                outcome.differing.update(list(verdict.differences))
            if len(outcome.entries) < MOST_LISTED:
                values = verdict.differences if self._options.keeps_values else {}
                life_s = self._life_s(stored, verdict)
                about = verdict.stale, tuple(verdict.differences), life_s, suspect.digest
                outcome.entries.append(StaleEntry(suspect.key, *about, values))

    def _life_s(self, stored: Stored, verdict: Judgement) -> float:
        if verdict.expires_at_s is None:
            return stored.life_s
        left_s = verdict.expires_at_s - self._deployment.nodes[0].now_ms() / 1000
        return min(stored.life_s, max(left_s, 0))
