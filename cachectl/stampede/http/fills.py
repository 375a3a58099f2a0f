"""Counts the values that a service stores in Redis, from the observed stream."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from cachectl.config import DeclaredFamily
from cachectl.errors import CannotFinish
from cachectl.servers.topology import Deployment
from cachectl.traffic.measure import MeasureOptions, Session, measure
from cachectl.traffic.result import Signs, Traffic

_LONGEST_S = 86_400
_QUIET_S = 1.0


@dataclass
class Fills:
    count: int | None = None
    unfilled_misses: int = 0
    shared_misses: int = 0
    load_s: float | None = None
    reads: int = 0
    problem: str | None = None


@contextmanager
def watching_fills(
    deployment: Deployment,
    families: Sequence[DeclaredFamily],
    only: Sequence[str],
    *,
    of_reads: bool = False,
) -> Iterator[Fills]:
    """Of the keys that fit `only`, or of all if no other traffic is seen to store, or read, any.

    The result is there once the block has ended. It changes no setting of the server's.
    """
    if only:
        families = [DeclaredFamily(pattern, "cache") for pattern in only]
    else:
        with _watching(deployment, families, ()) as before:
            time.sleep(_QUIET_S)
        if before.reads and of_reads:
            yield Fills(problem="other traffic reads keys too; name this page's keys with --evict")
            return
        if before.count and not of_reads:
            yield Fills(
                problem="other traffic stores values too; name this page's keys with --evict"
            )
            return
    with _watching(deployment, families, only) as fills:
        yield fills


@contextmanager
def _watching(
    deployment: Deployment, families: Sequence[DeclaredFamily], only: Sequence[str]
) -> Iterator[Fills]:
    fills, listening, ended = Fills(), threading.Event(), threading.Event()
    options = MeasureOptions(_LONGEST_S, "estimated", max_load=1, families=families)
    with Session(ended.is_set, listening.set) as session, ThreadPoolExecutor(1) as thread:
        watching = thread.submit(measure, deployment, options, lambda _: False, session)
        watching.add_done_callback(lambda _: listening.set())
        try:
            listening.wait()
            yield fills
        finally:
            ended.set()
        try:
            _count(watching.result(), only, fills)
        except CannotFinish as error:
            fills.problem = str(error)


def _count(traffic: Traffic, only: Sequence[str], fills: Fills) -> None:
    if traffic.sampled or traffic.gaps:
        fills.problem = "some of its traffic was not seen"
        return
    # A session or a lock is written for other reasons than a load.
    caches = [each for each in traffic.families if not each.family.role.marked]
    if only:
        caches = [each for each in traffic.families if each.family.pattern in only]
    elif not caches:
        fills.problem = "the service did not use this Redis"
        return
    fills.count = 0
    for each in caches:
        signs = each.signs or Signs()
        # A SET NX that finds the key there had loaded its value too.
        stores = each.writes - signs.changes - signs.additions + signs.stores_if_absent
        fills.count += max(signs.fills, stores)
        fills.unfilled_misses += signs.unfilled_misses
        fills.shared_misses += each.overlaps.shared
        fills.reads += each.reads
    fills.load_s = max(filter(None, (each.load_s for each in caches)), default=None)
