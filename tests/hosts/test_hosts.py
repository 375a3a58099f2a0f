"""The library under real servers and job queues, each of which forks or patches in its own way."""

import contextlib
import json
import os
import random
import socket
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cachectl.client import Cache
from cachectl.sandbox.processes import HOST, Workspace, free_port, wait_until
from tests.client.support import CALM, PATIENCE_S
from tests.support import ROOT

pytestmark = pytest.mark.system

APP = "tests.hosts.application"
UWSGI = f"uwsgi --http-socket {HOST}:{{port}} --module {APP}:wsgi --home {sys.prefix} --processes 4"
GUNICORN = f"gunicorn --bind {HOST}:{{port}} --workers 3 {APP}:wsgi"
SERVERS = {
    "uwsgi": UWSGI,
    "uwsgi with threads": f"{UWSGI} --master --threads 4",
    "uwsgi replacing its workers": f"{UWSGI} --master --max-requests 40 --min-worker-lifetime 0",
    **{
        f"gunicorn {kind} {preload}".strip(): f"{GUNICORN} --worker-class {kind} {preload}"
        for kind in ("sync", "gthread --threads 4", "gevent")
        for preload in ("", "--preload")
    },
    "uvicorn": f"uvicorn --host {HOST} --port {{port}} --workers 2 --lifespan off {APP}:asgi",
}


@contextlib.contextmanager
def running(command, server):
    """It ends by `kill -9`, so nothing that it holds in memory is saved."""
    program, *arguments = command.split()
    with contextlib.closing(Workspace()) as space:
        folder = space.folder("host")
        env = {"CACHE_UNDER_TEST": server.url, "PYTHONPATH": str(ROOT), "HOME": str(folder)}
        host = space.spawn([Path(sys.executable).parent / program, *arguments], folder, env=env)
        try:
            yield host
        finally:
            os.killpg(os.getpgid(host.pid), 9)
            log = (folder / "log").read_text()
            sys.stderr.write(log[-5000:])  # for the report of a failure
    assert "Traceback" not in log


def visit_as_many_users(ask, users, visits):
    """Each checks every answer, and sees its own last write. Returns who answered."""

    def visit(id):
        rng, version, pids = random.Random(id), 0, set()
        for _ in range(visits):
            writes = rng.random() < 0.2
            version += writes
            answer = ask(id, writes)
            assert (answer["user"], answer["cart"]) == ([id, version], f"of {id}")
            pids.add(answer["pid"])
        return pids

    with ThreadPoolExecutor(users) as pool:
        return set().union(*pool.map(visit, range(1, users + 1)))


def views_counted(server):
    with server.client() as rows, Cache(server.url, **CALM) as cache:
        cache.counter("views", lambda id, n: rows.hset("batches", id, n["views"])).flush()
        return sum(map(int, rows.hvals("batches")))


@pytest.mark.parametrize("name", SERVERS)
def test_a_web_server(server, name):
    port, direct = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    def ask(id, writes):
        with direct.open(f"http://{HOST}:{port}/{id}", b"" if writes else None, PATIENCE_S) as page:
            return json.load(page)

    with running(SERVERS[name].format(port=port), server) as host:
        wait_until(listens, name)
        pids = visit_as_many_users(ask, users=12, visits=50)
        if "--master" in SERVERS[name]:  # a thread there would hang some of the workers it forks
            assert len([*Path(f"/proc/{host.pid}/task").iterdir()]) == 1
    assert views_counted(server) == 600
    if "uwsgi" in name or "--preload" in name:  # the others' workers start one by one
        assert len(pids) > 1


@pytest.mark.parametrize("name", ["celery", "rq"])
def test_a_job_queue(server, name):
    import celery
    import rq

    rows = server.client()
    jobs, tasks = rq.Queue(connection=rows), celery.Celery(broker=server.url)

    def ask(id, writes):
        if name == "rq":
            jobs.enqueue(f"{APP}.job", id, writes)
        else:
            tasks.send_task("job", (id, writes))
        return json.loads(rows.blpop(f"answers:{id}", PATIENCE_S)[1])

    commands = {
        "celery": f"celery --app {APP}:queue worker --concurrency 3 --max-tasks-per-child 10 "
        "--without-mingle --without-gossip",
        # Its settings module is imported once, and each job then runs in a fork.
        "rq": f"rq worker --url {server.url} --config {APP}",
    }
    with running(commands[name], server), tasks:
        assert len(visit_as_many_users(ask, users=4, visits=15)) > 3
    assert views_counted(server) == 60
