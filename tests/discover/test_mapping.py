"""Which families are mapped, to which table, and by what template."""

import hashlib
import itertools
import json
import random

import pytest

from cachectl.client import Cache
from tests.client.support import CALM
from tests.discover.support import MEMBERS, ROW, by_template, cache, commands, reasons, tables
from tests.values.samples import SAMPLES, SCHEMA

KEYS = """
CREATE TABLE books (id serial PRIMARY KEY, isbn varchar(20) UNIQUE, title text);
INSERT INTO books SELECT n, '978-3-' || 10 + n || '-148410-' || n % 10, 'Title ' || md5('b' || n)
FROM generate_series(1, 50) n;
CREATE TABLE devices (guid uuid PRIMARY KEY, model text);
INSERT INTO devices SELECT md5('d' || n)::uuid, 'Model ' || n * 7 FROM generate_series(1, 50) n;
CREATE TABLE parts (sku text PRIMARY KEY, label text);
INSERT INTO parts SELECT (ARRAY['BOLT', 'NUT'])[1 + n % 2] || '-' || 1000 + n, md5('p' || n)
FROM generate_series(1, 50) n;
CREATE TABLE lines (order_id int, place smallint, item text, PRIMARY KEY (order_id, place));
INSERT INTO lines SELECT o, p, md5(o || '/' || p)
FROM generate_series(1, 9) o, generate_series(1, 9) p;
CREATE TYPE tongue AS ENUM ('en', 'de', 'fr', 'es', 'it', 'nl', 'pt');
CREATE TABLE texts (book_id int, tongue tongue, blurb text, UNIQUE (book_id, tongue));
INSERT INTO texts SELECT n, l, md5(n || l::text)
FROM generate_series(1, 9) n, unnest(enum_range(NULL::tongue)) l;
CREATE TABLE sales (day date, shop_id int, total numeric(9, 2), PRIMARY KEY (day, shop_id));
INSERT INTO sales SELECT '2026-01-01'::date + n, s, 100.10 * n + s * 7
FROM generate_series(1, 9) n, generate_series(1, 4) s;
CREATE TABLE toots AS SELECT 1234567890123456789 + n AS id, md5('t' || n), time '24:00',
    date '0044-03-15 BC' FROM generate_series(1, 50) n;
ALTER TABLE toots ADD PRIMARY KEY (id);
CREATE TABLE notes (id int PRIMARY KEY, team_id int, body text);
INSERT INTO notes SELECT n, 100 + n % 7, md5('n' || n) FROM generate_series(1, 50) n;
"""
# By template: its table, and the SQL for a key's name.
TEMPLATES = {
    "people/{id}": ("members", "'people/' || id"),
    ":1:m:{id}": ("members", "':1:m:' || id"),
    "who:{login}": ("members", "'who:' || login"),
    "Xk3+a9ZbQw:member_{id}": ("members", "'Xk3+a9ZbQw:member_' || id"),
    "m:{{{id}}}:card": ("members", "'m:{' || id || '}:card'"),
    "bk:{isbn}": ("books", "'bk:' || isbn"),
    "dev.{guid}": ("devices", "'dev.' || guid"),
    "bare:{guid}": ("devices", "'bare:' || replace(guid::text, '-', '')"),
    "part:{sku}": ("parts", "'part:' || sku"),
    "line:{order_id}:{place}": ("lines", "'line:' || order_id || ':' || place"),
    "back:{place}-{order_id}": ("lines", "'back:' || place || '-' || order_id"),
    "tx:{tongue}:{book_id}": ("texts", "'tx:' || tongue || ':' || book_id"),
    "two:{book_id}:{tongue}": ("texts", "'two:' || book_id || ':' || tongue"),
    "toot:{id}": ("toots", "'toot:' || id"),
    "sold:{shop_id}:{day}": ("sales", "'sold:' || shop_id || ':' || day"),
    "team:{team_id}:note:{id}": ("notes", "'team:' || team_id || ':note:' || id"),
}


def test_every_kind_of_id_is_mapped_checked_and_followed(shop, run, cachectl):
    shop.sql(MEMBERS + ";" + KEYS)
    for table, name in TEMPLATES.values():
        where = "tongue < 'fr'" if "two:" in name else "true"  # so each makes a family
        cache(
            shop, name, "to_jsonb(t) - 'time' - 'date'" if table == "toots" else ROW, table, where
        )
    found = by_template(run("discover"))
    assert {t: each["table"] for t, each in found.items()} == {
        template: table for template, (table, _) in TEMPLATES.items()
    }
    assert found["bk:{isbn}"] | {"fix": ""} == {
        "pattern": "bk:*",
        "template": "bk:{isbn}",
        "table": "books",
        "columns": ["id", "isbn", "title"],
        "other_fields": [],
        "format": "JSON",
        "keys": 50,
        "sampled": 40,
        "matched": 40,
        "query": "SELECT id, isbn, title FROM books WHERE isbn = $1",
        "copy": True,
        "doubts": [],
        "followed": False,
        "fix": "",
    }
    checked = run("stale", "--strict")
    assert (checked.code, checked.json["sampled"]) == (0, shop.redis.dbsize())

    # Each line works as it is pasted: its template names these very keys.
    for each in found.values():
        (install,) = commands(each["fix"])
        assert cachectl(*install, "--sweep", "--yes").code == 0
    again = by_template(run("discover"))
    assert {(each["followed"], each["fix"]) for each in again.values()} <= {(True, "")}


def test_content_decides_and_names_do_not(shop, run):
    shop.sql(MEMBERS)
    shop.sql("CREATE TABLE people (LIKE members INCLUDING ALL)")
    shop.sql(
        "INSERT INTO people SELECT id, login || 'x', md5(name), 1, admin, settings FROM members"
    )
    cache(shop, "'people/' || id")
    cache(shop, "'users:' || id", "name")
    # Rows of some other database, with ids that are in every table here.
    cache(shop, "'members:' || id", "jsonb_build_object('id', id, 'name', md5(login), 'visits', 1)")
    cache(shop, "'visits:' || id", "id * 7 % 3")
    cache(shop, "'plan:' || id", "plan", "users")
    cache(shop, "'echo:' || id", "id")
    result = run("discover")
    assert tables(result) == {"people/{id}": "members", "users:{id}": "members"}
    assert set(reasons(result)) == {"members:*", "visits:*", "plan:*", "echo:*"}


def test_hashes_single_columns_and_renamed_fields(shop, run):
    shop.sql(MEMBERS)
    for id, name, visits in shop.db.execute("SELECT id, name, visits FROM members"):
        shop.redis.hset(f"hash:{id}", mapping={"name": name, "visits": visits})
    for column in ("name", "visits", "admin", "settings", "updated_at"):
        cache(shop, f"'one:' || id || ':{column[::-1]}'", column)
    cache(shop, "'id-of:' || login", "id")
    cache(shop, "'api:' || id", "jsonb_build_object('memberId', id, 'displayName', name)")
    cache(shop, "'wrapped:' || id", "jsonb_build_object('data', to_jsonb(t) - 'settings')")
    found = by_template(run("discover"))
    assert {template: each["columns"] for template, each in found.items()} == {
        "hash:{id}": ["name", "visits"],
        "one:{id}:eman": ["name"],
        "one:{id}:stisiv": ["visits"],
        "one:{id}:nimda": ["admin"],
        "one:{id}:sgnittes": ["settings"],
        "one:{id}:ta_detadpu": ["updated_at"],
        "id-of:{login}": ["id"],
        "api:{id}": ["id", "name"],
        "wrapped:{id}": ["id", "login", "name", "visits", "admin", "updated_at"],
    }
    assert (found["hash:{id}"]["format"], all(e["copy"] for e in found.values())) == ("hash", True)
    shop.sql("UPDATE members SET name = 'Ada' WHERE id = 7")
    stale = {each["key"] for each in run("stale").json["entries"]}
    assert stale == {"hash:7", "one:7:eman", "api:7", "wrapped:7"}


def test_what_real_libraries_wrote_is_mapped_from_two_keys(shop, run):
    shop.sql(SCHEMA)
    letters = str.maketrans("0123456789", "abcdefghij")  # or pickle-4 and pickle-5 are one family
    samples = {f"{k[:-2].translate(letters)}{k[-2:]}": value for k, value in SAMPLES.items()}
    for key, value in samples.items():
        if isinstance(value, dict):
            shop.redis.hset(key, mapping=value)
        else:
            shop.redis.set(key, value)
    names = {key.partition(":")[0] for key in samples}
    # A list is of no one row, and two numbers prove nothing.
    expected = {f"{name}:{{id}}" for name in names if not name.endswith((".list", ".stock"))}
    found = by_template(run("discover"))
    assert set(found) == expected
    assert {(each["table"], each["matched"]) for each in found.values()} == {("products", 2)}


def test_entries_of_the_library_with_their_escapes(shop, run):
    shop.sql(MEMBERS + "; UPDATE members SET login = 'a:' || login || '%'")
    with Cache(shop.url, **CALM) as library:
        rows = dict(shop.db.execute("SELECT login, name FROM members").fetchall())

        @library.cached("member:{login}", ttl=900)
        def member(login: str):
            return {"name": rows[login], "greeting": "Hello"} if login in rows else None

        for login in [*rows, "a:nobody%"]:
            member(login)
    (found,) = by_template(run("discover")).values()
    assert (found["template"], found["other_fields"]) == ("member:{login}", ["greeting"])
    assert (found["matched"], found["copy"]) == (found["sampled"], True)


@pytest.mark.parametrize("ex", [900, None])
def test_a_family_that_is_partly_stale(shop, run, ex):
    shop.sql(MEMBERS)
    cache(shop, "'m:' || id", ex=ex)
    cache(shop, "'n:' || id", "name", ex=ex)
    shop.sql("UPDATE members SET name = 'New' || id WHERE id % 3 = 0")
    shop.sql("DELETE FROM members WHERE id IN (1, 2)")
    for found in by_template(run("discover")).values():
        assert (found["table"], len(commands(found["fix"]))) == ("members", 1)
        assert 15 < found["matched"] < found["sampled"]


def test_what_cannot_be_mapped_is_listed_with_the_reason(shop, run):
    shop.sql(MEMBERS)
    rng = random.Random(1)
    cache(shop, "'q:' || md5(login)")
    cache(shop, "'card:' || id", "'<div>' || name || '</div>'")
    cache(shop, "'friends:' || id", "jsonb_build_array(id + 1, id + 2)")
    cache(shop, "'far:' || id + 1000", "name")
    cache(shop, "'none:' || id", "'null'")
    cache(shop, "'sess:' || md5(name)")
    for id in range(30):
        shop.redis.set(f"java:{id}", b"\xac\xed\0\x05sr\0\x04User")
        shop.redis.zadd(f"rank:{id}", {"a": 1})
        shop.redis.set(b"bin:\xfe\0" + rng.randbytes(8), "x")
    shop.redis.set("motd", "Hello")
    result = run("discover")
    expected = {
        "q:*": "hash",
        "card:*": "rows with its ids exist, but hold other values",
        "friends:*": "lists",
        "far:*": "no table has a row",
        "none:*": "null",
        "sess:*": "it is state",
        "java:*": "Java serialization",
        "rank:*": "zset",
        "bin:*": "not text",
        "motd": "no id",
    }
    found = reasons(result)
    assert (tables(result), set(found)) == ({}, set(expected))
    assert {p: why for p, why in found.items() if expected[p] not in why} == {}


def test_families_that_look_like_one_are_told_apart(shop, run):
    shop.sql(MEMBERS)
    for number in range(1, 7):
        shop.sql(f"CREATE TABLE t{number} AS SELECT id, md5({number} || name) AS a FROM members")
        shop.sql(f"ALTER TABLE t{number} ADD PRIMARY KEY (id)")
        cache(shop, f"'kind:{number}:' || id", table=f"t{number}")
    cache(shop, "'kind:7:' || id", "md5(login)")
    shop.sql("CREATE UNIQUE INDEX ON users (email)")
    cache(shop, "'user:' || id", table="users")
    cache(shop, "'user:' || email", table="users")
    result = run("discover")
    expected = {f"kind:{number}:{{id}}": f"t{number}" for number in range(1, 7)}
    assert tables(result) == expected | {"user:{id}": "users", "user:{email}": "users"}
    assert [(each["pattern"], each["keys"]) for each in result.json["unmapped"]] == [("kind:*", 60)]


def test_a_table_and_its_copy(shop, run):
    shop.sql(MEMBERS + "; CREATE TABLE members_old (LIKE members INCLUDING ALL)")
    shop.sql("INSERT INTO members_old SELECT * FROM members")
    cache(shop, "'member:' || id")
    cache(shop, "'x:' || id")
    result = run("discover")
    (found,) = by_template(result).values()
    assert (found["template"], found["table"], commands(found["fix"])) == (
        "member:{id}",
        "members",
        [],
    )
    assert reasons(result) == {"x:*": "members and members_old both hold its values"}
    # Now the copy matches a stale cache better than its table does.
    shop.sql("UPDATE members SET name = 'New' WHERE id % 4 = 0")
    assert "member:{id}" not in tables(run("discover"))


def test_indexes_that_are_partial_partitioned_or_of_an_expression(shop, run, cachectl):
    shop.sql(
        """
        CREATE SCHEMA "Odd %s";
        CREATE DOMAIN code AS varchar(12);
        CREATE TABLE "Odd %s"."Pages" (
            "Page Id" int, slug code, "select" text, latest boolean, until timestamp
        );
        CREATE UNIQUE INDEX ON "Odd %s"."Pages" (slug) INCLUDE ("Page Id") WHERE latest;
        CREATE UNIQUE INDEX ON "Odd %s"."Pages" ((("Page Id" + 1)), latest, slug);
        INSERT INTO "Odd %s"."Pages" SELECT n, 'p' || n % 30, md5('p' || n), n >= 30, 'infinity'
        FROM generate_series(0, 59) n;
        CREATE TABLE logins (mail varchar(40), name text);
        CREATE UNIQUE INDEX ON logins (lower(mail));
        INSERT INTO logins SELECT 'U' || n || '@x.org', md5('l' || n) FROM generate_series(1, 30) n;
        CREATE TABLE events (no bigint PRIMARY KEY, what text) PARTITION BY HASH (no);
        CREATE TABLE events_0 PARTITION OF events FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE events_1 PARTITION OF events FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        CREATE UNIQUE INDEX ON events (no);
        INSERT INTO events SELECT n, md5('e' || n) FROM generate_series(1, 30) n;
        """
    )
    pages = '"Odd %s"."Pages"'
    cache(shop, "'page:' || slug", "to_jsonb(t) - 'until'", pages, "latest")
    cache(shop, "'mail:' || lower(mail)", table="logins")
    cache(shop, "'event:' || no", table="events")
    found = by_template(result := run("discover"))
    assert tables(result) == {"page:{slug}": pages, "mail:{mail}": "logins", "event:{no}": "events"}
    assert run("stale", "--strict").json["sampled"] == 90
    assert cachectl(*commands(found["page:{slug}"]["fix"])[0], "--dry-run").code == 0
    # A follower would evict mail:U7@x.org, which is not there.
    assert ("follow install" in found["mail:{mail}"]["fix"], found["mail:{mail}"]["copy"]) == (
        False,
        True,
    )


def test_one_table_in_each_tenants_schema(shop, run):
    for tenant in ("acme", "zenith", "t1", "t2"):
        shop.sql(f"CREATE SCHEMA {tenant}; CREATE TABLE {tenant}.users (LIKE users INCLUDING ALL)")
        shop.sql(f"INSERT INTO {tenant}.users SELECT id, md5('{tenant}' || id) FROM users")
    for label, tenant in (("a", "zenith"), ("b", "acme"), ("org:1", "t2"), ("org:2", "t1")):
        cache(shop, f"'{label}:user:' || id", table=f"{tenant}.users")
    assert tables(run("discover")) == {
        "a:user:{id}": "zenith.users",
        "b:user:{id}": "acme.users",
        "org:1:user:{id}": "t2.users",
        "org:2:user:{id}": "t1.users",
    }


def test_ids_that_are_blind_to_case(shop, run):
    shop.sql("CREATE EXTENSION citext; CREATE TABLE codes (code citext PRIMARY KEY, gift text)")
    shop.sql("INSERT INTO codes SELECT 'SAVE' || n, md5('c' || n) FROM generate_series(1, 30) n")
    cache(shop, "'code:' || lower(code)", table="codes")
    (found,) = by_template(run("discover")).values()
    assert (found["template"], "follow install" in found["fix"]) == ("code:{code}", False)
    shop.sql("UPDATE codes SET gift = 'new' WHERE code = 'save7'")
    assert run("stale").json["stale"] == 1


def test_names_with_no_colons_and_ids_that_look_like_state(shop, run):
    shop.sql(MEMBERS + "; " + KEYS)
    shop.sql("INSERT INTO parts VALUES ('RL-7', 'x')")
    shop.sql("CREATE TABLE links (a int, b int, PRIMARY KEY (a, b))")
    shop.sql("INSERT INTO links SELECT id, id * 13 % 47 FROM members")
    shop.sql("CREATE TABLE posts (slug text PRIMARY KEY, title text)")
    letters = "translate(left(md5(n::text), 6), '0123456789', 'aeioubklmn')"
    shop.sql(
        f"INSERT INTO posts SELECT {letters} || ' ' || n, n * 7 FROM generate_series(1, 300) n"
    )
    cache(shop, "'posts/' || slug", table="posts")
    cache(shop, "'members/' || id")
    cache(shop, "'likes/' || a || '/' || b", table="links")
    cache(shop, "'part:' || sku", table="parts")
    found = by_template(result := run("discover"))
    assert {template: (each["keys"], each["copy"]) for template, each in found.items()} == {
        "posts/{slug}": (300, True),
        "members/{id}": (60, True),
        "likes/{a}/{b}": (60, True),
        "part:{sku}": (51, True),
    }
    assert reasons(result) == {}


def test_unrelated_values_of_few_kinds_never_match_by_chance(shop, run):
    rng = random.Random(2)
    columns = ", ".join(f"(random() * {1 + n % 4})::int AS c{n}" for n in range(12))
    shop.sql("SELECT setseed(0.5)")
    for number in range(20):
        shop.sql(f"CREATE TABLE t{number} AS SELECT n, {columns} FROM generate_series(1, 40) n")
        shop.sql(f"ALTER TABLE t{number} ADD PRIMARY KEY (n)")
    values = {}
    for number, id in itertools.product(range(16), range(1, 41)):
        word = "".join(chr(97 + b % 26) for b in hashlib.md5(bytes([number])).digest()[:3])
        record = {f"c{n}": rng.randint(0, 1 + n % 4) for n in range(4)}
        value = json.dumps(record) if number % 2 else rng.randint(0, 1 + number % 4)
        if id <= 4 + 3 * number:
            values[f"item:{id}:{word}"] = value
    shop.redis.mset(values)
    assert tables(run("discover")) == {}


def test_on_a_cluster_and_from_a_sample(shop, run, cluster):
    shop.use(cluster)
    cache(shop, "'user:' || id", table="users")
    report = run("discover", "--sample", 50).json
    assert [(each["template"], each["keys"]) for each in report["families"]] == [("user:{id}", 100)]
    assert report["complete"] is False
    shop.sql("UPDATE users SET plan = 'paid' WHERE id = 7")
    assert run("stale", "--evict").json["evicted"] == 1
