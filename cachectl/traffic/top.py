"""What is busiest on a server over one interval, by family, key, client and command."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cachectl.keynames import globs
from cachectl.keynames.masking import ShowKey
from cachectl.keynames.shapes import pattern_of
from cachectl.servers.clients import client_list
from cachectl.servers.info import Info, to_number, total
from cachectl.servers.link import CLIENT_NAME
from cachectl.servers.slowlog import SlowEntry, read_slowlog
from cachectl.servers.topology import Deployment, Node
from cachectl.text import escape
from cachectl.traffic.activity import Activity, Counts, host_of
from cachectl.traffic.document import load_data
from cachectl.traffic.result import Signs, Traffic

_MOST_LISTED_APART = 5  # connections of one host that have no name
_MOST_SLOW = 20
_OURS = re.compile(
    r"info|ping|echo|monitor|(un)?subscribe|(client|config|slowlog|pubsub|command)\b.*"
)


@dataclass(frozen=True)
class Row:
    name: str
    counts: Counts
    knows_misses: bool
    more: dict[str, object] = field(default_factory=dict)

    @property
    def loads_in_flight(self) -> float:
        """0 where it is not known, which is in every list but the families'."""
        found = self.more.get("loads_in_flight")
        return found if isinstance(found, float) else 0

    @property
    def hit_rate(self) -> float | None:
        counts = self.counts
        return (
            max(1 - counts.misses / counts.reads, 0) if counts.reads and self.knows_misses else None
        )


@dataclass(frozen=True)
class Slow:
    at_s: int
    seconds: float
    command: str
    key: str | None
    family: str | None
    client: str


@dataclass(frozen=True)
class ServerInterval:
    """By the server's own counters, for all databases and all of the interval."""

    seconds: float
    used_memory: int | None
    maxmemory: int | None
    commands: int | None
    evicted_keys: int | None
    expired_keys: int | None
    mean_command_seconds: float | None
    round_trip_seconds: float


@dataclass(frozen=True)
class Top:
    traffic: Traffic
    views: dict[str, list[Row]]  # families, keys, clients and commands
    slow: list[Slow]  # newest first
    server: ServerInterval
    notes: list[str]


class TopReader:
    """Remembers the slow log's place between intervals."""

    def __init__(self, show_key: ShowKey) -> None:
        self._show_key = show_key
        self._last_slow: dict[object, int] = {}

    def read(self, deployment: Deployment, observe: Callable[[Deployment], Traffic]) -> Top:
        nodes, notes = deployment.nodes, list[str]()
        names = _client_names(nodes, notes)
        for node in nodes:
            if node.endpoint not in self._last_slow:
                entries = read_slowlog(node, 1)
                self._last_slow[node.endpoint] = (
                    -1 if isinstance(entries, str) else max((e.id for e in entries), default=-1)
                )
        traffic = observe(deployment)
        later = [_info(node) for node in nodes]
        if problem := later[0].lacks("used_memory", "maxmemory", "evicted_keys", "expired_keys"):
            notes.append(f"Some figures are unknown: {problem}.")
        activity = traffic.activity or Activity()
        names |= activity.names | _client_names(nodes, [])
        family_of = _family_finder(traffic)
        exact, times = traffic.method == "exact", _command_times(nodes, later)
        # An estimate is by family, so the other lists cannot hold it.
        knows_all = exact and not traffic.unannounced
        theirs = {
            pair: c
            for pair, c in activity.pairs.items()
            if names.get(pair[0]) != CLIENT_NAME.encode()
        }
        views = {
            "families": list(_families(traffic)),
            "keys": [
                Row(
                    self._show_key(key, family := family_of(key)),
                    counts,
                    knows_all,
                    {"family": family},
                )
                for key, counts in traffic.busiest_keys.items()
            ],
            "clients": _clients(theirs, names, knows_all),
            "commands": _commands(theirs if traffic.activity else None, times, traffic),
        }
        for rows in views.values():
            rows.sort(key=lambda row: (-row.counts.reads - row.counts.writes, -row.counts.calls))
        slow = [each for node in nodes for each in self._new_slow(node, family_of, notes)]
        slow.sort(key=lambda each: -each.at_s)
        return Top(traffic, views, slow[:_MOST_SLOW], _interval(nodes, later, times), notes)

    def _new_slow(
        self, node: Node, family_of: Callable[[bytes], str], notes: list[str]
    ) -> list[Slow]:
        entries = read_slowlog(node, _MOST_SLOW)
        if isinstance(entries, str):
            notes += {f"Slow commands are not known: {entries}."} - set(notes)
            return []
        last, newest = self._last_slow[node.endpoint], max((e.id for e in entries), default=-1)
        self._last_slow[node.endpoint] = newest
        found = []
        for entry in entries:
            if (entry.id > last or newest < last) and not entry.is_ours:  # less after a restart
                key = _key_of(node, entry)
                family = family_of(key) if key else None
                shown = self._show_key(key, family or "") if key else None
                client = escape(entry.client_name or entry.address)
                found.append(Slow(entry.at_s, entry.took_s, entry.command, shown, family, client))
        return found


def _info(node: Node) -> Info:
    reply = node.link.attempt("INFO", "all")
    return Info.parse(reply) if isinstance(reply, bytes) else node.info


def _key_of(node: Node, entry: SlowEntry) -> bytes | None:
    """Only the server knows which argument is a key. Any other may be a value."""
    for arguments in (
        entry.arguments,
        entry.arguments[:2],
        entry.arguments[:3],
    ):  # long ones are cut
        keys = node.link.attempt("COMMAND", "GETKEYS", *arguments)
        if isinstance(keys, list) and keys:
            return re.sub(rb"\.\.\. \(\d+ more bytes\)$", b"", keys[0])
    return None


def _family_finder(traffic: Traffic) -> Callable[[bytes], str]:
    patterns = sorted((each.family.pattern for each in traffic.families), key=len, reverse=True)
    match = globs.first_match(patterns)

    def family_of(key: bytes) -> str:
        own, found = pattern_of(key), match(key) if patterns else None
        return own if own in patterns or not found else patterns[(found.lastindex or 1) - 1]

    return family_of


def _families(traffic: Traffic) -> Iterable[Row]:
    for each in traffic.families:
        writes = each.writes + (each.signs or Signs()).deletes
        if each.reads or writes:
            yield Row(
                each.family.pattern,
                Counts(0, each.reads, writes, each.misses, each.bytes_in or 0),
                not each.unjudged,
                {**load_data(each)},
            )


def _client_names(nodes: Sequence[Node], notes: list[str]) -> dict[bytes, bytes]:
    """By address. It is empty for one with no name, or for a socket file that several share."""
    found: dict[bytes, set[str]] = defaultdict(set)
    for node in nodes:
        rows = client_list(node)
        if isinstance(rows, str):
            notes += {f"Clients' names are not known: {rows}."} - set(notes)
        for row in () if isinstance(rows, str) else rows:
            address = row.get("addr", "")
            address = (
                f"unix:{address.removesuffix(':0')}" if "U" in row.get("flags", "") else address
            )
            found[address.encode()].add(row.get("name", ""))
    return {
        address: names.pop().encode() if len(names) == 1 else b""
        for address, names in found.items()
    }


def _clients(
    pairs: dict[tuple[bytes, bytes], Counts], names: dict[bytes, bytes], exact: bool
) -> list[Row]:
    unnamed: dict[bytes, set[bytes]] = defaultdict(set)
    for address, _ in pairs:
        if not names.get(address):
            unnamed[host_of(address)].add(address)
    totals: dict[bytes, Counts] = defaultdict(Counts)
    addresses: dict[bytes, set[bytes]] = defaultdict(set)
    for (address, _), counts in pairs.items():
        many = len(unnamed[host_of(address)]) > _MOST_LISTED_APART
        name = names.get(address) or (host_of(address) if many else address)
        totals[name].add(counts)
        addresses[name].add(address)
    return [
        Row(
            escape(name),
            counts,
            exact,
            {
                "connections": len(addresses[name]),
                "hosts": sorted({escape(host_of(a)) for a in addresses[name]}),
            },
        )
        for name, counts in totals.items()
    ]


def _command_times(nodes: Sequence[Node], later: Sequence[Info]) -> dict[str, list[float]]:
    """The calls and the seconds of each, in the interval."""
    times: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for node, info in zip(nodes, later, strict=True):
        for name, now in info.records("cmdstat_").items():
            was: dict[str, Any] = node.info.record(f"cmdstat_{name}")
            calls, usec = (to_number(now.get(f)) - to_number(was.get(f)) for f in ("calls", "usec"))
            if calls > 0 and not _OURS.fullmatch(name):
                sums = times[name.partition("|")[0].upper()]
                sums[:] = sums[0] + calls, sums[1] + usec / 1e6
    return dict(times)


def _commands(
    pairs: dict[tuple[bytes, bytes], Counts] | None, times: dict[str, list[float]], traffic: Traffic
) -> list[Row]:
    """Without MONITOR there are only the server's own counts of calls."""
    totals: dict[str, Counts] = defaultdict(Counts)
    if pairs is None:
        totals.update({name: Counts(round(calls)) for name, (calls, _) in times.items()})
    for (_, command), counts in (pairs or {}).items():
        totals[escape(command.upper())].add(counts)
    means = {name: seconds / calls for name, (calls, seconds) in times.items()}
    exact = traffic.method == "exact"
    return [
        Row(name, c, exact and name not in traffic.unannounced, {"mean_seconds": means.get(name)})
        for name, c in totals.items()
    ]


def _interval(
    nodes: Sequence[Node], later: Sequence[Info], times: dict[str, list[float]]
) -> ServerInterval:
    def now(name: str) -> int | None:
        number = total(later, name)
        return None if number is None else round(number)

    def added(name: str) -> int | None:
        after, before = now(name), total((node.info for node in nodes), name)
        return None if after is None or before is None else max(after - round(before), 0)

    calls, seconds = (sum(each[place] for each in times.values()) for place in (0, 1))
    return ServerInterval(
        time.monotonic() - nodes[0].info_read_at,
        now("used_memory"),
        now("maxmemory"),
        round(calls) if all(info.records("cmdstat_") for info in later) else None,
        added("evicted_keys"),
        added("expired_keys"),
        seconds / calls if calls else None,
        max(node.round_trips_s[len(node.round_trips_s) // 2] for node in nodes),
    )
