"""Finds the families whose values hold an expiry of their own, as Rails' and Keyv's do.

Their readers miss at that time or at the key's deadline, whichever comes first.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from cachectl import values
from cachectl.errors import CannotFinish
from cachectl.keyspace.summary import FamilySummary, InnerExpiry
from cachectl.protocol.faults import Refusal
from cachectl.servers.link import Argument, Link
from cachectl.servers.throttle import Throttle
from cachectl.servers.topology import Deployment, Node
from cachectl.units import format_size

NEVER_MS = 1 << 60
_MOST_BYTES = 1 << 20  # of one value, and of one call's replies
_ASSUMED_BYTES = _MOST_BYTES // 16  # where the server gives no sizes
_NAMES_A_CALL = 500
_FIRST_LOOK = 8
_BYTES_OF_A_FAMILY = 8 << 20
_CPU_S_OF_A_FAMILY = 0.5  # some entries hold their expiry after their value, which must be parsed
# Past either, a family gets only its first look, unless that shows TTLs that are too late.
_MOST_READ, _MOST_CPU_S = 3000, 1


class ValueLook:
    """Reads strings on one node, in bounded calls."""

    def __init__(self, node: Node, throttle: Throttle) -> None:
        self._throttle = throttle
        self._link: Link = node.open_link()
        if not node.info.version or node.info.version >= (7, 2):  # or the ACL log would note it
            self._link.attempt("CLIENT", "NO-TOUCH", "ON")

    def ask(self, commands: Sequence[tuple[Argument, ...]]) -> list[Any]:
        with self._throttle.turn():
            return self._link.pipeline(commands)

    def strings(self, names: Sequence[bytes]) -> Iterator[bytes | Refusal]:
        """The start of each, which is empty if it has gone."""
        for start in range(0, len(names), _NAMES_A_CALL):
            some = names[start : start + _NAMES_A_CALL]
            sizes = self.ask([("MEMORY", "USAGE", name) for name in some])
            batch: list[tuple[Argument, ...]] = []
            room = _MOST_BYTES
            for name, usage in zip(some, sizes, strict=True):
                size = usage if isinstance(usage, int) else _ASSUMED_BYTES
                if batch and size > room:
                    yield from self.ask(batch)
                    batch, room = [], _MOST_BYTES
                batch.append(("GETRANGE", name, 0, _MOST_BYTES))
                room -= size
            yield from self.ask(batch)

    def expiries_ms(self, names: Sequence[bytes]) -> list[int]:
        found = (isinstance(raw, bytes) and values.envelope(raw) for raw in self.strings(names))
        return [_in_ms(envelope) if envelope else NEVER_MS for envelope in found]


def _in_ms(envelope: values.Layer) -> int:
    at_s = envelope.expires_at_s
    if at_s is None or math.isnan(at_s):
        return NEVER_MS
    return round(min(max(at_s * 1000, 0), NEVER_MS))


class ValueLooks:
    """It connects only if there is something to look at."""

    def __init__(self, deployment: Deployment, max_load: float) -> None:
        self._deployment, self._max_load = deployment, max_load
        self._looks: dict[Node, ValueLook] = {}

    def by_node(self, names: Sequence[bytes]) -> Iterator[tuple[Node, ValueLook, list[bytes]]]:
        shares: dict[Node, list[bytes]] = {}
        for name in names:
            shares.setdefault(self._deployment.node_for(name), []).append(name)
        for node, share in shares.items():
            if node not in self._looks:
                self._looks[node] = ValueLook(node, Throttle(self._max_load, node.round_trips_s[0]))
            yield node, self._looks[node], share


class _Sampler:
    def __init__(self, looks: ValueLooks) -> None:
        self._looks, self._left, self._cpu_s = looks, _MOST_READ, 0.0

    def _envelopes(
        self, look: ValueLook, names: Sequence[bytes], until_cpu_s: float
    ) -> Iterator[tuple[bytes, values.Layer | str | None]]:
        """Of each key that there is time for: its envelope, or why that could not be read."""
        for name, raw in zip(names, look.strings(names), strict=True):
            if isinstance(raw, Refusal):
                yield name, raw.reason("GETRANGE")
                continue
            began_s = time.thread_time()
            envelope = values.envelope(raw)
            self._cpu_s += time.thread_time() - began_s
            yield name, _problem(envelope, raw) or envelope
            if self._cpu_s > until_cpu_s:
                return

    def _sample(self, names: Sequence[bytes]) -> tuple[InnerExpiry | None, str | None]:
        """What they hold, and why they could not be read if none could."""
        formats, pairs, problems = list[str](), list[tuple[int, int]](), list[str]()
        read, until_cpu_s = 0, self._cpu_s + _CPU_S_OF_A_FAMILY
        for node, look, share in self._looks.by_node(names):
            inner_ms = {}
            for name, found in self._envelopes(look, share, until_cpu_s):
                read += 1
                if isinstance(found, str):
                    problems.append(found)
                elif found and found.expires_at_s is not None:
                    inner_ms[name] = _in_ms(found)
                    formats.append(found.name)
            deadlines_ms = _deadlines_ms(node, look, list(inner_ms))
            pairs += zip(deadlines_ms, inner_ms.values(), strict=True)
        if pairs := [pair for pair in pairs if pair[0] >= 0]:
            return InnerExpiry(formats[0], read, *zip(*pairs, strict=True)), None
        return None, problems[0] if len(problems) == read else None

    def looked_at(self, stats: FamilySummary) -> FamilySummary:
        each_bytes = (stats.bytes or 0) // stats.keys + 1
        names = stats.expiring_strings[: _BYTES_OF_A_FAMILY // each_bytes + 1]
        found, problem = self._sample(names[:_FIRST_LOOK])
        has_room = self._left > 0 and self._cpu_s < _MOST_CPU_S
        if found and len(names) > _FIRST_LOOK and (has_room or found.lags):
            self._left -= len(names)
            found = self._sample(names)[0] or found
        return replace(stats, inner_expiry=found, values_problem=problem)


def _problem(envelope: values.Layer | None, raw: bytes) -> str | None:
    if not envelope or envelope.expires_at_s or not isinstance(envelope.inside, values.Opaque):
        return None
    if len(raw) > _MOST_BYTES:
        return f"they are over {format_size(_MOST_BYTES)}"
    return envelope.inside.what


def _deadlines_ms(node: Node, look: ValueLook, names: list[bytes]) -> list[int]:
    """Negative where there is none."""
    if not names:
        return []
    command, from_ms = ("PEXPIRETIME", 0) if node.saved_at_ms else ("PTTL", node.now_ms())
    replies = look.ask([(command, name) for name in names])
    return [from_ms + ms if isinstance(ms, int) and ms >= 0 else -1 for ms in replies]


def with_inner_expiries(
    deployment: Deployment,
    families: Sequence[FamilySummary],
    max_load: float,
    wanted: Callable[[FamilySummary], bool],
) -> tuple[FamilySummary, ...]:
    sampler, found = _Sampler(ValueLooks(deployment, max_load)), list(families)
    for place, stats in enumerate(found):
        if stats.expiring_strings and wanted(stats):
            try:
                found[place] = sampler.looked_at(stats)
            except CannotFinish as error:
                # The server would keep each of the others waiting as long.
                rest = (
                    replace(each, values_problem=str(error)) if wanted(each) else each
                    for each in found[place:]
                )
                return (*found[:place], *rest)
    return tuple(found)
