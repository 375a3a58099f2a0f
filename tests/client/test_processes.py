"""Real processes: a crowd, a killed lease holder, a fork and an exit."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from cachectl.protocol.entries import AWAITED
from cachectl.sandbox.processes import wait_until
from tests.client.support import PATIENCE_S, Origin, lease_of, start

PRELUDE = """
import os, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import redis
from cachectl.client import Cache
from cachectl.sandbox.processes import wait_until
admin = redis.Redis.from_url(sys.argv[1], socket_timeout=60)
cache = Cache(sys.argv[1], redis_timeout=20, local_ttl=600, lease=float(sys.argv[2]))
"""


@pytest.fixture
def program(url):
    children = []

    def launch(body, lease_s=30):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(body), url, str(lease_s)]
        children.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
        )
        return children[-1]

    yield launch
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # its own children hold the pipe too
        child.communicate()


def output(child, timeout_s=PATIENCE_S):
    text, _ = child.communicate(timeout=timeout_s)
    assert child.returncode == 0
    return text.split()


def test_four_processes_of_fifty_callers_load_once(program, admin):
    crowd = """
        def load():
            admin.incr("loads")
            wait_until(lambda: admin.get("arrived") == b"200", "every caller")
            return os.getpid()

        def read(_):
            admin.incr("arrived")
            return cache.get_or_load("k", load, 300)

        print(*ThreadPoolExecutor(50).map(read, range(50)))
    """
    values = [value for child in [program(crowd) for _ in range(4)] for value in output(child)]
    assert (len(values), len(set(values)), admin.get("loads")) == (200, 1, b"1")


def test_a_killed_holder_has_one_successor_and_leaves_nothing(program, admin, open_sync):
    holder = program(
        """
        cache.get_or_load("k", lambda: print("loading", flush=True) or time.sleep(600), 300)
        """,
        lease_s=1,
    )
    assert holder.stdout.readline() == "loading\n"
    origin = Origin("successor")
    reads = [start(open_sync().get_or_load, "k", origin, 300) for _ in range(3)]
    wait_until(lambda: lease_of(admin, "k") == AWAITED or origin.loads, "a waiter")
    wait_until(lambda: admin.exists("cachectl:clients"), "a report")
    assert all(admin.pttl(key) != -1 for key in admin.scan_iter())
    holder.send_signal(signal.SIGKILL)
    assert [read.result() for read in reads] == ["successor"] * 3
    assert origin.loads == 1


def test_both_sides_of_a_fork_during_a_flight_work(program):
    forking = """
        entered, finish = threading.Event(), threading.Event()
        load = lambda: entered.set() or finish.wait() and "from-parent"
        flight = ThreadPoolExecutor().submit(cache.get_or_load, "k", load, 900)
        entered.wait()
        if os.fork() == 0:
            admin.rpush("forked", 1)
            print(cache.get_or_load("k", lambda: "from-child", 900), cache.stats().local_entries)
            admin.rpush("holds-a-copy", 1)
            wait_until(lambda: cache.get_or_load("k", lambda: "new", 900) == "new", "the bus")
            cache.close()
            print("heard", flush=True)
            os._exit(0)
        admin.blpop("forked")
        finish.set()
        admin.blpop("holds-a-copy")
        cache.invalidate("k")
        os.wait()
        print(flight.result(), cache.get_or_load("k", int, 900), cache.stats().total.redis_errors)
    """
    assert output(program(forking)) == ["from-parent", "1", "heard", "from-parent", "new", "0"]


def test_a_fork_inside_a_loader_shares_no_connection(program):
    forking = """
        forked = cache.get_or_load("k", os.fork, 300)
        if forked == 0:
            os._exit(cache.get_or_load("other", lambda: 7, 300))
        print(os.waitstatus_to_exitcode(os.wait()[1]), cache.get_or_load("k", int, 300) == forked)
    """
    assert output(program(forking)) == ["7", "True"]


@pytest.mark.parametrize("advice", ["18", "-1"], ids=["as on Linux", "as elsewhere"])
def test_a_fork_that_runs_no_hooks_shares_no_connection(program, advice):
    forking = f"""
        import ctypes, cachectl.client.cores
        cachectl.client.cores._MADV_WIPEONFORK = {advice}
        read = lambda n: cache.get_or_load(f"k:{{n}}", lambda: n, 900)
        cache = cache.clone(local_ttl=0, bus=False, publish_interval=0)
        read(0)
        child = ctypes.PyDLL(None).fork() == 0  # as uWSGI does
        wrong = sum(read(n) != n for n in [*range(child, 100, 2)] * 20)
        if child:
            os._exit(wrong + cache.stats().total.redis_errors)
        print(wrong, cache.stats().total.redis_errors, os.wait()[1])
    """
    assert output(program(forking)) == ["0", "0", "0"]


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "TLS"])
def test_no_thread_of_the_library_imports_a_module(sandbox, secure):
    """A process that is forked during an import waits for that module for ever."""
    server = sandbox.redis(tls=secure)
    trust = f"?ssl_ca_certs={sandbox.certificates.ca}&ssl_check_hostname=false" if secure else ""
    working = """
        import sys, threading, time
        from cachectl.client import Cache

        def note(event, arguments):
            if event == "import" and threading.current_thread() is not threading.main_thread():
                print(arguments[0])

        sys.addaudithook(note)
        cache = Cache(sys.argv[1], redis_timeout=20, publish_interval=0.05, background_refresh=True)
        flushed = threading.Event()
        views = cache.counter("views", lambda *_: flushed.set(), every=0.05, buffered=True)
        views.add("a")
        assert flushed.wait(30)
        for n in range(30):
            cache.get_or_load("k:1", lambda: time.sleep(0.02), 0.05, tags=["t"])
            cache.invalidate(f"k:{n}", again_after=0.01)
        cache.close()
    """
    command = [sys.executable, "-c", textwrap.dedent(working), server.url + trust]
    assert output(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)) == []


def test_an_add_just_before_an_abrupt_exit_is_counted(program):
    adding = """
        import asyncio, multiprocessing
        from cachectl.client import AsyncCache
        flush = lambda _, totals: print(totals["a"])
        views = cache.counter("views", flush, every=900)
        later = AsyncCache(sys.argv[1], redis_timeout=20).counter("views", flush, every=900)

        async def add_and_die():
            await later.add("a")
            os._exit(0)

        for work in [lambda: views.add("a"), lambda: asyncio.run(add_and_die())] * 10:
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            child.join()
        views.flush()
    """
    assert output(program(adding)) == ["20"]


@pytest.mark.parametrize(("flavour", "count"), [("threads", 10_000), ("asyncio", 2000)])
def test_no_read_is_stale_after_a_hand_off(program, flavour, count):
    handing_off = f"""
        import asyncio, multiprocessing
        from cachectl.client import AsyncCache
        writer, reader = multiprocessing.Pipe()
        if os.fork() == 0:
            reader.close()
            for version in range({count}):
                cache.invalidate("k")
                writer.send(version)
                writer.recv()
            os._exit(0)

        async def main():
            used = AsyncCache(sys.argv[1], **cache._given) if {flavour == "asyncio"} else cache
            stale = copies = 0
            for _ in range({count}):
                version = reader.recv()
                for _ in range(2):
                    found = used.get_or_load("k", lambda: version, 900)
                    stale += (found if used is cache else await found) != version
                copies += "k" in used._core.local.copies
                reader.send(None)
            print(stale, copies > {count} / 2)

        asyncio.run(main())
    """
    assert output(program(handing_off), timeout_s=170) == ["0", "True"]


def test_an_exit_without_close_sends_what_is_queued(program, admin):
    output(program("cache.invalidate('k', again_after=0.3); admin.set('k', 'old')"))
    assert admin.keys() == []


def test_a_dropped_cache_ends_its_threads(program):
    dropping = """
        cache.get_or_load("k", int, 300)
        del cache
        wait_until(lambda: threading.active_count() == 1, "the threads to end")
        print("ended")
    """
    assert output(program(dropping)) == ["ended"]


def test_the_import_is_light(program):
    loaded = output(program("print(*sys.modules)"))
    assert "cachectl.client" in loaded
    assert not {"click", "rich", "psycopg", "numpy", "prometheus_client"} & set(loaded)
