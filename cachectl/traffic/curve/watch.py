"""Listens to a deployment for a while, and draws its curve. It needs no MONITOR."""

import contextlib
import datetime
import select
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import hiredis

from cachectl.errors import CannotFinish
from cachectl.servers.info import Info
from cachectl.servers.topology import Deployment, Node
from cachectl.traffic.curve.estimate import Gain, NodeEstimate, keys_by_db
from cachectl.traffic.curve.residents import BATCH
from cachectl.traffic.curve.result import FACTORS, Curve, Point
from cachectl.traffic.permission import Ask, agreed_flags, lacks_room
from cachectl.traffic.tap import MOST_BACKLOG_BYTES, NotAllowed, Tap
from cachectl.traffic.watchdog.flags import EVICTIONS, MISSES, channels
from cachectl.traffic.watchdog.handle import Watchdog
from cachectl.units import format_duration

FLAGS = MISSES | EVICTIONS
_BASELINE_S = 0.25
_MARKS = 50
_LEAST_LOOKUPS = 100
# A wider 95% margin gives no hit rate.
_WIDEST_MARGIN = {True: 0.01, False: 0.02}  # by whether the size is larger
_PROBED_KEYS_PER_S, _MOST_WATCHED = 4000, 25_000
_ENOUGH_BATCHES = 400  # then few more, since each probe counts as a hit in the server's statistics
_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 0.25, 60
# Under LFU a smaller server keeps a key that it has loaded again for longer. Fitted as the blur is.
_WAITS_IN_A_TURNOVER = {False: 20, True: 8}
_RETRY_S = 0.1
_SATURATED, _SATURATED_FOR_S = 0.9, 5


@dataclass(frozen=True)
class _Reading:
    at_s: float
    hits: float
    misses: float
    evictions: float
    cpu_s: float

    @classmethod
    def of(cls, node: Node) -> "_Reading":
        replies = node.link.pipeline([("INFO", "stats"), ("INFO", "cpu")])
        info = Info.parse(b"".join(node.link.expect("INFO", reply) for reply in replies))
        hits, misses = info.need("keyspace_hits"), info.need("keyspace_misses")
        return cls(time.monotonic(), hits, misses, info.need("evicted_keys"), info.main_cpu_s)


class _NodeWatch:
    def __init__(self, node: Node, before: _Reading, duration_s: float, max_load: float) -> None:
        self.node, self._max_load = node, max_load
        self.first = self.last = self._checked = now = _Reading.of(node)
        seconds = now.at_s - before.at_s
        self.estimate = NodeEstimate(node, (now.evictions - before.evictions) / seconds, max_load)
        self._before, self._duration_s = before, duration_s
        self._set_pace(now)
        self._batch_at = 0.0
        self.tap: Tap | None = None
        self._reader, self._retry_at = hiredis.Reader(), 0.0
        self.deaf: str | None = None

    def _set_pace(self, now: _Reading) -> None:
        keys, before = self.estimate.keys, self._before
        turnover_s = keys * (now.at_s - before.at_s) / max(now.misses - before.misses, 1)
        wait_s = turnover_s / _WAITS_IN_A_TURNOVER[bool(self.estimate.lfu)]
        self._wait_s = min(max(wait_s, _SHORTEST_WAIT_S), _LONGEST_WAIT_S, self._duration_s / 3)
        at_once = max(min(keys, _MOST_WATCHED), BATCH)
        self._every_s = max(BATCH / _PROBED_KEYS_PER_S, self._wait_s * BATCH / at_once)

    def mark(self) -> None:
        self.last = _Reading.of(self.node)
        self._set_pace(self.last)
        self.estimate.mark()

    def finish(self) -> None:
        """The totals come first, or what is evicted while we count would seem to be unheard."""
        self.last = _Reading.of(self.node)
        self.hear()
        self.estimate.mark()

    def listen(self, watchdog: Watchdog, *, consent: bool) -> None:
        """Also after the watchdog has cut the connection."""
        is_listening = self.tap and self.tap.open and not self.tap.link.login_is_due
        if self.deaf or is_listening or time.monotonic() < self._retry_at:
            return
        self.close()
        self.tap, self._reader = Tap(self.node), hiredis.Reader()
        self._retry_at = time.monotonic() + _RETRY_S
        dbs = keys_by_db(self.node.info) or [self.node.address.db]
        names = [name for db in dbs for name in channels(FLAGS, db)]
        try:
            self.tap.start(watchdog, names, FLAGS, consent=consent, monitor=False)
        except NotAllowed as error:
            self.deaf = str(error)

    def hear(self) -> None:
        if tap := self.tap:
            tap.drain()
            if tap.backlog_bytes > MOST_BACKLOG_BYTES:
                self.close()
            elif tap.backlog_bytes:
                self._reader.feed(tap.take())
                self.estimate.hear(list(iter(self._reader.gets, False)))

    def probe(self, left_s: float) -> None:
        residents, now_s = self.estimate.residents, time.monotonic()
        if residents.waiting and (now_s - residents.waiting[0].at_s >= self._wait_s or left_s <= 0):
            probed = residents.probe_again()
            self.hear()
            residents.conclude(*probed)
        elif now_s >= self._batch_at and left_s > self._wait_s and not residents.problem:
            slower = 20 if residents.batches > _ENOUGH_BATCHES else 1
            self._batch_at = now_s + self._every_s * slower
            try:
                if self.estimate.keys:
                    residents.start_batch()
            except CannotFinish as error:
                residents.problem = str(error)

    def is_saturated(self) -> bool:
        if self._max_load >= 1 or time.monotonic() - self._checked.at_s < _SATURATED_FOR_S:
            return False
        before, self._checked = self._checked, _Reading.of(self.node)
        return self._checked.cpu_s - before.cpu_s > _SATURATED * (self._checked.at_s - before.at_s)

    def close(self) -> None:
        if self.tap:
            self.tap.close()
        self.tap = None


def why_no_curve(deployment: Deployment) -> str | None:
    if (provider := deployment.provider) and provider.bills_commands:
        return (
            f"{provider.name} bills each command, and predicting hit rates takes thousands of "
            "commands a second"
        )
    figures = ("used_memory", "maxmemory", "keyspace_hits", "keyspace_misses", "evicted_keys")
    return next(filter(None, (node.lacks_figures(*figures) for node in deployment.nodes)), None)


def watch_curve(
    deployment: Deployment,
    duration_s: float,
    max_load: float,
    ask: Ask,
    stopped: Callable[[], bool],
) -> Curve:
    nodes = deployment.nodes
    if problem := why_no_curve(deployment):
        raise CannotFinish(f"cannot measure the server: {problem}")
    consent, deaf = False, next(filter(None, map(lacks_room, nodes)), None)
    try:
        if not deaf:
            _, consent = agreed_flags(nodes, FLAGS, frozenset(), ask)
    except NotAllowed as error:
        deaf = str(error)
    with Watchdog() as watchdog, contextlib.ExitStack() as closing:
        before = [_Reading.of(node) for node in nodes]
        time.sleep(_BASELINE_S)
        watches = [
            _NodeWatch(*pair, duration_s, max_load) for pair in zip(nodes, before, strict=True)
        ]
        for watch in watches:
            closing.callback(watch.close)
            watch.deaf = deaf
            watch.listen(watchdog, consent=consent)
        for watch in watches:
            watch.first = _Reading.of(watch.node)
            watch.probe(duration_s)
        notes = _run(watches, watchdog, duration_s, consent, stopped)
    return _curve(watches, [*notes, *_notes(deployment)], stopped())


def _run(
    watches: Sequence[_NodeWatch],
    watchdog: Watchdog,
    duration_s: float,
    consent: bool,
    stopped: Callable[[], bool],
) -> list[str]:
    mark_at = time.monotonic()
    end_at, notes = mark_at + duration_s, list[str]()
    while not notes and (left_s := end_at - time.monotonic()) > 0 and not stopped():
        watchdog.beat()
        taps = [watch.tap for watch in watches if watch.tap and watch.tap.open]
        if not any(tap.backlog_bytes for tap in taps):
            time.sleep(0.002)  # a few notifications at a time cost less than one
            select.select([tap.socket for tap in taps], [], [], 0.01)
        if marking := time.monotonic() >= mark_at:
            mark_at += min(duration_s / _MARKS, 10)
        for watch in watches:
            if marking:
                watch.mark()
            watch.hear()
            watch.listen(watchdog, consent=consent)
            watch.probe(left_s)
            if watch.is_saturated():
                notes.append(
                    f"The observation stopped early, because {watch.node.endpoint} was too busy."
                )
    for watch in watches:
        while watch.estimate.residents.waiting:
            watch.probe(0)
            watchdog.beat()
        watch.finish()
    return notes


def _notes(deployment: Deployment) -> list[str]:
    infos = [node.info for node in deployment.nodes]
    said = {
        "There is no maxmemory, so 1× is the memory in use.": not all(
            info.number("maxmemory") for info in infos
        ),
        "The predictions for smaller sizes assume allkeys-lru. Under noeviction, writes would be "
        "refused.": any(info.text("maxmemory_policy") == "noeviction" for info in infos),
        "Reads on replicas are not counted.": any(info.replicas() for info in infos),
        "A shard that cannot be reached is left out.": bool(deployment.unreachable),
    }
    return [note for note, applies in said.items() if applies]


def _curve(watches: Sequence[_NodeWatch], notes: list[str], interrupted: bool) -> Curve:
    own_hits, own_misses = (
        sum(watch.estimate.residents.own_lookups[hit] for watch in watches) for hit in (True, False)
    )
    hits = max(sum(w.last.hits - w.first.hits for w in watches) - own_hits, 0)
    lookups = hits + max(sum(w.last.misses - w.first.misses for w in watches) - own_misses, 0)
    seconds = max(watch.last.at_s - watch.first.at_s for watch in watches)
    points = []
    for factor in FACTORS:
        size = round(factor * sum(watch.estimate.limit_bytes for watch in watches))
        if lookups < _LEAST_LOOKUPS:
            needs_s = 2 * seconds * _LEAST_LOOKUPS / lookups if lookups else None
            points.append(_unknown(factor, size, f"only {lookups:,.0f} reads came", needs_s))
            continue
        gains = [
            w.estimate.gain(factor, seconds, w.last.evictions - w.first.evictions, w.deaf)
            for w in watches
        ]
        points.append(_point(factor, size, gains, hits / lookups, lookups / seconds, seconds))
    counts = round(lookups), own_hits, own_misses
    ago_s = time.monotonic() - watches[0].first.at_s
    began = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=ago_s)
    return Curve(tuple(points), began, seconds, *counts, tuple(notes), interrupted)


def _point(
    factor: float, size: int, gains: list[Gain], today: float, per_s: float, seconds: float
) -> Point:
    rate = today + sum(gain.per_s for gain in gains) / per_s
    margin, widest = sum(gain.margin_per_s for gain in gains) / per_s, _WIDEST_MARGIN[factor > 1]
    if margin <= widest:
        least, most = (today, 1.0) if factor > 1 else (0.0, today)
        rate, low, high = (min(max(rate + off, least), most) for off in (0, -margin, margin))
        return Point(factor, size, rate, low, high)
    if why := next(filter(None, (gain.unknown for gain in gains)), None):
        return _unknown(factor, size, why, None)
    if needs_s := max((gain.needs_s or 0 for gain in gains), default=0):
        return _unknown(
            factor,
            size,
            "too little was evicted during the observation to tell",
            needs_s,
        )
    return _unknown(factor, size, "too few reads were seen", 1.5 * seconds * (margin / widest) ** 2)


def _unknown(factor: float, size: int, why: str, needs_s: float | None) -> Point:
    if needs_s:
        unit = 3600 if needs_s > 7200 else 60 if needs_s > 120 else 10
        needs_s = -(-needs_s // unit) * unit
        why += f"; observe for about {format_duration(needs_s)}"
    return Point(factor, size, reason=why, needs_seconds=needs_s)
