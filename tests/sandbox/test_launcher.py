import os
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from cachectl.errors import CannotFinish
from cachectl.sandbox import Sandbox, binaries
from cachectl.sandbox.processes import wait_until
from tests.support import is_running

OWNER = """
import time
from cachectl.sandbox import Sandbox
box = Sandbox()
redis, postgres = box.redis(), box.postgres()
redis.freeze()
print(redis.process.pid, postgres.process.pid, redis.folder.parent, flush=True)
time.sleep(600)
"""


def test_nothing_survives_kill_9_of_the_owner():
    with subprocess.Popen(
        [sys.executable, "-c", OWNER], stdout=subprocess.PIPE, text=True
    ) as owner:
        *pids, folder = owner.stdout.readline().split()
        assert all(map(is_running, pids))
        owner.kill()
    wait_until(lambda: not any(map(is_running, pids)), "the servers to end")
    wait_until(lambda: not Path(folder).exists(), "the folder to go")


def test_close_removes_processes_and_files():
    with Sandbox() as box:
        server = box.redis()
    assert not is_running(server.process.pid)
    assert not server.folder.parent.exists()


def test_postgres_has_a_standby_and_a_password(sandbox):
    primary = sandbox.postgres()
    with psycopg.connect(sandbox.postgres(primary=primary).dsn) as standby:
        assert standby.execute("SELECT pg_is_in_recovery()").fetchone() == (True,)
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(primary.dsn.replace(primary.password, "guess"))


def test_a_server_that_cannot_start_says_why(sandbox):
    with pytest.raises(CannotFinish, match="no-such-setting"):
        sandbox.redis("no-such-setting 1")


def test_without_the_demo_extra_the_error_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "rattler", None)
    monkeypatch.setattr(binaries, "cache_folder", lambda: tmp_path)
    umask = os.umask(0o077)
    with pytest.raises(CannotFinish, match="redis-server is not installed") as raised:
        binaries.install("redis-server")
    assert "'demo' extra" in raised.value.hint
    assert os.umask(umask) == 0o077
