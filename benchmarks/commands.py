"""Commands on inputs that their own benchmarks lack, each against an ordinary input of its size.

Run: python -m benchmarks.commands
"""

import json
import random
import string
import tempfile
import time
from pathlib import Path

import psycopg

from benchmarks.harness import CACHECTL, run, show
from cachectl.sandbox import Sandbox

KEYS = 50_000
_rng = random.Random(1)
_WORDS = ["".join(_rng.choices(string.ascii_lowercase, k=8)) for _ in range(3000)]
_NAMES = {
    "numbered": lambda n: f"k:{n}",
    "3,000 families": lambda n: f"k:{_WORDS[n % 3000]}:{n}",
    "URLs": lambda n: f"k:https://shop.example/{_rng.choice(_WORDS)}/{n}?ref={_rng.choice(_WORDS)}",
    "addresses": lambda n: f"k:{_rng.choice(_WORDS)}.{_rng.choice(_WORDS)}@{_WORDS[n % 9]}.com",
    "capitals": lambda n: "k:" + "".join(word.title() for word in _rng.choices(_WORDS, k=3)),
    "Cyrillic": lambda n: "k:" + "".join(_rng.choices("абвгдежзиклмнопрст", k=12)),
    "binary": lambda n: b"k:" + _rng.randbytes(16),
    "JSON": lambda n: "k:" + json.dumps({"q": _rng.choice(_WORDS), "page": n % 50, "by": "name"}),
}
_ON_NAMES = {
    "audit": ("audit",),
    "rejitter": ("rejitter", "k:*", "--dry-run"),
    "checklist": ("checklist",),
    "size": ("size",),
}
_ROWS = {
    "small": (KEYS // 5, "'a'"),
    "100 kB of text": (200, "repeat(md5(n::text), 3000)"),
    "JSON of 1,000 parts": (
        200,
        "(SELECT jsonb_agg(jsonb_build_object('n', n + m)) FROM generate_series(1, 1000) m)",
    ),
}


def timed(label, base, *words, stdin=""):
    result = run(CACHECTL, *words, stdin=stdin, exits=(0, 1))
    show(label, result, f"{result.seconds / (base or result).seconds:.1f}×")
    return result


def fill(client, pairs):
    client.flushall()
    deadline_s = int(time.time()) + 3600
    with client.pipeline(transaction=False) as pipeline:
        for key, value in pairs:
            pipeline.set(key, value, exat=deadline_s)
        pipeline.execute()


def names(server):
    first = {}
    for kind, name in _NAMES.items():
        fill(server.client(), ((name(n), 1) for n in range(KEYS)))
        for command, words in _ON_NAMES.items():
            result = timed(f"{command}, {kind}", first.get(command), *words, "-u", server.url)
            first.setdefault(command, result)


def values(server, dsn):
    first, db = {}, psycopg.connect(dsn, autocommit=True)
    query = ("--key", "row:{id}", "--query", "SELECT * FROM rows WHERE id = $1")
    for kind, (count, body) in _ROWS.items():
        db.execute("DROP TABLE IF EXISTS rows")
        columns = f"n AS id, md5(n::text) AS name, {body} AS body"
        db.execute(f"CREATE TABLE rows AS SELECT {columns} FROM generate_series(1, {count}) n")
        db.execute("ALTER TABLE rows ADD PRIMARY KEY (id)")
        fill(server.client(), db.execute("SELECT 'row:' || id, to_json(rows)::text FROM rows"))
        for words in (("stale", *query, "--full"), ("discover",)):
            servers = ("-u", server.url, "--dsn", dsn, "--yes")
            result = timed(
                f"{words[0]}, {count:,} rows, {kind}", first.get(words[0]), *words, *servers
            )
            first.setdefault(words[0], result)
        timed(f"audit, {count:,} rows, {kind}", None, "audit", "-u", server.url)


def lists(server, dsn):
    run(CACHECTL, "bloom", "build", "--table", "rows", "-u", server.url, "--dsn", dsn, "--yes")
    check = ("bloom", "check", "rows", "-u", server.url)
    base = timed("bloom check, 1 id", None, *check, 1)
    timed("bloom check, 20,000 ids", base, *check, *range(20_000))
    with tempfile.TemporaryDirectory() as folder:
        base, path = None, Path(folder, "keys.json")
        for count in (10, 100_000):
            keys = [{"key": f"row:{n}"} for n in range(count)]
            head = {"format": "cachectl-keys", "version": 1, "saved_at": "2027-01-01T00:00:00Z"}
            path.write_text(json.dumps(head | {"keys": keys}))
            plan = ("--key", "row:{id}", "--http", "http://127.0.0.1:1/{id}", "--dry-run")
            result = timed(
                f"warm's plan, {count:,} keys", base, "warm", path, *plan, "-u", server.url
            )
            base = base or result


def main():
    with Sandbox() as sandbox:
        server, dsn = sandbox.redis(), sandbox.postgres().dsn
        names(server)
        values(server, dsn)
        lists(server, dsn)


if __name__ == "__main__":
    main()
