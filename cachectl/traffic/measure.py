"""Picks the best method that a deployment allows, and measures with it."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal, Self

from cachectl.config import DeclaredFamily
from cachectl.errors import CachectlError, CannotFinish
from cachectl.protocol.address import Endpoint
from cachectl.protocol.connecting import of_member
from cachectl.protocol.faults import Refusal
from cachectl.servers.info import Info, total
from cachectl.servers.interrupts import deferred_interrupt
from cachectl.servers.throttle import DEFAULT_MAX_LOAD
from cachectl.servers.topology import Deployment, Node
from cachectl.traffic import key_specs
from cachectl.traffic.commands import Commands
from cachectl.traffic.counters import counted, not_stored, read_reports, with_reasons
from cachectl.traffic.departures import Departures
from cachectl.traffic.history import History
from cachectl.traffic.observer import Observer
from cachectl.traffic.permission import Ask, FlagChanges, agreed_flags, changes_for, why_not_monitor
from cachectl.traffic.probes import probe_hits
from cachectl.traffic.result import Check, Traffic
from cachectl.traffic.tally import TrafficTally
from cachectl.traffic.tap import NoNotifications, NotAllowed
from cachectl.traffic.watchdog.flags import EVICTIONS, EXPIRIES, MISSES, Flags, channels
from cachectl.traffic.watchdog.handle import Watchdog
from cachectl.units import format_duration, plural

Wanted = Literal["best", "exact", "estimated", "counters"]
_CAUSES = EVICTIONS | EXPIRIES
_CHANCE_SHARE = 0.01  # a blocked command, for one, looks its key up again when it wakes
_LOOKUPS = ("keyspace_hits", "keyspace_misses")
_LEAST_UNHEARD = 5
_UNANNOUNCED = {
    "HGETEX": "The server counts no hit or miss for HGETEX, so its misses are estimated.",
    "HGETDEL": (
        "The server counts no hit or miss for HGETDEL, so its reads count as neither hits nor "
        "misses."
    ),
}


@dataclass(frozen=True)
class MeasureOptions:
    duration_s: float
    method: Wanted = "best"
    max_load: float = DEFAULT_MAX_LOAD
    families: Sequence[DeclaredFamily] = ()
    by_client: bool = False  # for `top`
    with_history: bool = False  # for `cold-start`

    @property
    def asks_causes(self) -> bool:
        return not (self.by_client or self.with_history)


class Session:
    """What samples that follow each other share: the flags stay on, and departures are known."""

    def __init__(
        self, stopped: Callable[[], bool] = lambda: False, began: Callable[[], None] = lambda: None
    ) -> None:
        self.stopped = stopped  # called many times a second
        self.began = began  # called when MONITOR is on
        self.departures = Departures()
        self._closing = contextlib.ExitStack()
        self._watchdog: Watchdog | None = None
        self._commands: Commands | None = None
        self.commands_problem: str | None = None  # why they are from the built-in table

    def commands(self, node: Node) -> Commands:
        if self._commands is None:
            if isinstance(described := key_specs.ask(node), str):
                self.commands_problem, described = described, {}
            self._commands = Commands(described, is_valkey="valkey_version" in node.info)
        return self._commands

    @property
    def watchdog(self) -> Watchdog:
        self._watchdog = self._watchdog or self._closing.enter_context(Watchdog())
        return self._watchdog

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()


def measure(deployment: Deployment, options: MeasureOptions, ask: Ask, session: Session) -> Traffic:
    replicas, gaps = join_replicas(deployment)
    gaps += [f"a shard was not observed: {why}" for why in deployment.unreachable.values()]
    nodes, notes = [*replicas, *deployment.nodes], list[str]()
    try:
        earlier_reports = read_reports(deployment)
        before = _lookups(nodes)
        traffic = None
        if options.method != "counters":
            traffic = _monitor(deployment, nodes, options, ask, session, notes)
        if traffic is None:
            traffic = _counters_or_info(deployment, options, session, notes)
        if before and (after := _lookups(nodes)):
            hits, misses, probes = (now - then for now, then in zip(after, before, strict=True))
            if traffic.method == "info":
                hits = max(hits - probes, 0)
            traffic = replace(traffic, server_hits=hits, server_misses=misses)
        reports = read_reports(deployment)
    finally:
        for node in replicas:
            node.close()
    if reports and traffic.method != "counters":
        notes.append(
            "Hits that cachectl.client serves from a process's own memory are not seen. --method "
            "counters includes them."
        )
    return replace(
        with_reasons(traffic, not_stored(reports, earlier_reports)),
        notes=tuple(notes),
        gaps=() if traffic.method == "counters" else (*gaps, *traffic.gaps),
    )


def join_replicas(deployment: Deployment) -> tuple[list[Node], list[str]]:
    """A read on a replica shows on that replica alone."""

    def join(endpoint: Endpoint) -> Node | str:
        try:
            address = of_member(deployment.address, endpoint, deployment.address.endpoints[0])
            node = Node(endpoint, address, min(deployment.nodes[0].timeout_s, 2))
        except CachectlError as error:
            return f"reads on a replica were not observed: {error}"
        if deployment.mode == "cluster":
            node.link.attempt("READONLY")
        return node

    endpoints = [
        endpoint
        for node in deployment.nodes
        for endpoint in node.replica_endpoints
        or [Endpoint(r["ip"], int(r["port"])) for r in node.info.replicas() if "port" in r]
    ]
    with ThreadPoolExecutor(16) as pool:
        joined = list(pool.map(join, endpoints))
    return [n for n in joined if isinstance(n, Node)], [n for n in joined if isinstance(n, str)]


def _lookups(nodes: list[Node]) -> tuple[int, int, int] | None:
    """Hits, misses, and those of the hits that were probes."""
    asked = (node.link.pipeline([("INFO", "stats"), ("INFO", "commandstats")]) for node in nodes)
    infos = [Info.parse(b"".join(r for r in replies if isinstance(r, bytes))) for replies in asked]
    hits, misses = (total(infos, name) for name in _LOOKUPS)
    if hits is None or misses is None:
        return None
    return int(hits), int(misses), int(sum(map(probe_hits, infos)))


def _monitor(
    deployment: Deployment,
    nodes: list[Node],
    options: MeasureOptions,
    ask: Ask,
    session: Session,
    notes: list[str],
) -> Traffic | None:
    try:
        if problem := next(filter(None, map(why_not_monitor, nodes)), None):
            raise NotAllowed(problem)
        if options.method != "estimated":
            try:
                wanted = _CAUSES if options.asks_causes and _may_hear(nodes[0]) else frozenset()
                flags, consent = agreed_flags(nodes, MISSES, wanted, ask)
                return _observe(deployment, nodes, options, session, notes, flags, consent)
            except NoNotifications as error:
                if options.method == "exact":
                    raise
                notes.append(f"Not exact: {error}.")
        return _observe(deployment, nodes, options, session, notes, frozenset(), False)
    except NotAllowed as error:
        if options.method != "best":
            raise
        notes[:] = [f"No MONITOR: {error}."]
        return None


def _may_hear(node: Node) -> bool:
    """An ACL can allow the channel of misses, and not those of their causes."""
    for channel in channels(_CAUSES, node.address.db):
        link = node.open_link()
        reply = link.attempt("SUBSCRIBE", channel)
        node.close_link(link)
        if isinstance(reply, Refusal):
            return False
    return True


def flag_changes(deployment: Deployment, *, causes: bool = True) -> FlagChanges:
    """What an exact measurement would have to change."""
    if any(node.address.provider and why_not_monitor(node) for node in deployment.nodes):
        return FlagChanges({}, frozenset())
    replicas, _ = join_replicas(deployment)
    try:
        for flags in (MISSES | _CAUSES, MISSES)[not causes :]:
            with contextlib.suppress(NoNotifications):
                return changes_for([*replicas, *deployment.nodes], flags)
        return FlagChanges({}, frozenset())
    finally:
        for node in replicas:
            node.close()


def _observe(
    deployment: Deployment,
    nodes: list[Node],
    options: MeasureOptions,
    session: Session,
    notes: list[str],
    flags: Flags,
    consent: bool,
) -> Traffic:
    exact, departures = bool(flags), session.departures if flags >= _CAUSES else None
    history = History() if options.with_history else None
    tally = TrafficTally(options.families, departures, by_client=options.by_client, history=history)
    with deferred_interrupt() as interrupt:
        observer = Observer(
            nodes,
            tally,
            session.commands(nodes[0]),
            flags,
            consent,
            options.max_load,
            lambda: session.stopped() or interrupt.is_set(),
            session.began,
        )
        seen = observer.observe(session.watchdog, options.duration_s)
    if seen.early_ends and not (seen.seconds or interrupt.is_set()):
        raise NotAllowed("each MONITOR connection was cut off before it showed anything")
    if exact and seen.check and not interrupt.is_set():
        _require_every_miss(seen.check)
    for reason, count in seen.early_ends.items():
        notes.append(
            f"This is a sample of {format_duration(seen.seconds)}: "
            f"{plural(count, 'observation window')} ended early because {reason}."
        )
    notes += (_UNANNOUNCED[name] for name in sorted(seen.unannounced))
    # The server's count of misses leaves out those that it does not announce.
    may_reconcile = seen.all_checked and not exact and "HGETEX" not in seen.unannounced
    misses = seen.check.server_misses if seen.check and may_reconcile else None
    families = tally.families(seen.seconds, misses)
    if seen.check and not exact:
        seen.check = replace(seen.check, seen_misses=sum(each.misses for each in families))
    if exact and nodes[0].lacks_figures(*_LOOKUPS):
        exact = False
        notes.append("Not exact: the server has no totals to check these counts against.")
    return Traffic(
        "exact" if exact else "estimated",
        seen.seconds,
        families,
        check=seen.check,
        gaps=tuple(_unexplained(seen.check, session)),
        unannounced=frozenset(seen.unannounced),
        sampled=bool(seen.early_ends),
        history=history,
        activity=tally.activity,
        busiest_keys=tally.busiest_keys(),
        interrupted=interrupt.is_set(),
    )


def _require_every_miss(check: Check) -> None:
    """A server can take the flags and announce nothing, which would look like a perfect cache."""
    if check.unheard_misses > max(_LEAST_UNHEARD, _CHANCE_SHARE * check.server_lookups):
        raise NoNotifications(
            f"the server counted {check.server_misses:,} misses but sent notifications for "
            f"{check.seen_misses:,}"
        )


def _unexplained(check: Check | None, session: Session) -> Iterator[str]:
    if check and check.unexplained > _CHANCE_SHARE * check.server_lookups:
        why = f" ({session.commands_problem})" if session.commands_problem else ""
        lookups = plural(check.unexplained, "lookup")
        yield f"the server counted {lookups} that cachectl could not trace to a command's keys{why}"


def _counters_or_info(
    deployment: Deployment, options: MeasureOptions, session: Session, notes: list[str]
) -> Traffic:
    earlier = read_reports(deployment)
    if not earlier and options.method == "counters":
        raise CannotFinish("no cachectl.client process publishes its counters in this database")
    if not earlier and (problem := deployment.nodes[0].lacks_figures(*_LOOKUPS)):
        raise CannotFinish(f"nothing here shows hits and misses: {problem}", " ".join(notes))
    began = time.monotonic()
    with deferred_interrupt() as interrupt:
        # In short sleeps: a signal handler cannot set an event that its own thread waits on.
        while time.monotonic() < began + options.duration_s:
            if session.stopped() or interrupt.is_set():
                break
            time.sleep(0.02)
    took_s = time.monotonic() - began
    if not earlier:
        notes.append(
            "No cachectl.client process publishes counters, so only the server's total hit rate is "
            "known."
        )
        return Traffic("info", took_s, (), interrupted=interrupt.is_set())
    now = read_reports(deployment)
    if {(r.id, r.uptime_s) for r in now} <= {(r.id, r.uptime_s) for r in earlier}:
        now, earlier = earlier, []
        notes.append(
            "No process published new counters during the observation, so each process's counts "
            "run from when it started."
        )
    processes = plural(len(now), "process", "processes")
    notes.append(f"From {processes} that use cachectl.client; other readers are not seen.")
    families = counted(now, earlier, options.families)
    return Traffic("counters", took_s, families, interrupted=interrupt.is_set())
