"""The expiring report of counters and settings that each process keeps in Redis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Literal

import msgspec

from cachectl import __version__
from cachectl.client.errors import CacheUsageError
from cachectl.client.settings import Settings
from cachectl.client.telemetry import Stats, Telemetry
from cachectl.client.transport.node import describe
from cachectl.client.transport.router import Router
from cachectl.client.transport.script import Script

INDEX_KEY = b"cachectl:clients"  # a sorted set of the reports' keys, so that nobody need SCAN
_ANNOUNCE = Script.named("published.lua")
_INTERVALS_TO_EXPIRY = 5


@dataclass(frozen=True)
class ClientReport:
    """Counters only grow. Two reports with one `id` give rates over their `uptime_s`."""

    v: Literal[1]
    id: str
    library_version: str
    uptime_s: float
    settings: Settings
    stats: Stats


def parse_report(raw: bytes) -> ClientReport | None:
    """None for anything but a report in this format version."""
    try:
        return msgspec.json.decode(raw, type=ClientReport)
    except (msgspec.DecodeError, UnicodeDecodeError, CacheUsageError):
        return None


class Publisher:
    def __init__(
        self,
        process_id: str,
        settings: Settings,
        router: Router,
        stats: Callable[[], Stats],
        telemetry: Telemetry,
    ) -> None:
        self._id = process_id
        self._key = f"cachectl:client:{process_id}".encode()
        self._settings = settings
        self._router = router
        self._stats = stats
        self._telemetry = telemetry
        self._began = perf_counter()
        self._published = False

    async def publish(self) -> None:
        uptime_s = perf_counter() - self._began
        report = ClientReport(1, self._id, __version__, uptime_s, self._settings, self._stats())
        life_ms = math.ceil(max(self._settings.publish_interval * _INTERVALS_TO_EXPIRY, 1) * 1000)
        write = (b"SET", self._key, msgspec.json.encode(report), b"PX", life_ms)
        (reply,) = await self._router.execute([write])
        if not isinstance(reply, Exception):
            self._published = True
            listing = (INDEX_KEY, "cachectl:announce", self._key, life_ms)
            (reply,) = await _ANNOUNCE.run(self._router, [listing])
        if isinstance(reply, Exception):
            self._telemetry.warn(f"Counters are not published under cachectl: {describe(reply)}")

    async def withdraw(self) -> None:
        if self._published:
            await self._router.execute([(b"DEL", self._key), (b"ZREM", INDEX_KEY, self._key)])
