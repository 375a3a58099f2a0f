"""Tables to cache, and ways to read a discovery's report."""

import shlex

MEMBERS = """
CREATE TABLE members (
    id serial PRIMARY KEY, login text NOT NULL UNIQUE, name text, visits int, admin boolean,
    settings jsonb, updated_at timestamptz
);
INSERT INTO members
SELECT n, 'login' || chr(97 + n % 26) || chr(97 + n / 26), 'Name ' || left(md5('m' || n), 8),
    n * 37 % 101, n % 2 = 0, jsonb_build_object('theme', left(md5('t' || n), 6), 'size', n % 5),
    '2026-03-01 12:00Z'::timestamptz + n * interval '1h 7min 3s'
FROM generate_series(1, 60) n
"""
ROW = "to_jsonb(t)"


def cache(shop, name, value=ROW, table="members", where="true", ex=900):
    """`name` and `value` are SQL over the row `t`."""
    pipe = shop.redis.pipeline(transaction=False)
    rows = shop.db.execute(f"SELECT {name}, ({value})::text FROM {table} t WHERE {where}")
    for key, text in rows:
        pipe.set(key, text, ex=ex)
    pipe.execute()


def by_template(result):
    assert result.code == 0, result.words
    return {each["template"]: each for each in result.json["families"]}


def tables(result):
    return {template: each["table"] for template, each in by_template(result).items()}


def reasons(result):
    return {each["pattern"]: each["reason"] for each in result.json["unmapped"]}


def commands(fix):
    """The lines that a shell would run, without the program's name."""
    return [shlex.split(line)[1:] for line in fix.splitlines() if not line.startswith("#")]
