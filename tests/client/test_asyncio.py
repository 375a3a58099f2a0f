"""Cancellation, crowds and event loops."""

import asyncio
import random
import threading
import time

import pytest

from cachectl.client import AsyncCache, LoadFailed, LoadTimeout, RecursiveLoad
from tests.client.support import CALM, PATIENCE_S, Address, calls, never, start


class Gate:
    def __init__(self):
        self.loads = 0
        self.entered, self.open = asyncio.Event(), asyncio.Event()

    async def __call__(self):
        self.loads += 1
        self.entered.set()
        await self.open.wait()
        return "value"


@pytest.fixture
def run(url):
    def run(scenario, server=url, **settings):
        async def main():
            async with asyncio.timeout(PATIENCE_S), AsyncCache(server, **CALM | settings) as cache:
                return await scenario(cache)

        return asyncio.run(main())

    return run


def test_a_miss_and_a_refresh_run_in_their_callers_task(run):
    async def scenario(cache):
        tasks = []

        async def load():
            tasks.append(asyncio.current_task())
            await asyncio.sleep(0.01)
            return 1

        while len(tasks) < 2:
            await cache.get_or_load("k", load, 300)
        assert tasks == [asyncio.current_task()] * 2
        assert cache.stats().total.refreshes == 1

    run(scenario, beta=1e7)


def test_a_waiter_takes_over_from_a_cancelled_leader(run):
    async def scenario(cache):
        gate = Gate()
        leader, *rest = [asyncio.create_task(cache.get_or_load("k", gate, 300)) for _ in range(3)]
        await gate.entered.wait()
        leader.cancel()
        await asyncio.wait([leader])
        gate.open.set()
        assert (await asyncio.gather(*rest), gate.loads) == (["value"] * 2, 2)

    run(scenario, lease=60)


@pytest.mark.parametrize("cancelled", [[0], [1], [0, 1, 2]], ids=["leader", "follower", "all"])
def test_cancelling_callers_leaves_a_background_load_alone(run, cancelled):
    async def scenario(cache):
        gate = Gate()
        reads = [asyncio.create_task(cache.get_or_load("k", gate, 300)) for _ in range(3)]
        await gate.entered.wait()
        for index in cancelled:
            reads[index].cancel()
        await asyncio.wait([reads[index] for index in cancelled])
        gate.open.set()
        results = ["gone" if read.cancelled() else await read for read in reads]
        assert results == ["gone" if index in cancelled else "value" for index in range(3)]
        assert await cache.get_or_load("k", never, 300) == "value"
        assert gate.loads == 1

    run(scenario, background_refresh=True)


def test_cancelling_at_any_step_crosses_no_replies(run):
    async def scenario(cache):
        rng = random.Random(3)

        async def read(key):
            async def load():
                return key

            assert await cache.get_or_load(key, load, 300) == key

        for _ in range(60):
            reads = [asyncio.create_task(read(f"k:{rng.randrange(8)}")) for _ in range(12)]
            for victim in reads[:6]:
                for _ in range(rng.randrange(3)):
                    await asyncio.sleep(0)
                victim.cancel()
            await asyncio.gather(*reads[6:])
            await asyncio.wait(reads[:6])
            assert all(each.cancelled() or not each.exception() for each in reads)
            await cache.invalidate(f"k:{rng.randrange(8)}")
        assert cache.stats().total.redis_errors == 0

    run(scenario, local_ttl=0, max_connections=2)


def test_a_cancelled_eviction_is_replayed(run, proxy, admin):
    async def scenario(cache):
        admin.set("k", 1)
        proxy.freeze()
        eviction = asyncio.create_task(cache.invalidate("k"))
        await asyncio.sleep(0)
        eviction.cancel()
        await asyncio.wait([eviction])
        assert cache.stats().pending_invalidations == 1
        proxy.restore()

    run(scenario, proxy.url)
    assert not admin.exists("k")


def test_five_thousand_waiters_on_a_pool_of_two(run, admin):
    async def scenario(cache):
        gate = Gate()
        reads = [asyncio.create_task(cache.get_or_load("k", gate, 300)) for _ in range(5000)]
        await gate.entered.wait()
        gate.open.set()
        assert await asyncio.gather(*reads) == ["value"] * 5000
        assert gate.loads == 1

    run(scenario, max_connections=2, publish_interval=0)
    assert calls(admin, "get") + calls(admin, "evalsha") < 20


def test_the_leader_has_a_deadline_and_a_hung_loader_is_cancelled(run):
    async def scenario(cache):
        gate = Gate()
        with pytest.raises(LoadTimeout):
            await cache.get_or_load("k", gate, 300, timeout=0.05)
        await gate.entered.wait()
        cancelled = asyncio.Event()

        async def hang():
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        with pytest.raises(LoadTimeout):
            await cache.get_or_load("other", hang, 300)
        await cancelled.wait()

    run(scenario, load_timeout=1)


@pytest.mark.parametrize(
    ("background", "error"), [(False, asyncio.CancelledError), (True, LoadFailed)]
)
def test_a_loader_that_is_cancelled_from_within_fails_once(run, background, error):
    async def scenario(cache):
        async def load():
            raise asyncio.CancelledError

        with pytest.raises(error):
            await cache.get_or_load("k", load, 300)
        assert cache.stats().total.loads == 1

    run(scenario, background_refresh=background)


def test_recursion_is_refused_but_a_task_may_outlive_its_loader(run):
    async def scenario(cache):
        with pytest.raises(RecursiveLoad):
            await cache.get_or_load("a", lambda: cache.get_or_load("a", never, 300), 300)
        loaded, later = asyncio.Event(), []

        async def read_later():
            await loaded.wait()
            return await cache.get_or_load("b", never, 300)

        async def load():
            later.append(asyncio.create_task(read_later()))
            return 1

        await cache.get_or_load("b", load, 300)
        loaded.set()
        assert await later[0] == 1

    run(scenario, local_ttl=0)


def test_the_decorator_and_its_cache_outlive_an_event_loop(url):
    cache, cities = AsyncCache(url, **CALM), {7: "Oslo"}

    @cache.cached("address:{id}", ttl=300)
    async def address(id: int) -> Address | None:
        return Address(cities[id])

    assert asyncio.run(address(7)) == Address("Oslo")
    cities[7] = "Bergen"
    assert asyncio.run(address(id=7)) == Address("Oslo")
    asyncio.run(address.invalidate(7))
    assert asyncio.run(address(7)) == Address("Bergen")
    assert cache.stats().families["address:*"].redis_hits == 1


def test_threads_with_their_own_loops_share_one_cache(url):
    cache, together, loads = AsyncCache(url, **CALM), threading.Barrier(3), []

    @cache.cached("square:{n}", ttl=300)
    async def square(n: int) -> int:
        loads.append(n)
        await asyncio.sleep(0.001)
        return n * n

    async def main():
        together.wait(PATIENCE_S)
        found = await asyncio.gather(*map(square, [*range(40)] * 3))
        together.wait(PATIENCE_S)
        return found

    threads = [start(asyncio.run, main()) for _ in range(3)]
    assert [each.result() for each in threads] == [[n * n for n in range(40)] * 3] * 3
    assert (sorted(loads), cache.stats().total.redis_errors) == ([*range(40)], 0)


def test_a_blocked_event_loop_is_not_taken_for_an_outage(run):
    async def scenario(cache):
        async def load():
            return 1

        await cache.get_or_load("k", load, 300)
        asyncio.get_running_loop().call_soon(time.sleep, 1.1)
        assert await cache.get_or_load("k", never, 300) == 1

    run(scenario, local_ttl=0, redis_timeout=1)
