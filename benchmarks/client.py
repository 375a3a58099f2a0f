"""cachectl.client beside plain redis-py, dogpile.cache and cashews, on one private Redis.

Needs the `bench` extra. Run: python -m benchmarks.client
"""

import asyncio
import json
import logging
import multiprocessing
import statistics
import threading
import time

import redis
import redis.asyncio

from benchmarks.client_peers import PEERS, TTL_S, dogpile_memory
from cachectl.sandbox import Sandbox

ROW = {"id": 7, "name": "Ada Lovelace", "email": "ada@example.com", "tags": ["a", "b"], "age": 36}
LOADER_S = 0.1
PROCESSES, CALLERS, COLD_ROUNDS = 4, 50, 7
HIT_ROUNDS, HITS = 41, 500


class Driver:
    """Calls a peer the way that its users would: from threads, or from tasks."""

    def __init__(self, name, url, **options):
        build, self.asynchronous = PEERS[name]
        self._loop = asyncio.new_event_loop()

        async def build_on_loop():
            return build(url, **options)

        self.get = self._loop.run_until_complete(build_on_loop())

    def loader(self, duration_s, on_load=lambda: None):
        def load():
            on_load()
            time.sleep(duration_s)
            return ROW

        async def load_async():
            on_load()
            await asyncio.sleep(duration_s)
            return ROW

        return load_async if self.asynchronous else load

    def repeat(self, key, load, times):
        """Seconds a call."""
        get = self.get

        async def awaited():
            for _ in range(times):
                await get(key, load)

        began = time.perf_counter()
        if self.asynchronous:
            self._loop.run_until_complete(awaited())
        else:
            for _ in range(times):
                get(key, load)
        return (time.perf_counter() - began) / times

    def crowd(self, key, load, start_at):
        """Each caller's latency from the planned start, which all processes share."""
        latencies = []

        def call():
            time.sleep(max(0, start_at - time.time()))
            self.get(key, load)
            latencies.append(time.time() - start_at)
            time.sleep(0.05)  # or this thread's teardown would delay the callers still waking

        async def call_async():
            await asyncio.sleep(start_at - time.time())
            await self.get(key, load)
            latencies.append(time.time() - start_at)

        async def gather():
            await asyncio.gather(*(call_async() for _ in range(CALLERS)))

        if self.asynchronous:
            self._loop.run_until_complete(gather())
            return latencies
        threads = [threading.Thread(target=call) for _ in range(CALLERS)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return latencies

    def close(self):
        self._loop.run_until_complete(self._cancel_tasks())

    @staticmethod
    async def _cancel_tasks():
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def cold_worker(name, url, pipe):
    driver, loads = Driver(name, url), []
    while order := pipe.recv():
        loads.clear()
        latencies = driver.crowd(
            order[0], driver.loader(LOADER_S, lambda: loads.append(1)), order[1]
        )
        pipe.send((len(loads), latencies))
    driver.close()


def cold_key(name, url):
    """The most loads in a round, and the median round's p99. The first round only warms up."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(PROCESSES)]
    workers = [
        context.Process(target=cold_worker, args=(name, url, theirs), daemon=True)
        for _, theirs in pipes
    ]
    for worker in workers:
        worker.start()
    rounds = []
    for number in range(COLD_ROUNDS + 1):
        order = (f"cold:{name}:{number}", time.time() + 0.25)
        for ours, _ in pipes:
            ours.send(order)
        results = [ours.recv() for ours, _ in pipes]
        latencies = sorted(each for _, some in results for each in some)
        rounds.append((sum(loads for loads, _ in results), latencies[len(latencies) * 99 // 100]))
    for (ours, _), worker in zip(pipes, workers, strict=True):
        ours.send(None)
        worker.join()
    return max(loads for loads, _ in rounds[1:]), statistics.median(p99 for _, p99 in rounds[1:])


def frozen(name, server):
    """Milliseconds added to the loader by the calls after the first three, or the error."""
    driver = Driver(name, server.url)
    load = driver.loader(LOADER_S)
    driver.repeat(f"warm:{name}", load, 1)
    server.freeze()
    try:
        calls = [driver.repeat(f"frozen:{name}:{n}", load, 1) for n in range(10)]
        return f"{(statistics.median(calls[3:]) - LOADER_S) * 1000:+.1f} ms"
    except redis.RedisError as error:
        return f"raises {type(error).__name__}"
    finally:
        server.thaw()
        driver.close()


def hits(title, drivers):
    """Rounds are interleaved, and each is compared with the first driver's in the same round."""
    times = {name: [] for name in drivers}
    for _ in range(HIT_ROUNDS):
        for name, driver in drivers.items():
            key, load = f"hit:{name.replace(' ', '')}:7", driver.loader(0)
            driver.repeat(key, load, 20)
            times[name].append(driver.repeat(key, load, HITS))
    print(f"\n{title}")
    baseline = next(iter(times.values()))
    for name, rounds in times.items():
        ratio = statistics.median(a / b for a, b in zip(rounds, baseline, strict=True))
        print(f"  {name:24}{statistics.median(rounds) * 1e6:8.1f} µs {ratio:6.2f}×")
        drivers[name].close()


def bare_get(url):
    client = redis.Redis.from_url(url)
    client.set("bare", json.dumps(ROW), ex=TTL_S)
    return lambda key, load: json.loads(client.get("bare"))


def bare_get_async(url):
    client = redis.asyncio.Redis.from_url(url)

    async def get(key, load):
        return json.loads(await client.get("bare"))

    return get


def main():
    logging.disable(logging.CRITICAL)
    compared = list(PEERS)
    PEERS["GET and json.loads"] = (bare_get, False)
    PEERS["asyncio GET"] = (bare_get_async, True)
    PEERS["dogpile memory"] = (dogpile_memory, False)
    with Sandbox() as sandbox:
        server = sandbox.redis()
        url = server.url

        def drivers(*names, **options):
            return {name: Driver(name, url, **options) for name in names}

        others = drivers("cachectl", local_ttl=0)
        hits("Redis hit (target 1.1×)", drivers("GET and json.loads", "dogpile.cache") | others)
        # cashews takes its lock on hits too, so they are timed without it.
        others = drivers("cashews", lock=False) | drivers("cachectl asyncio", local_ttl=0)
        hits("Redis hit, asyncio (target 1.1×)", drivers("asyncio GET") | others)
        others = drivers("cachectl", "cachectl decorator", "cachectl asyncio")
        others["cashews"] = Driver("cashews", "mem://", lock=False)
        hits("In-process hit (target 0.5×)", drivers("dogpile memory") | others)

        compared.remove("cachectl decorator")
        print(f"\nCold key, {PROCESSES} × {CALLERS} callers (target: 1 load, p99 under 125 ms)")
        for name in compared:
            loads, p99_s = cold_key(name, url)
            print(f"  {name:24}{loads:4} loads {p99_s * 1000:8.1f} ms")
        print("\nRedis frozen, time added to the loader (target: under 5 ms)")
        for name in compared:
            print(f"  {name:24}{frozen(name, server)}")


if __name__ == "__main__":
    main()
