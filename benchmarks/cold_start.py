"""What `cold-start` predicts, beside a real flush; and the peak that `warm` saves.

Run: python -m benchmarks.cold_start [FILE...], with traces as for benchmarks.tier.
"""

import asyncio
import contextlib
import gc
import itertools
import json
import lzma
import random
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import hiredis
import numpy as np
from aiohttp import web

from benchmarks.harness import CACHECTL, run
from cachectl.sandbox import Sandbox
from cachectl.sandbox.processes import HOST, free_port

_RATE, _AFTER_S, _EARLIER_READS = 800, 10, 20_000
_FLUSHES = 3
_LOAD_S = {"user": 0.002, "price": 0.005, "report": 0.08}
_FAMILIES = [*["user"] * 5, *["price"] * 3, *["report"] * 2]


def zipf() -> Iterator[int]:
    weights, rng = 1 / np.arange(1, 20_001), np.random.default_rng(1)
    while True:
        yield from rng.choice(len(weights), 100_000, p=weights / weights.sum()).tolist()


def key_of(id_: int) -> str:
    return f"{_FAMILIES[id_ % len(_FAMILIES)]}:{id_}"


class Pipe(asyncio.Protocol):
    """One connection for all callers. redis-py would make the load generator the slow part."""

    def connection_made(self, transport) -> None:
        self.transport, self._reader, self._waiting = transport, hiredis.Reader(), deque()

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        for reply in iter(self._reader.gets, False):
            self._waiting.popleft().set_result(reply)

    def call(self, *command: str) -> asyncio.Future:
        self.transport.write(hiredis.pack_command(command))
        self._waiting.append(asyncio.Future())
        return self._waiting[-1]


class Shop:
    """Cache-aside, over a database that only takes time. It notes each load."""

    def __init__(self, server, ids: Iterator[int], *, shared: bool) -> None:
        self._server, self._ids, self._shared = server, ids, shared
        self.redis = server.client()
        self.loads: list[tuple[float, float, str]] = []  # from when, until when, and the family
        self._flights: dict[str, asyncio.Task] = {}

    async def fill(self) -> None:
        earlier = {key_of(id_) for id_ in itertools.islice(self._ids, _EARLIER_READS)}
        self.redis.mset(dict.fromkeys(earlier, "v"))
        connect = asyncio.get_running_loop().create_connection
        _, self._pipe = await connect(Pipe, HOST, self._server.port)
        gc.freeze()

    async def read(self, key: str) -> None:
        if await self._pipe.call("GET", key):
            return
        if not self._shared:
            await self._load(key)
            return
        if key not in self._flights:
            self._flights[key] = asyncio.create_task(self._load(key))
            self._flights[key].add_done_callback(lambda _: self._flights.pop(key))
        await self._flights[key]

    async def _load(self, key: str) -> None:
        began, family = time.monotonic(), key.partition(":")[0]
        await asyncio.sleep(_LOAD_S[family])
        self.loads.append((began, time.monotonic(), family))
        await self._pipe.call("SET", key, "v", "EX", "3600")

    @contextlib.asynccontextmanager
    async def traffic(self) -> AsyncIterator[None]:
        async def arrive() -> None:
            rng, at = random.Random(1), time.monotonic()
            while True:
                at += rng.expovariate(_RATE)
                await asyncio.sleep(at - time.monotonic())
                reads.create_task(self.read(key_of(next(self._ids))))

        async with asyncio.TaskGroup() as reads:
            arriving = reads.create_task(arrive())
            yield
            arriving.cancel()

    def each_second(self, since: float, seconds: int) -> list[tuple[int, float]]:
        """The loads that began in it, and the mean number under way."""
        return [
            (
                sum(at <= began < at + 1 for began, _, _ in self.loads),
                sum(max(min(end, at + 1) - max(began, at), 0) for began, end, _ in self.loads),
            )
            for at in (since + second for second in range(seconds))
        ]

    async def cachectl(self, *words: object) -> dict:
        words = (CACHECTL, *words, "-u", self._server.url, "--yes", "--format", "json")
        return json.loads((await asyncio.to_thread(run, *words)).output)

    async def cut_the_monitor(self) -> None:
        """As the watchdog does on a server that is pressed."""
        while True:
            await asyncio.sleep(1.5)
            for client in self.redis.client_list():
                if "O" in client["flags"]:
                    self.redis.client_kill_filter(_id=client["id"])


def _off(predicted: float, reals: list[float]) -> str:
    each = " ".join(f"{predicted / real - 1:+.0%}" for real in reals)
    return f"{predicted:8,.1f} {predicted / statistics.mean(reals) - 1:+6.1%} ({each})"


async def predict_then_flush(title: str, shop: Shop, *, paused: bool = False) -> None:
    await shop.fill()
    async with shop.traffic():
        cutting = asyncio.create_task(shop.cut_the_monitor()) if paused else None
        began = time.monotonic()
        report = await shop.cachectl("cold-start", "--duration", 60 if paused else 30)
        if cutting:
            cutting.cancel()
        flushes = []
        for _ in range(_FLUSHES):
            shop.redis.flushall()
            flushes.append(time.monotonic())
            await asyncio.sleep(_AFTER_S + 0.2)
    reals, predicted = [shop.each_second(at, _AFTER_S) for at in flushes], report["after_flush"]
    ours = np.array([(each["loads"], each["loads_in_flight"]) for each in predicted[:_AFTER_S]])
    figures = (lambda s: s[:, 0].sum(), lambda s: s[0, 0], lambda s: s[:, 1].mean())
    cells = [_off(of(ours), [of(np.array(real)) for real in reals]) for of in figures]
    print(f"{title:<24}", " |".join(cells))
    times = []
    for each in report["families"]:
        own = (
            b - a for a, b, name in shop.loads if began < a < flushes[0] and name in each["pattern"]
        )
        times.append(f"{each['load_seconds'] * 1000:.1f}/{statistics.median(own) * 1000:.1f} ms")
    bases = {each["shared_loads_from"] for each in report["families"]}
    print(f"{'':<26}{report['seconds']:.0f} s seen; loads of", *times, "; sharing:", *bases)


async def warm_then_serve(shop: Shop) -> None:
    async def page(request: web.Request) -> web.Response:
        await shop.read("{family}:{id}".format(**request.match_info))
        return web.Response()

    async def serve(title: str) -> None:
        began = time.monotonic()
        async with shop.traffic():
            await asyncio.sleep(_AFTER_S)
        show(title, began, _AFTER_S)

    def show(title: str, began: float, seconds: int) -> None:
        loads, in_flight = zip(*shop.each_second(began, seconds), strict=True)
        steps = sorted(s for a, b, _ in shop.loads if a >= began for s in ((a, 1), (b, -1)))
        at_once = max(itertools.accumulate(step for _, step in steps))
        print(f"{title:<28}{max(loads):10,}{max(in_flight):12.1f}{at_once:10}", flush=True)

    service = web.AppRunner(web.Application(), access_log=None)
    service.app.router.add_get("/{family}/{id}", page)
    await service.setup()
    await web.TCPSite(service, HOST, port := free_port()).start()
    await shop.fill()
    with tempfile.TemporaryDirectory() as folder:
        keys = Path(folder, "keys.json")
        async with shop.traffic():
            await shop.cachectl("cold-start", "--duration", 60, "--save", keys)
        print(f"{'The worst second':<28}{'loads':>10}{'under way':>12}{'at once':>10}")
        await serve("Before the flush")
        shop.redis.flushall()
        await serve("Cold")
        shop.redis.flushall()
        began, url = time.monotonic(), f"http://{HOST}:{port}/{{family}}/{{id}}"
        done = await shop.cachectl(
            "warm", keys, "--key", "{family}:{id}", "--http", url, "--rate", 200
        )
        show(f"warm: {done['warmed']:,} keys, {done['seconds']:.0f} s", began, int(done["seconds"]))
        await serve("After warm")
    await service.cleanup()


def main() -> None:
    sources = {"Zipf": zipf}
    for path in map(Path, sys.argv[1:]):
        ids = np.frombuffer(lzma.decompress(path.read_bytes()), ">u4").tolist()
        sources[path.name.partition(".")[0]] = lambda ids=ids: itertools.cycle(ids)
    print(f"Predicted, and its error against {_FLUSHES} flushes' mean (and against each), of:")
    print(f"loads in {_AFTER_S} s | loads in the first second | the mean under way")
    with Sandbox() as sandbox:
        for (name, source), shared in itertools.product(sources.items(), (False, True)):
            shop = Shop(sandbox.redis(), source(), shared=shared)
            asyncio.run(predict_then_flush(f"{name}, shared" if shared else name, shop))
        shop = Shop(sandbox.redis(), zipf(), shared=False)
        asyncio.run(predict_then_flush("Zipf, MONITOR paused", shop, paused=True))
        asyncio.run(warm_then_serve(Shop(sandbox.redis(), zipf(), shared=False)))


if __name__ == "__main__":
    main()
