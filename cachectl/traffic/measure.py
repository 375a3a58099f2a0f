"""Picks the best method that a deployment allows, and measures with it."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

from cachectl.config import DeclaredFamily
from cachectl.errors import CachectlError, CannotFinish
from cachectl.protocol.address import Endpoint
from cachectl.protocol.connecting import of_member
from cachectl.protocol.faults import Refusal
from cachectl.servers.info import Info
from cachectl.servers.interrupts import deferred_interrupt
from cachectl.servers.policies import Reach, reach_of
from cachectl.servers.throttle import DEFAULT_MAX_LOAD
from cachectl.servers.topology import Deployment, Node
from cachectl.traffic.counters import counted, read_reports
from cachectl.traffic.monitor_window import NoNotifications, NotAllowed
from cachectl.traffic.observer import Observer
from cachectl.traffic.result import Traffic
from cachectl.traffic.tally import TrafficTally
from cachectl.traffic.watchdog.flags import NEEDED, SETTING, hides_flags, read_flags
from cachectl.units import format_duration, format_size, plural

Wanted = Literal["best", "exact", "estimated", "counters"]
# Given each node whose flags would change, with those flags; says whether they may.
Ask = Callable[[dict[Endpoint, str]], bool]

_LEAST_ROOM_SHARE = 0.05
_LEAST_ROOM_BYTES = 40 << 20  # what the server itself lets a subscriber's buffer reach, and more


@dataclass(frozen=True)
class MeasureOptions:
    duration_s: float
    method: Wanted = "best"
    max_load: float = DEFAULT_MAX_LOAD
    families: Sequence[DeclaredFamily] = ()


def measure(deployment: Deployment, options: MeasureOptions, ask: Ask) -> Traffic:
    replicas, gaps = _replicas(deployment)
    gaps += [f"a shard was not observed: {why}" for why in deployment.unreachable.values()]
    nodes, notes = [*replicas, *deployment.nodes], list[str]()
    try:
        before = _lookups(nodes)
        traffic = None
        if options.method != "counters":
            traffic = _monitor(deployment, nodes, options, ask, notes)
        if traffic is None:
            traffic = _counters_or_info(deployment, options, notes)
        hits, misses = (now - then for now, then in zip(_lookups(nodes), before, strict=True))
    finally:
        for node in replicas:
            node.close()
    return replace(
        traffic,
        server_hits=hits,
        server_misses=misses,
        notes=tuple(notes),
        gaps=() if traffic.method == "counters" else tuple(gaps),
    )


def _replicas(deployment: Deployment) -> tuple[list[Node], list[str]]:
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


def _lookups(nodes: list[Node]) -> tuple[int, int]:
    replies = (node.link.attempt("INFO", "stats") for node in nodes)
    infos = [Info.parse(reply) for reply in replies if isinstance(reply, bytes)]
    hits, misses = (sum(i.number(f"keyspace_{name}") for i in infos) for name in ("hits", "misses"))
    return int(hits), int(misses)


def lacks_room(node: Node) -> str | None:
    """A server that cannot evict would refuse writes to make room for MONITOR's buffer."""
    if node.info_problem:
        return f"MONITOR is unsafe without knowing the free memory, and {node.info_problem}"
    limit, policy = node.info.number("maxmemory"), node.info.text("maxmemory_policy")
    expiring = any(record.get("expires") != "0" for record in node.info.records("db").values())
    reach = reach_of(policy)
    if not limit or reach is Reach.ALL or (reach is Reach.EXPIRING and expiring):
        return None
    room = limit - node.info.number("used_memory")
    if room >= max(_LEAST_ROOM_SHARE * limit, min(_LEAST_ROOM_BYTES, limit / 4)):
        return None
    free = format_size(max(room, 0))
    evicts = "cannot evict" if reach is not None else f"has the unknown policy '{policy}'"
    return f"{node.endpoint} {evicts} and has {free} free, too little for MONITOR's buffer"


def _monitor(
    deployment: Deployment, nodes: list[Node], options: MeasureOptions, ask: Ask, notes: list[str]
) -> Traffic | None:
    try:
        if problem := next(filter(None, map(lacks_room, nodes)), None):
            raise NotAllowed(problem)
        if options.method != "estimated":
            try:
                changes = _unset(nodes)
                if not (consent := ask(changes)) and changes:
                    raise NoNotifications("keymiss notifications need your consent (--yes)")
                return _observe(deployment, nodes, options, notes, exact=True, consent=consent)
            except NoNotifications as error:
                if options.method == "exact":
                    raise
                notes.append(f"Not exact: {error}.")
        return _observe(deployment, nodes, options, notes, exact=False, consent=False)
    except NotAllowed as error:
        if options.method != "best":
            raise
        notes[:] = [f"No MONITOR: {error}."]
        return None


def _unset(nodes: list[Node]) -> dict[Endpoint, str]:
    """The flags of each node that does not send keymiss notifications."""
    found = {}
    for node in nodes:
        flags = read_flags(node.link)
        if isinstance(flags, Refusal):
            raise NoNotifications(flags.reason("CONFIG GET"))
        if NEEDED - set(flags) and hides_flags(flags, node.info):
            raise NoNotifications(
                f"{SETTING} has A, which hides other flags that a change would lose; "
                "add E and m to it yourself"
            )
        if NEEDED - set(flags):
            found[node.endpoint] = flags
    return found


def flag_changes(deployment: Deployment) -> dict[Endpoint, str]:
    """What an exact measurement would have to change."""
    replicas, _ = _replicas(deployment)
    try:
        return _unset([*replicas, *deployment.nodes])
    except NoNotifications:
        return {}
    finally:
        for node in replicas:
            node.close()


def _observe(
    deployment: Deployment,
    nodes: list[Node],
    options: MeasureOptions,
    notes: list[str],
    *,
    exact: bool,
    consent: bool,
) -> Traffic:
    tally = TrafficTally(options.families)
    with deferred_interrupt() as interrupt:
        observer = Observer(nodes, tally, exact, consent, options.max_load, interrupt.is_set)
        seen = observer.observe(options.duration_s)
    for reason, count in seen.early_ends.items():
        notes.append(
            f"This is a sample of {format_duration(seen.seconds)}: {plural(count, 'window')} "
            f"ended early because {reason}."
        )
    if read_reports(deployment):
        notes.append(
            "Hits inside cachectl.client processes are not seen; --method counters has them."
        )
    total = seen.check.server_misses if seen.check and seen.all_checked and not exact else None
    families = tally.families(seen.seconds, total)
    if seen.check and not exact:
        seen.check = replace(seen.check, seen_misses=sum(each.misses for each in families))
    return Traffic(
        "exact" if exact else "estimated",
        seen.seconds,
        families,
        check=seen.check,
        interrupted=interrupt.is_set(),
    )


def _counters_or_info(deployment: Deployment, options: MeasureOptions, notes: list[str]) -> Traffic:
    earlier = read_reports(deployment)
    if not earlier and options.method == "counters":
        raise CannotFinish("no cachectl.client process publishes its counters in this database")
    if not earlier and (problem := deployment.nodes[0].info_problem):
        raise CannotFinish(f"nothing here shows hits and misses: {problem}", " ".join(notes))
    began = time.monotonic()
    with deferred_interrupt() as interrupt:
        _wait(interrupt, options.duration_s)
    took_s = time.monotonic() - began
    if not earlier:
        notes.append("No cachectl.client process publishes counters, so there is only the total.")
        return Traffic("info", took_s, (), interrupted=interrupt.is_set())
    now = read_reports(deployment)
    if {(r.id, r.uptime_s) for r in now} <= {(r.id, r.uptime_s) for r in earlier}:
        now, earlier = earlier, []
        notes.append("No process reported anew in this time, so each counts from its start.")
    processes = plural(len(now), "process", "processes")
    notes.append(f"From {processes} that use cachectl.client; other readers are not seen.")
    families = counted(now, earlier, options.families)
    return Traffic("counters", took_s, families, interrupted=interrupt.is_set())


def _wait(interrupt: threading.Event, seconds: float) -> None:
    # In short sleeps: a signal handler cannot set an event that its own thread waits on.
    until = time.monotonic() + seconds
    while not interrupt.is_set() and time.monotonic() < until:
        time.sleep(0.02)
