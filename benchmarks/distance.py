"""Each command with a server 30 ms away, against no delay. Run: python -m benchmarks.distance"""

import asyncio
import json
import threading
import time

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from benchmarks.harness import CACHECTL, run, show
from cachectl.sandbox import Sandbox
from cachectl.sandbox.processes import HOST

ROUND_TRIP_S, ROWS = 0.03, 20_000
_TABLES = f"""
CREATE TABLE users (id bigint PRIMARY KEY, email text, team int);
INSERT INTO users SELECT n, n || '@example.com', n / 200 FROM generate_series(0, {ROWS - 1}) n;
CREATE INDEX ON users (team)
"""
_STALE = ("stale", "--key", "user:{id}", "--query", "SELECT * FROM users WHERE id = $1")
_WITH_POSTGRES = {
    "stale": (*_STALE, "--yes"),
    "discover": ("discover", "--yes"),
    "init": ("init", "--yes"),
    "bloom build": ("bloom", "build", "--table", "users", "--yes"),
    "bloom verify": ("bloom", "verify", "users"),
    "follow install": ("follow", "install", "--table", "users", "--evict", "user:{id}", "--yes"),
    "follow status": ("follow", "status"),
    "checklist": ("checklist", "--yes"),
}
_WITHOUT_POSTGRES = {
    "audit": ("audit",),
    "rejitter": ("rejitter", "user:*", "--window", "10m", "--yes"),
    "size": ("size",),
    "hitrate": ("hitrate", "--duration", 1, "--yes"),
    "top": ("top", "--duration", 1, "--yes"),
    "bloom check": ("bloom", "check", "users", *range(1000)),
}


def delayed(port: int) -> int:
    """The port of a proxy that delays each reply by one round trip."""

    async def pump(reader, writer, delay_s):
        loop = asyncio.get_running_loop()
        try:
            while data := await reader.read(1 << 16):
                loop.call_later(delay_s, writer.write, data)
        except OSError:
            pass
        loop.call_later(delay_s, writer.close)

    async def serve(reader, writer):
        replies, requests = await asyncio.open_connection(HOST, port)
        await asyncio.gather(pump(reader, requests, 0), pump(replies, writer, ROUND_TRIP_S))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(serve, HOST, 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return server.sockets[0].getsockname()[1]


def lists_in_another_order(db, client, url: str, dsn: str) -> None:
    query = "SELECT id, email FROM users WHERE team = $1 ORDER BY id"
    command = (CACHECTL, "stale", "-u", url, "--dsn", dsn, "--key", "team:{id}", "--query", query)
    times = []
    for order in ("ASC", "DESC"):
        rows = f"json_agg(json_build_object('id', id, 'email', email) ORDER BY id {order})::text"
        for team, text in db.execute(f"SELECT team, {rows} FROM users GROUP BY team"):
            client.set(f"team:{team}", text, ex=3600)
        times.append(result := run(*command, "--yes", "--format", "json"))
        assert (json.loads(result.output)["stale"], json.loads(result.output)["unknown"]) == (0, 0)
        show(f"stale, lists of 200, {order}", result, f"{result.seconds / times[0].seconds:.1f}×")


def main() -> None:
    with Sandbox() as sandbox:
        server, dsn = sandbox.redis(), sandbox.postgres().dsn
        db, client = psycopg.connect(dsn, autocommit=True), server.client()
        db.execute(_TABLES)
        deadline_s = int(time.time()) + 3600
        with client.pipeline(transaction=False) as pipeline:
            for id, row in db.execute("SELECT id, to_json(users)::text FROM users"):
                pipeline.set(f"user:{id}", row, exat=deadline_s)
            pipeline.execute()
        places = {
            "near": (server.url, dsn),
            "Redis far": (f"redis://{HOST}:{delayed(server.port)}", dsn),
            "Postgres far": (
                server.url,
                make_conninfo(dsn, port=delayed(int(conninfo_to_dict(dsn)["port"]))),
            ),
        }
        for name, words in (_WITH_POSTGRES | _WITHOUT_POSTGRES).items():
            times = []
            for place, (url, where) in places.items():
                if name in _WITHOUT_POSTGRES and where != dsn:
                    continue
                options = () if name in _WITHOUT_POSTGRES else ("--dsn", where)
                times.append(result := run(CACHECTL, *words, "-u", url, *options, exits=(0, 1)))
                show(f"{name}, {place}", result, f"{result.seconds / times[0].seconds:.1f}×")
        lists_in_another_order(db, client, server.url, dsn)


if __name__ == "__main__":
    main()
