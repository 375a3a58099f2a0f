"""The processes of the simulation, and the checker of the history that they write."""

import json
import math
import os
import random
import signal
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import psycopg

from cachectl.client import Cache

ROWS = range(48)
UNCOMMITTED = -1
A_MOMENT_S = 1.5  # for news to reach another process's tier, on a busy machine


@dataclass
class Application:
    url: str
    dsn: str
    history: str
    settings: dict

    def open(self, pause=lambda: None, **settings):
        # Without a breaker, since reads behind an open one may share a load from before a write.
        usual = {"redis_timeout": 20, "breaker_failures": 0}
        self.cache = Cache(self.url, **usual | settings | self.settings)

        @self.cache.cached("row:{id}", ttl=900, ignore=["db"], name="version", tags=["row:{id}"])
        def version(db, id: int) -> int:
            (found,) = db.execute("SELECT version FROM rows WHERE id = %s", [id]).fetchone()
            pause()
            return found

        @self.cache.cached("page:{id}", ttl=900, ignore=["db"], name="page")
        def page(db, id: int) -> int:
            found = version(db, id)
            pause()
            return found

        self.version, self.page = version, page
        return self.cache

    def note(self, **event):
        with Path(self.history).open("a") as file:
            file.write(json.dumps(event | {"at": time.monotonic()}) + "\n")


def changed_by(id):
    """The keys and tags to evict. Half of the pages go only by the tag that they inherit."""
    return ([f"page:{id}", f"row:{id}"], []) if id % 2 else ([], [f"row:{id}"])


def bump(db, id):
    query = "UPDATE rows SET version = version + 1 WHERE id = %s RETURNING version"
    return db.execute(query, [id]).fetchone()[0]


def reader(app, seed, local_ttl):
    rng = random.Random(seed)
    app.open(lambda: time.sleep(rng.uniform(0, 0.03)), local_ttl=local_ttl)

    def sweep():
        db = psycopg.connect(app.dsn, autocommit=True)
        while True:
            for id in rng.sample(ROWS, len(ROWS)):
                for read in rng.sample([app.version, app.page], 2):
                    began = time.monotonic()
                    app.note(read=id, version=read(db, id), began=began, tier=bool(local_ttl))
                time.sleep(0.002)

    for _ in range(3):
        threading.Thread(target=sweep, daemon=True).start()
    sys.stdin.read()


def doomed_writers(app):
    """For each line, a process that writes a row and is killed at the named point."""
    for line in sys.stdin:
        id, point = json.loads(line)

        def reach(here, point=point):
            if here == point:
                os.kill(os.getpid(), signal.SIGKILL)

        if not os.fork():
            cache, db = app.open(), psycopg.connect(app.dsn)
            keys, tags = changed_by(id)
            with cache.invalidating(*keys, tags=tags):
                time.sleep(0.1)  # for a reader to come
                version = bump(db, id)
                reach("before the commit")
                db.commit()
                app.note(wrote=id, version=version, replayed=False)
                reach("after the commit")
        os.wait()
        os.write(1, b"\n")


def violations(events):
    """The reads that the reference's guarantees rule out."""
    at = {"back": -math.inf} | {event["redis"]: event["at"] for event in events if "redis" in event}
    writes = defaultdict(list)
    for event in events:
        if "wrote" in event:
            writes[event["wrote"]].append(event)

    def binds(write, read):
        since = write["at"]
        if since < at["back"] and read["at"] > at["killed"]:
            # A restart may undo an eviction, until a process that made it has sent it again.
            if since > at["dumped"] and not write["replayed"]:
                return False
            since = at["back"]
        return read["began"] > since + A_MOMENT_S * read["tier"]

    return [
        read
        for read in events
        if "read" in read
        if read["version"] == UNCOMMITTED
        or any(w["version"] > read["version"] and binds(w, read) for w in writes[read["read"]])
    ]


if __name__ == "__main__":
    role, fields, *arguments = json.loads(sys.argv[1])
    {"reader": reader, "writers": doomed_writers}[role](Application(**fields), *arguments)
