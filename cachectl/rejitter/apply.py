"""Carries out a plan."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import compress
from typing import TypeVar

import numpy as np

from cachectl.errors import CannotFinish
from cachectl.keyspace import given_ttls
from cachectl.keyspace.forecast import ExpiryCounter, Forecast, Integers
from cachectl.rejitter.deadlines import Deadlines, Outcome
from cachectl.rejitter.journal import Changes, Journal
from cachectl.rejitter.plan import RejitterPlan
from cachectl.rejitter.request import Keys, decide
from cachectl.report.progress import ProgressLine
from cachectl.servers.interrupts import deferred_interrupt
from cachectl.servers.prefetch import ahead
from cachectl.servers.replica_lag import LagWatch
from cachectl.servers.topology import Deployment

Chunk = TypeVar("Chunk")


@dataclass
class Result:
    matched: int
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    before: Forecast | None = None
    after: Forecast | None = None
    interrupted: bool = False
    failure: str | None = None
    unconfirmed: bool = False  # whether the server may have changed more keys than it reported
    unmeasured: int = 0  # keys that the forecasts leave out, having been spared by name or kind

    @property
    def unreached(self) -> int:
        return self.outcomes[Outcome.DENIED] + self.outcomes[Outcome.MOVED]


@dataclass(frozen=True, eq=False)
class _Prepared:
    changes: Changes
    outcomes: Integers  # these three are for the whole chunk
    keys: Keys
    new_ms: Integers


def apply(
    deployment: Deployment,
    plan: RejitterPlan,
    journal: Journal,
    max_lag_s: float,
    progress: ProgressLine,
) -> Result:
    request, start_ms = plan.request, plan.nodes[0].node.now_ms()
    before, after = ExpiryCounter(start_ms), ExpiryCounter(start_ms)
    last_ms = start_ms

    def prepare(place: int, names: list[bytes]) -> tuple[Deadlines, _Prepared]:
        node = plan.nodes[place]
        old_ms, hashes = node.read(names), request.spread.hashes(names)
        keys = Keys(names, old_ms, node.read_inner(names) if plan.reads_values else None)
        outcomes, new_ms = decide(request, keys, hashes, node.node.now_ms())
        moving = outcomes == Outcome.CHANGED
        changes = Changes(list(compress(names, moving.tolist())), old_ms[moving], new_ms[moving])
        if changes.names:
            journal.append(changes)
        return node, _Prepared(changes, outcomes, keys, new_ms)

    def change(node: Deadlines, chunk: _Prepared) -> Integers:
        changes, outcomes, old_ms = chunk.changes, chunk.outcomes, chunk.keys.old_ms
        nonlocal last_ms
        last_ms = int(changes.new_ms.max(initial=last_ms))
        outcomes[outcomes == Outcome.CHANGED] = node.swap(
            changes.names, changes.old_ms, changes.new_ms, spare_streams=not request.include_state
        )
        final_ms = np.where(outcomes == Outcome.CHANGED, chunk.new_ms, old_ms)
        known = (final_ms >= 0) & ~np.isin(outcomes, (Outcome.VANISHED, Outcome.REWRITTEN))
        before.add(chunk.keys.ends_ms(old_ms)[old_ms >= 0])
        after.add(chunk.keys.ends_ms(final_ms)[known])
        return outcomes

    journal.reserve(plan.candidates, plan.spool.size_bytes)
    given, until_ms = plan.given_ttls, start_ms + round(plan.given_for_s[1] * 1000)
    if given and not given_ttls.record(deployment, given, until_ms):
        progress.notice("The server refused to record that rejitter set these TTLs")
    result = Result(plan.matched, plan.left_alone.copy(), unmeasured=plan.left_alone.total())
    chunks = (prepare(place, names) for place, names in plan.spool if names)
    # With no load limit, the next chunk is read and journalled while the server swaps this one.
    with closing(ahead(chunks) if request.max_load >= 1 else chunks) as ready:
        work(ready, change, result, max_lag_s, progress)
    result.before, result.after = before.forecast(), after.forecast()
    if moved := [each.stats.pattern for each in plan.families if each.stats.ttl_given]:
        given_ttls.record(deployment, moved, last_ms)
    return result


def work(
    chunks: Iterator[tuple[Deadlines, Chunk]],
    change: Callable[[Deadlines, Chunk], Integers],
    result: Result,
    max_lag_s: float,
    progress: ProgressLine,
) -> None:
    watches: dict[Deadlines, LagWatch] = {}
    with deferred_interrupt() as interrupt:
        try:
            for node, chunk in chunks:
                watch = watches.setdefault(node, LagWatch(node.node, max_lag_s, progress.notice))
                watch.wait(interrupt.is_set)
                if interrupt.is_set():
                    result.interrupted = True
                    return
                result.unconfirmed = True
                counts = np.bincount(change(node, chunk), minlength=len(Outcome)).tolist()
                result.unconfirmed = False
                result.outcomes.update(dict(zip(Outcome, counts, strict=True)))
                progress(result.outcomes.total(), result.matched)
        except CannotFinish as error:
            result.failure = str(error)
