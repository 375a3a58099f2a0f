"""What `stale` finds, what it does not, and how fast. Run: python -m benchmarks.stale"""

import json
import random
import threading
import time

import psycopg

from benchmarks.harness import CACHECTL, run
from cachectl.sandbox import Sandbox

_ROWS, _PLANTED, _WRITES_PER_S = 200_000, 500, 1000
_QUERY = "SELECT * FROM users WHERE id = $1"
_TABLE = """
CREATE TABLE users (id bigint PRIMARY KEY, email text, balance numeric, seen timestamptz);
INSERT INTO users SELECT n, n || '@example.com', 19.90, now() FROM generate_series(1, %d) n
"""
_WRITE = "UPDATE users SET balance = 100 - balance WHERE id = %s RETURNING to_json(users)::text"


def main() -> None:
    with Sandbox() as sandbox:
        server, dsn = sandbox.redis(), sandbox.postgres().dsn
        db, client, rng = psycopg.connect(dsn, autocommit=True), server.client(), random.Random(1)
        db.execute(_TABLE % _ROWS)
        pipe = client.pipeline(transaction=False)
        for id, row in db.execute("SELECT id, to_json(users)::text FROM users"):
            pipe.set(f"user:{id}", row, ex=3600)
            if id % 5000 == 0:  # a large parent would count in its children's peak memory
                pipe.execute()

        def check(*options: object) -> tuple[dict, str]:
            words = ("--key", "user:{id}", "--query", _QUERY, "--yes", "--format", "json", *options)
            result = run(CACHECTL, "stale", "-u", server.url, "--dsn", dsn, *words, exits=(0, 1))
            report = json.loads(result.output)
            return (
                report,
                f"{report['sampled'] / result.seconds:,.0f} a second, {result.peak_mb:.0f} MB",
            )

        def write(done: threading.Event) -> None:
            """Half go to 20 rows. Each row is evicted after its commit, and read again."""
            began, count = time.monotonic(), 0
            while not done.wait(max(began + count / _WRITES_PER_S - time.monotonic(), 0)):
                id, count = rng.randint(1, rng.choice([20, _ROWS])), count + 1
                (row,) = db.execute(_WRITE, [id]).fetchone()
                client.delete(f"user:{id}")
                client.set(f"user:{id}", row, ex=3600)
            print(f"beside {count / (time.monotonic() - began):,.0f} writes a second: ", end="")

        writer = threading.Thread(target=write, args=(done := threading.Event(),))
        writer.start()
        report, _ = check("--full", "--max-load", 100)
        done.set()
        writer.join()
        print(f"{report['stale']} false alarms; {report['settled']} differed for a moment")

        planted = rng.sample(range(1, _ROWS + 1), _PLANTED)
        db.execute("UPDATE users SET email = 'new' WHERE id = ANY (%s)", [planted])
        report, speed = check("--full", "--max-load", 100)
        found = {entry["key"] for entry in report["entries"]} & {f"user:{id}" for id in planted}
        print(f"a full pass: {len(found)} of {_PLANTED} planted, {report['stale']} in all; {speed}")
        print(f"50,000 keys with the default --max-load: {check('--sample', 50_000)[1]}")


if __name__ == "__main__":
    main()
