"""`discover` on 500 tables and 200 families. Run: python -m benchmarks.discover"""

import json
import pickle
import random
import string

import psycopg

from benchmarks.harness import CACHECTL, run, show
from cachectl.sandbox import Sandbox

_TABLES, _FAMILIES, _ROWS, _KEYS = 500, 200, 2000, 200
# The worst case: all have the same columns and the same ids, so only content tells them apart.
_TABLE = """
CREATE TABLE {0} (
    id bigint PRIMARY KEY, code text UNIQUE, name text, stock int, active boolean, seen timestamptz
);
INSERT INTO {0}
SELECT n, 'C' || 100000 + n, md5(random()::text), random() * 1000, random() < 0.8,
    now() - random() * interval '100 days'
FROM generate_series(1, {1}) n;
ANALYZE {0}
"""


def _fill(db, client, rng: random.Random) -> dict[str, str]:
    """Returns each template's table. No name of a key is like its table's."""
    words = {"".join(rng.choice(c) for c in ["bdgkmptz", "aeiou"] * 3) for _ in range(2000)}
    words = rng.sample(sorted(words), _TABLES + _FAMILIES)
    tables, expected = words[:_TABLES], {}
    for table in tables:
        db.execute(_TABLE.format(table, _ROWS))
    for number, word in enumerate(words[_TABLES:]):
        table, form, pipe = rng.choice(tables), number % 5, client.pipeline(transaction=False)
        field = "code" if form == 4 else "id"
        expected[f"{word}:{{{field}}}"] = table
        ids = rng.sample(range(1, _ROWS + 1), _KEYS)
        for (row,) in db.execute(f"SELECT to_json(t) FROM {table} t WHERE id = ANY (%s)", [ids]):
            if rng.random() < 0.05:
                row["name"] = "".join(rng.choices(string.ascii_lowercase, k=9))
            key = f"{word}:{row[field]}"
            if form == 0:
                pipe.hset(key, mapping={name: str(value) for name, value in row.items()})
            else:
                pipe.set(key, {1: pickle.dumps(row), 2: row["name"]}.get(form) or json.dumps(row))
            pipe.expire(key, 3600)
        pipe.execute()
    return expected


def main() -> None:
    with Sandbox() as sandbox:
        server, dsn = sandbox.redis(), sandbox.postgres().dsn
        with psycopg.connect(dsn, autocommit=True) as db:
            expected = _fill(db, server.client(), random.Random(1))
        options = ("-u", server.url, "--dsn", dsn, "--yes", "--format", "json")
        for load in (25, 100):
            result = run(CACHECTL, "discover", *options, "--max-load", load)
            report = json.loads(result.output)
            right = sum(expected.get(e["template"]) == e["table"] for e in report["families"])
            note = (
                f"{right} of {len(expected)} mapped, {len(report['families']) - right} wrongly; "
                f"{report['queries']:,} queries for {report['lookups']:,} ids"
            )
            show(f"discover --max-load {load}", result, note)
        result = run(CACHECTL, "stale", *options, exits=(0, 1))
        report = json.loads(result.output)
        note = f"{report['stale_share']:.1%} stale, {report['checked_share']:.0%} checked"
        show("stale, with no check given", result, note)


if __name__ == "__main__":
    main()
