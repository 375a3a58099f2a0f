"""Adds up the reports of all processes. Those that have left stay in, or counters would fall."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import msgspec

from cachectl.client.telemetry import summed
from cachectl.client.transport.router import Router
from cachectl.protocol import names
from cachectl.protocol.reports import FamilyStats, Stats, parse_report

Families = dict[str, FamilyStats]

_GONE_AFTER_S = 600  # until then a silent process may come back with its counters
_KEPT_MS = 86_400_000


class _Ledger(msgspec.Struct):
    """In Redis, since each scrape may reach another process."""

    gone: Families = {}
    seen: dict[str, tuple[float, Families]] = {}


def _by_family(parts: Iterable[Families]) -> Families:
    grouped: dict[str, list[FamilyStats]] = {}
    for families in parts:
        for pattern, family in families.items():
            grouped.setdefault(pattern, []).append(family)
    return {pattern: summed(each) for pattern, each in sorted(grouped.items())}


async def of_all_processes(
    router: Router, prefix: str, own_id: str, own: Stats
) -> tuple[Stats, int] | None:
    """And how many are running. None if Redis cannot say. It closes the router."""
    ledger_key = names.totals_key(prefix)
    try:
        asked = [(b"ZRANGEBYSCORE", names.CLIENTS_KEY, 0, b"+inf"), (b"GET", ledger_key)]
        listed, stored = await router.execute(asked)
        if isinstance(listed, Exception) or isinstance(stored, Exception):
            return None
        replies = await router.execute([(b"GET", key) for key in listed]) if listed else []
        if any(isinstance(reply, Exception) for reply in replies):
            return None
        reports = filter(None, map(parse_report, filter(None, replies)))
        running = {each.id: each.stats for each in reports if each.settings.prefix == prefix}
        running[own_id] = own
        ledger = _updated(stored, running)
        await router.execute([(b"SET", ledger_key, msgspec.json.encode(ledger), b"PX", _KEPT_MS)])
    finally:
        await router.close()
    families = _by_family([ledger.gone, *(each for _, each in ledger.seen.values())])

    def each(name: str) -> list[Any]:
        return [getattr(stats, name) for stats in running.values()]

    total = replace(
        own,
        total=summed([*families.values()]),
        families=families,
        breaker_open=any(each("breaker_open")),
        bus_connected=all(each("bus_connected")),
        setup_fault=next(filter(None, each("setup_fault")), None),
        pending_invalidations=sum(each("pending_invalidations")),
        local_entries=sum(each("local_entries")),
        local_bytes=sum(each("local_bytes")),
    )
    return total, len(running)


def _updated(stored: bytes | None, running: dict[str, Stats]) -> _Ledger:
    try:
        ledger = msgspec.json.decode(stored or b"{}", type=_Ledger)
    except msgspec.DecodeError:
        ledger = _Ledger()
    now = time.time()
    for process, stats in running.items():
        # A process's own scrape is ahead of its last report.
        _, last = ledger.seen.get(process, (0, {}))
        ledger.seen[process] = now, max(stats.families, last, key=_activity)
    left = [process for process, (at, _) in ledger.seen.items() if now - at > _GONE_AFTER_S]
    ledger.gone = _by_family([ledger.gone, *(ledger.seen.pop(process)[1] for process in left)])
    return ledger


def _activity(families: Families) -> int:
    return sum(f.hits + f.misses + f.loads + f.invalidations for f in families.values())
