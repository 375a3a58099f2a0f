"""The expiring report of counters and settings that each process keeps in Redis."""

import math
from collections.abc import Callable
from time import perf_counter

import msgspec

from cachectl import __version__
from cachectl.client.telemetry import Telemetry, describe
from cachectl.client.transport.router import Router
from cachectl.client.transport.script import Script
from cachectl.protocol import names
from cachectl.protocol.reports import ClientReport, Stats, parse_report
from cachectl.protocol.settings import Settings

__all__ = ["ANNOUNCE", "Publisher", "parse_report"]

ANNOUNCE = Script(names.script("cachectl.client", "published.lua"))
_INTERVALS_TO_EXPIRY = 5


class Publisher:
    def __init__(
        self,
        settings: Settings,
        router: Router,
        stats: Callable[[], Callable[[], Stats] | None],  # a weak reference
        telemetry: Telemetry,
    ) -> None:
        self._key = f"{names.OWN}client:{telemetry.id}".encode()
        self._settings = settings
        self._router = router
        self._stats = stats
        self._telemetry = telemetry
        self._published = False

    async def publish(self) -> None:
        if (stats := self._stats()) is None:
            return
        uptime_s = perf_counter() - self._telemetry.began
        report = ClientReport(1, self._telemetry.id, __version__, uptime_s, self._settings, stats())
        life_ms = math.ceil(max(self._settings.publish_interval * _INTERVALS_TO_EXPIRY, 1) * 1000)
        write = (b"SET", self._key, msgspec.json.encode(report), b"PX", life_ms)
        (reply,) = await self._router.execute([write])
        if not isinstance(reply, Exception):
            self._published = True
            listing = (names.CLIENTS_KEY, names.step("announce"), self._key, life_ms)
            (reply,) = await ANNOUNCE.run(self._router, [listing])
        if isinstance(reply, Exception):
            self._telemetry.warn(f"Counters are not published under cachectl: {describe(reply)}")

    async def withdraw(self) -> None:
        if self._published:
            await self._router.execute(
                [(b"DEL", self._key), (b"ZREM", names.CLIENTS_KEY, self._key)]
            )
