"""Real processes: a crowd, a killed lease holder, a fork and an exit."""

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
        children.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return children[-1]

    yield launch
    for child in children:
        child.kill()
        child.communicate()


def output(child):
    text, _ = child.communicate(timeout=PATIENCE_S)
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
