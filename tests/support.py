"""Helpers for tests that run commands against real servers."""

import contextlib
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import redis

LOGICAL = ("wal_level = logical", "max_slot_wal_keep_size = 2GB")
ROOT = Path(__file__).parent.parent


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def words(self):
        """The output with its line wrapping undone."""
        return " ".join((self.out + self.err).split())


def spawn(*arguments, **options):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-m", "cachectl", *map(str, arguments)]
    return subprocess.Popen(command, text=True, **(streams | options))


def finish(process):
    out, err = process.communicate(timeout=120)
    return Result(process.returncode, out, err)


def fill(client, names, value="v", **expiry):
    pipe = client.pipeline(transaction=False)
    for name in names:
        pipe.set(name, value, **expiry)
    pipe.execute()


def numbered(template, count):
    return [template % number for number in range(count)]


def cluster_client(cluster):
    return redis.RedisCluster.from_url(cluster.url, protocol=2)


def calls(client, command):
    return client.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


def version(client):
    return tuple(map(int, str(client.info()["redis_version"]).split(".")))


def by_pattern(families):
    return {family["pattern"]: family for family in families}


def _processes():
    """The state and the parent of each, by id. From /proc, since `ps` may not be installed."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, parent, *_ = stat.read_text().rpartition(")")[2].split()
            found[int(stat.parent.name)] = state, int(parent)
    if not Path("/proc/self").exists():  # macOS
        rows = subprocess.check_output(["ps", "-axo", "pid=,stat=,ppid="], text=True).splitlines()
        found = {int(pid): (state[0], int(parent)) for pid, state, parent in map(str.split, rows)}
    return found


def is_running(pid):
    return _processes().get(int(pid), "Z")[0] != "Z"


def children(process):
    return [pid for pid, (_, parent) in _processes().items() if parent == process.pid]
