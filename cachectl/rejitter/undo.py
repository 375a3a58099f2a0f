"""Reverses a journal, and counts each key once however many runs moved it."""

from collections import Counter
from collections.abc import Iterator
from itertools import compress

import numpy as np
from xxhash import xxh3_64_intdigest

from cachectl.keyspace import given_ttls
from cachectl.keyspace.forecast import Integers
from cachectl.rejitter.apply import Result, work
from cachectl.rejitter.deadlines import NO_TTL, Deadlines, Outcome
from cachectl.rejitter.journal import Changes, Journal
from cachectl.rejitter.spool import Spool
from cachectl.report.progress import ProgressLine
from cachectl.servers.topology import Deployment

_KEYS_IN_MEMORY = 500_000
_MIGRATION_DRIFT_MS = 100  # MIGRATE carries a TTL, so a reshard shifts each deadline a little


class _ByKey:
    """A key counts as changed if it ever was, and otherwise under its last outcome."""

    def __init__(self) -> None:
        self._spool, self._records = Spool[tuple[bytes, bytes]](), 0

    def add(self, names: list[bytes], outcomes: Integers) -> None:
        hashes = np.fromiter(map(xxh3_64_intdigest, names), np.uint64, len(names))
        self._spool.add((hashes.tobytes(), outcomes.astype(np.uint8).tobytes()))
        self._records += len(names)

    def counts(self) -> Counter[Outcome]:
        parts = -(-self._records // _KEYS_IN_MEMORY)
        counts = Counter[Outcome]()
        for part in range(parts):
            hashes, outcomes = map(np.concatenate, zip(*self._part(part, parts), strict=True))
            order = np.lexsort((-np.arange(len(hashes)), outcomes != Outcome.CHANGED, hashes))
            deciding = order[np.unique(hashes[order], return_index=True)[1]]
            counts.update(map(Outcome, outcomes[deciding].tolist()))
        self._spool.close()
        return counts

    def _part(self, part: int, parts: int) -> Iterator[tuple[Integers, Integers]]:
        for packed_hashes, packed_outcomes in self._spool:
            hashes = np.frombuffer(packed_hashes, np.int64)
            own = hashes % parts == part
            yield hashes[own], np.frombuffer(packed_outcomes, np.uint8)[own].astype(np.int64)


def count_keys(journal: Journal) -> int:
    seen = _ByKey()
    for changes in journal.newest_first():
        seen.add(changes.names, np.zeros(len(changes.names), np.int64))
    return seen.counts().total()


def undo(
    deployment: Deployment,
    nodes: list[Deadlines],
    journal: Journal,
    keys: int,
    max_lag_s: float,
    progress: ProgressLine,
) -> Result:
    by_key = _ByKey()

    def chunks() -> Iterator[tuple[Deadlines, Changes]]:
        # Newest first, so that a key that several runs moved walks all the way back.
        for changes in journal.newest_first():
            owners = [deployment.node_for(name) for name in changes.names]
            for node in nodes:
                if any(own := [owner is node.node for owner in owners]):
                    names = list(compress(changes.names, own))
                    yield node, Changes(names, changes.old_ms[own], changes.new_ms[own])

    def restore(node: Deadlines, changes: Changes) -> Integers:
        given_ms = changes.new_ms
        if len(nodes) > 1:
            actual_ms = node.read(changes.names)
            near = abs(actual_ms - given_ms) <= _MIGRATION_DRIFT_MS
            given_ms = np.where(near & (actual_ms != changes.old_ms), actual_ms, given_ms)
        outcomes = node.swap(changes.names, given_ms, changes.old_ms, spare_streams=False)
        outcomes[outcomes == Outcome.ALREADY_SPREAD] = Outcome.UNCHANGED
        by_key.add(changes.names, outcomes)
        lasting = (outcomes == Outcome.CHANGED) & (changes.old_ms == NO_TTL)
        if lasting.any():
            given_ttls.forget(deployment, list(compress(changes.names, lasting.tolist())))
        return outcomes

    result = Result(journal.keys)
    work(chunks(), restore, result, max_lag_s, progress)
    result.matched, result.outcomes = keys, by_key.counts()
    return result
