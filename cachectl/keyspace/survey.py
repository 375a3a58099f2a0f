"""Examines all the keys of a deployment, or a fair sample of them."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from cachectl.config import DeclaredFamily
from cachectl.errors import CannotFinish
from cachectl.keynames.kinds import Role
from cachectl.keyspace.inner_expiry import with_inner_expiries
from cachectl.keyspace.inspection import inspected
from cachectl.keyspace.probe import Prober
from cachectl.keyspace.summary import FamilySummary, Keyspace
from cachectl.keyspace.tally import Tally
from cachectl.protocol.faults import Refusal
from cachectl.servers import scan
from cachectl.servers.interrupts import deferred_interrupt
from cachectl.servers.throttle import DEFAULT_MAX_LOAD, Throttle
from cachectl.servers.topology import Deployment, Node
from cachectl.units import plural

DEFAULT_SAMPLE = 250_000
_IDLE_SAMPLE = 50_000  # plenty for percentiles, and a quarter less work for the server
_LEAST_OF_A_CLIFF = 20  # keys of one family
Progress = Callable[[int, int], None]  # done, total


@dataclass(frozen=True)
class SurveyOptions:
    sample: int | None = DEFAULT_SAMPLE  # None examines every key
    max_load: float = DEFAULT_MAX_LOAD
    families: Sequence[DeclaredFamily] = ()


def count_keys(node: Node) -> int:
    reply = node.link.attempt("DBSIZE")
    if not isinstance(reply, Refusal):
        return int(reply)
    if not node.info.records("db"):  # it may be empty, or INFO may have no such part
        node.link.expect("DBSIZE", reply)
    return int(node.info.record(f"db{node.address.db}").get("keys", 0))


class _Walk:
    def __init__(self, node: Node, keys: int, share: float, prober: Prober) -> None:
        self.node, self.keys, self.prober = node, keys, prober
        self.quota = math.ceil(keys * share)
        self.seen = 0

    def most_keys(self) -> int:
        try:
            return max(self.keys, count_keys(self.node)) if self.seen > self.keys else self.keys
        except CannotFinish:
            return self.keys

    def steps(self, tally: Tally, max_load: float, *, clustered: bool) -> Iterator[bool]:
        throttle = Throttle(max_load, self.node.round_trips_s[0])
        batches = self._names(throttle, clustered)
        for names, replies in scan.exchange(self.node, throttle, batches, self.prober.request):
            if names:
                tally.add(self.prober.interpret(names, replies))
                self.seen += len(names)
            yield True

    def _names(self, throttle: Throttle, clustered: bool) -> Iterable[list[bytes]]:
        # Older servers look each key up to filter by type, and count that as a hit.
        strings = self.prober.note_strings if self.node.info.version >= (8,) else None
        return _fair_names(self.node, throttle, self.quota, self.keys, clustered, strings)


def _fair_names(
    node: Node,
    throttle: Throttle,
    quota: int,
    keys: int,
    clustered: bool,
    strings: Callable[[list[bytes]], None] | None = None,
) -> Iterable[list[bytes]]:
    """About `quota` of the node's `keys`."""
    link = node.open_link()
    if quota >= keys:
        return scan.scan(link, throttle, strings=strings)
    if not clustered:  # SCAN follows the hash table, whose order is random
        return _first(scan.scan(link, throttle, strings=strings), quota)
    # In a cluster it goes slot by slot. RANDOMKEY is fair, but repeats itself on a large
    # share, and stalls the server while most keys are expired.
    if (
        quota * 3 < keys
        and (node.info.number("expired_stale_perc") or 0) < 25
        and not isinstance(link.attempt("RANDOMKEY"), Refusal)
    ):
        return scan.random_names(link, throttle, quota)
    return scan.thinned(scan.scan(link, throttle), quota / keys)


def sample_names(deployment: Deployment, most: int, max_load: float) -> tuple[list[bytes], float]:
    """A fair sample of the names alone, and how many keys each stands for."""
    sizes = {node: count_keys(node) for node in deployment.nodes}
    total, names = sum(sizes.values()), set[bytes]()
    share, clustered = min(most / max(total, 1), 1.0), deployment.mode == "cluster"
    for node, keys in sizes.items():
        throttle = Throttle(max_load, node.round_trips_s[0])
        for batch in _fair_names(node, throttle, math.ceil(keys * share), keys, clustered):
            names.update(batch)
    return list(names), max(total / len(names), 1.0) if names and share < 1 else 1.0


def _first(batches: Iterable[list[bytes]], count: int) -> Iterator[list[bytes]]:
    for names in batches:
        yield names[:count]
        count -= len(names)
        if count <= 0:
            return


def survey(
    deployment: Deployment, options: SurveyOptions, progress: Progress = lambda *_: None
) -> Keyspace:
    """Ctrl-C or a lost node ends it early, with what it has and the reason."""
    nodes, clustered = deployment.nodes, deployment.mode == "cluster"
    sizes = [count_keys(node) for node in nodes]
    share = 1.0 if options.sample is None else min(options.sample / max(sum(sizes), 1), 1.0)
    lfu = all("lfu" in node.info.text("maxmemory_policy") for node in nodes)
    stride = 1 if lfu else max(int(sum(sizes) * share) // _IDLE_SAMPLE, 1)
    walks = [
        _Walk(node, keys, share, Prober(node, lfu=lfu, usage_stride=stride))
        for node, keys in zip(nodes, sizes, strict=True)
    ]
    tally = Tally(options.families, nodes[0].now_ms(), lfu=lfu)
    failures = list(deployment.unreachable.values())
    # The node that is furthest behind goes next, so that one can rest while another works.
    queue = [
        (0.0, place, walk.steps(tally, options.max_load, clustered=clustered))
        for place, walk in enumerate(walks)
    ]
    total = sum(walk.quota for walk in walks)
    with deferred_interrupt() as interrupt:
        while queue and not interrupt.is_set():
            _, place, steps = heapq.heappop(queue)
            try:
                if next(steps, False):
                    done = walks[place].seen / max(walks[place].quota, 1)
                    heapq.heappush(queue, (done, place, steps))
            except CannotFinish as error:
                failures.append(str(error))
            progress(sum(walk.seen for walk in walks), total)
    keyspace = _conclude(
        walks, tally, share, failures, interrupted=bool(queue), clustered=clustered
    )
    if keyspace.failure and not clustered:  # the server would not answer again
        return keyspace
    families = inspected(deployment, keyspace.families, options.max_load)
    families = with_inner_expiries(deployment, families, options.max_load, _may_make_a_cliff)
    return replace(keyspace, families=families)


def _may_make_a_cliff(stats: FamilySummary) -> bool:
    is_theirs = stats.family.role is not Role.OWN and not stats.library_entries
    return is_theirs and stats.family.may_be_cache and stats.keys >= _LEAST_OF_A_CLIFF


def _conclude(
    walks: list[_Walk],
    tally: Tally,
    share: float,
    failures: list[str],
    *,
    interrupted: bool,
    clustered: bool,
) -> Keyspace:
    keys, seen = sum(walk.keys for walk in walks), sum(walk.seen for walk in walks)
    skipped = sum((walk.prober.skipped for walk in walks), Counter[str]())
    missing = {part: why for walk in walks for part, why in walk.prober.missing.items()}
    failures = failures + [walk.prober.refusal for walk in walks if walk.prober.refusal]
    gaps = (["interrupted"] if interrupted else []) + failures
    if skipped["denied"]:
        gaps.append(f"the ACL denies {plural(skipped['denied'], 'key')} (grant ~* or %R~*)")
    if skipped["moved"]:
        gaps.append(f"{plural(skipped['moved'], 'key')} moved to another shard meanwhile")
    cut_short = interrupted or any(walk.seen < walk.quota for walk in walks if failures)
    weight = 1.0
    if clustered and cut_short:
        gaps.append("counts cover only the keys examined, which are not a fair sample")
    elif seen and (share < 1 or cut_short):
        weight = max(keys / seen, 1.0)
    complete = share == 1 and not gaps
    if complete:  # keys come and go during a walk, which can meet more than were ever there
        keys = min(seen - skipped["vanished"], sum(walk.most_keys() for walk in walks))
    return replace(
        tally.finish(keys, weight, complete=complete, sized="sizes" not in missing),
        skipped=dict(skipped),
        gaps=tuple(gaps),
        missing=missing,
        interrupted=interrupted,
        failure="; ".join(failures) or None,
    )
