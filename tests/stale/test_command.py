import json
import os
import pickle
import random
import shlex
import subprocess
import sys
import time
import uuid

import pytest

from cachectl.client import Cache
from cachectl.sandbox.processes import wait_until
from cachectl.stale.inspection import Inspection
from tests.client.support import CALM
from tests.grants import limited_dsn, limited_url
from tests.support import calls, finish, spawn, version
from tests.test_monitoring import samples, scraper
from tests.traffic.load import Load

QUERY = "SELECT * FROM users WHERE id = $1"
USERS = ("--key", "user:{id}", "--query", QUERY)


def cache_users(shop, **expiry):
    for id, text in shop.db.execute("SELECT id, to_json(users)::text FROM users"):
        shop.redis.set(f"user:{id}", text, **expiry)


def found(report):
    return {each["key"]: (each["reason"], *each["fields"]) for each in report["entries"]}


def test_each_kind_of_value_and_of_staleness(shop, stale, cachectl):
    cache_users(shop, ex=900)
    shop.redis.delete("user:2", "user:3", "user:4")
    shop.redis.hset("user:2", mapping={"id": 2, "Plan": "free"})
    with Cache(shop.url, **CALM) as cache:
        cache.get_or_load("user:3", lambda: {"id": 3, "plan": "free"}, 900)
        cache.get_or_load("user:500", lambda: None, 900)
        cache.get_or_load("user:4", lambda: {"id": 4, "plan": "old"}, 900, tags=["t"])
        cache.invalidate_tags("t")
    shop.redis.set("user:6", pickle.dumps({"id": 6}))
    shop.redis.mset({"user:501": "null", "user:7:cart": 1, "user:me": 1, f"user:{10**30}": "{}"})
    shop.redis.rpush("user:502", 1)
    shop.sql("UPDATE users SET plan = 'private', email = NULL WHERE id IN (1, 2, 3, 6)")
    shop.sql("DELETE FROM users WHERE id = 5; INSERT INTO users VALUES (500)")
    done = stale(*USERS)
    assert found(done.json) == {
        "user:1": ("differs", "email", "plan"),
        "user:2": ("differs", "plan"),
        "user:3": ("differs", "plan"),
        "user:5": ("row-gone",),
        "user:500": ("row-exists",),
    }
    report = done.json
    assert (done.code, report["sampled"], report["stale"], report["unknown"]) == (1, 104, 5, 4)
    assert (report["complete"], set(report["compared_fields"])) == (True, {"id", "email", "plan"})
    lives = {each["key"]: each["ttl_seconds"] for each in report["entries"]}
    assert (lives["user:2"], 800 < lives["user:1"] <= 900) == (None, True)
    text = stale(*USERS, format="text").words
    assert ("5 of 100 entries (5.0%) are stale" in text, "private" in text + done.words) == (
        True,
        False,
    )
    assert "private" in stale(*USERS, "--show-values", format="text").out
    assert (
        len(stale(*USERS, "--ignore-field", "PLAN", "--ignore-field", "email").json["entries"]) == 2
    )
    fix = shlex.split(report["fix"].replace("--dsn", "--dry-run --dsn"))[1:]
    assert fix[:6] == ["follow", "install", "--table", "users", "--evict", "user:{id}"]


def test_real_types_as_other_languages_write_them(shop, stale):
    shop.sql(
        "CREATE TABLE orders (shop_id int, id uuid, total numeric(9,2), paid_at timestamptz, "
        "code char(5), weight real, tags text[], extra jsonb, gift bool, until date)"
    )
    id = uuid.uuid4()
    shop.sql(
        "INSERT INTO orders VALUES (7, %s, 19.90, '2026-03-01 12:00:00.1239Z', 'ab', 0.1, '{a,b}', "
        """'{"n": 1.10}', true, '2026-03-02')""",
        id,
    )
    value = {"shopId": "7", "ID": id.hex, "total": 19.9, "paidAt": "2026-03-01T21:00:00.123+09:00"}
    value |= {"code": "ab", "weight": 0.1, "tags": ["a", "b"], "extra": {"n": 1.1}, "gift": 1}
    shop.redis.set(f"o:{{7}}:{str(id).upper()}", json.dumps(value | {"until": "2026-03-02"}))
    query = "SELECT o.* FROM orders o WHERE o.shop_id = $1 AND id = $2; -- one"
    words = ("--key", "o:{{{shop}}}:{order}", "--query", query)
    report = stale(*words).json
    assert (report["sampled"], report["stale"], len(report["compared_fields"])) == (1, 0, 10)
    shop.sql("UPDATE orders SET total = 19.91")
    assert "--evict 'o:{{{shop_id}}}:{id}'" in stale(*words).json["fix"]


def test_ids_are_parameters_and_nothing_can_be_written(shop, stale):
    shop.redis.set("mail:x'; DROP TABLE users; --", '{"plan": "free"}')
    shop.redis.set(b"mail:\xff\0", "1")
    shop.redis.set("mail:lock", "1")
    report = stale("--key", "mail:{email}", "--query", "SELECT * FROM users WHERE email = $1").json
    assert (report["sampled"], report["stale"], "DROP" in json.dumps(report)) == (3, 1, False)
    cache_users(shop)
    shop.sql("CREATE SEQUENCE s")
    for query, said in [
        ("DELETE FROM users WHERE id = $1 RETURNING *", "syntax error"),
        ("SELECT nextval('s'), * FROM users WHERE id = $1", "read-only"),
        ("SELECT pg_sleep(5), * FROM users WHERE id = $1", "statement timeout"),
        ("SELECT * FROM users", "takes 0 parameters"),
        ("SELECT * FROM usres WHERE id = $1", "does not exist"),
    ]:
        done = stale("--key", "user:{id}", "--query", query, "--query-timeout", 0.2)
        assert (done.code > 1, said in done.err) == (True, True), done.err
    assert shop.sql("SELECT count(*) FROM users") == [100]
    shop.sql("ALTER TABLE users ENABLE ROW LEVEL SECURITY")
    assert "row security" in stale(*USERS, dsn=shop.role("GRANT SELECT ON users TO {}")).err


def test_json_columns_joins_and_names_like_state(shop, stale):
    shop.sql("CREATE TABLE posts (slug text PRIMARY KEY, author int, roles jsonb)")
    shop.sql("""INSERT INTO posts VALUES ('session-recap', 1, '{"ann@example.com": "editor"}')""")
    shop.sql(
        "CREATE FUNCTION f(s text) RETURNS int AS $$BEGIN RAISE 'no %', s; END$$ LANGUAGE plpgsql"
    )
    shop.redis.set("post:session-recap", '{"ann@example.com": "viewer"}')
    shop.redis.set("row:session-recap", '{"slug": "session-recap", "author": 1}')

    def check(query, *options, key="post:{slug}"):
        return stale("--key", key, "--query", query, *options)

    done = check("SELECT roles FROM posts WHERE slug = $1")
    assert (done.json["stale"], "example.com" in done.words) == (1, False)
    as_row = check("SELECT to_jsonb(p) FROM posts p WHERE slug = $1", key="row:{slug}").json
    assert (as_row["stale_share"], as_row["compared_fields"]) == (0, ["slug", "author"])
    joined = check("SELECT roles FROM posts p JOIN users u ON u.id = author WHERE slug = $1").json
    assert (done.json["fix"][0], joined["fix"][0]) == ("c", "#")
    failing = check("SELECT f($1)")
    assert (failing.code, failing.json["unknown"], "recap" in failing.words) == (3, 1, False)
    assert [check("SELECT f($1)", "--strict", key=k).code for k in ("post:{a}", "no:{a}")] == [1, 1]


def test_it_asks_first_keeps_its_rate_and_leaves_keys_cold(shop, stale, cachectl):
    cache_users(shop)
    shop.redis.config_resetstat()
    asked = finish(spawn("stale", "-u", shop.url, "--dsn", shop.dsn, *USERS))
    assert (asked.code, QUERY in asked.words, calls(shop.redis, "scan")) == (2, True, 0)
    began = time.monotonic()
    report = stale(*USERS, "--max-rate", 40, "--sample", 90).json
    assert time.monotonic() - began > 2
    assert (report["sampled"], report["complete"], 0 < report["interval"][1] < 0.05) == (
        90,
        False,
        True,
    )
    idle = min(shop.redis.object("idletime", f"user:{id}") for id in range(1, 101))
    assert idle >= 1 if version(shop.redis) >= (7, 2) else "NO-TOUCH" in report["notes"][0]


def test_rows_that_change_all_the_time_raise_no_alarm(shop, stale):
    cache_users(shop)
    db, rng = shop.session(), random.Random(1)

    def write():
        """Its eviction comes late, and the row flips between two values."""
        ids = rng.sample(range(1, 101), 10)
        flip = (
            "UPDATE users SET plan = CASE plan WHEN 'a' THEN 'b' ELSE 'a' END WHERE id = ANY (%s)"
        )
        rows = db.execute(flip + " RETURNING id, to_json(users)::text", [ids]).fetchall()
        time.sleep(0.01)
        shop.redis.mset({f"user:{id}": text for id, text in rows})

    with Load(write, 0):
        reports = [stale(*USERS, "--settle", 1).json for _ in range(2)]
    assert [report["stale"] for report in reports] == [0, 0]
    assert sum(report["settled"] for report in reports) > 0


@pytest.mark.parametrize("kind", ["standalone", "cluster"])
def test_evict_spares_what_has_changed(shop, stale, cluster, monkeypatch, kind):
    if kind == "cluster":
        shop.use(cluster)
    cache_users(shop)
    shop.sql("UPDATE users SET plan = 'pro' WHERE id <= 3")
    evict = Inspection.evict
    monkeypatch.setattr(
        Inspection, "evict", lambda self: (shop.redis.set("user:2", "new"), evict(self))
    )
    assert stale(*USERS, "--evict").json["evicted"] == 2
    assert [shop.redis.exists(f"user:{id}") for id in (1, 2, 3, 4)] == [0, 1, 0, 1]


@pytest.mark.parametrize("options", [(), ("--evict",)])
def test_the_listed_grants_are_enough(shop, server, stale, options):
    shop.use(server)
    shop.redis.hset("user:1", "plan", "old")
    shop.redis.set("user:2", "")
    with Cache(shop.url, **CALM) as cache:
        cache.get_or_load("user:3", lambda: {"plan": "old"}, 900, tags=["t"])
    shop.url = limited_url(server, " ".join(["stale", *options]))
    report = stale(*USERS, *options, dsn=limited_dsn(shop, "stale")).json
    assert (report["stale"], report["evicted"]) == (3, 3 if options else None)
    assert [e["object"] for e in shop.redis.acl_log() if "client" not in e["object"]] == []


APP = """
import asyncio, dataclasses, enum, time, psycopg
from cachectl.client import AsyncCache, Cache

cache, later, db = Cache("{url}"), AsyncCache("{url}"), psycopg.connect("{dsn}", autocommit=True)

class Side(enum.Enum):
    FRONT = "f:1"

@dataclasses.dataclass
class User:
    plan: str
    words: set[str]

@cache.cached("plan:{{id}}", ttl=900, not_found=KeyError)
def plan(id: int) -> str:
    return dict(db.execute("SELECT id, plan FROM users").fetchall())[id]

@cache.cached("user:{{side}}:{{id}}", ttl=900, not_found=KeyError)
def user(side: Side, id) -> User:
    return User(plan(id), set("a set has no order".split()))

@later.cached("timed:{{id}}", ttl=900)
async def timed(id: int) -> dict:
    print("loading")
    return dict(id=id, at=time.time())

@cache.cached("s:{{id}}", ttl=900, ignore=["session"])
def with_session(session, id: int) -> int: ...

if __name__ == "__main__":
    for id in (1, 2, 3, 500):
        try:
            user(Side.FRONT, id)
        except KeyError:
            pass
    asyncio.run(timed(1))
"""


def test_a_function_is_run_past_every_cache(shop, tmp_path):
    (tmp_path / "app.py").write_text(APP.format(url=shop.url, dsn=shop.dsn))
    subprocess.run([sys.executable, "app.py"], check=True)
    shop.sql("UPDATE users SET plan = 'pro' WHERE id = 1; DELETE FROM users WHERE id = 2")
    shop.sql("INSERT INTO users VALUES (500)")
    shop.redis.delete("plan:3")
    before = {key: shop.redis.get(key) for key in shop.redis.keys("[ptu]*")}

    def stale(name, *options):
        words = ("--app", f"app:{name}", "--settle", 0.1, "-y", "--format", "json", "--reveal-keys")
        return finish(spawn("stale", *words, *options))

    assert found(stale("user").json) == {
        "user:f%3A1:1": ("differs", "plan"),
        "user:f%3A1:2": ("row-gone",),
        "user:f%3A1:500": ("row-exists",),
    }
    assert "at changes with every call" in str(stale("timed").json["unknown_reasons"])
    assert stale("timed", "--ignore-field", "at").json["stale_share"] == 0
    assert {key: shop.redis.get(key) for key in shop.redis.keys("[ptu]*")} == before
    assert "'session'" in stale("with_session").err
    assert "Did you mean 'plan'" in stale("plna").err


FAILING = """
import os, time
from cachectl.client import Cache

@Cache("{url}").cached("n:{{id}}", ttl=900)
def number(id: int) -> int:
    time.sleep(float(os.environ.get("SLEEP", 0)))
    if id < int(os.environ.get("FAIL_BELOW", 0)):
        raise LookupError("a secret")
    return id

if __name__ == "__main__":
    for id in range(30):
        number(id)
"""


def test_a_function_that_fails_is_no_all_clear_and_evicts_nothing(shop, tmp_path):
    (tmp_path / "app.py").write_text(FAILING.format(url=shop.url))
    subprocess.run([sys.executable, "app.py"], check=True)

    def stale(**env):
        words = ("--app", "app:number", "--query-timeout", 1, "--evict", "-y", "--format", "json")
        done = finish(spawn("stale", *words, env=os.environ | env))
        assert "a secret" not in done.out + done.err
        return done

    some = stale(FAIL_BELOW="3").json
    assert (some["stale"], some["unknown"]) == (0, 3)
    assert "the function raised LookupError" in str(some["unknown_reasons"])
    for env, said in [({"FAIL_BELOW": "30"}, "keeps raising"), ({"SLEEP": "60"}, "took over 1s")]:
        done = stale(**env)
        assert (done.code, said in done.err) == (3, True)
    assert len(shop.redis.keys("n:*")) == 30


def test_the_configs_checks_are_served_and_are_evidence(shop, cachectl, tmp_path):
    config = f'[[stale_checks]]\nkey = "user:{{id}}"\nquery = "{QUERY}"\nsettle = "100ms"\n'
    (tmp_path / "cachectl.toml").write_text(config)
    servers = ("-u", shop.url, "--dsn", shop.dsn)

    def gates(*options):
        only = ("--gate", "evict-on-write", "--gate", "outbox-invalidation", "--format", "json")
        return [
            gate["status"]
            for gate in cachectl("checklist", *servers, *only, *options).json["gates"]
        ]

    assert gates("-y") == ["unknown"] * 2
    cache_users(shop)
    assert (gates(), gates("-y")) == (["unknown"] * 2, ["pass"] * 2)
    shop.redis.set("profile:1", "{}", ex=900)
    assert gates("-y") == ["unknown"] * 2
    process = spawn("stale", *servers, "--serve", 0, "--every", 0.1, "-y")
    scrape, ratio = scraper(process), ("cachectl_stale_ratio", "user:{id}")
    wait_until(lambda: samples(scrape()).get(ratio) == 0, "a check")
    shop.sql("UPDATE users SET plan = 'pro' WHERE id <= 4")
    wait_until(lambda: samples(scrape()).get(ratio) == 0.04, "another")
    process.terminate()
    assert (finish(process).code, gates("-y")) == (0, ["fail"] * 2)
    (tmp_path / "cachectl.toml").write_text(config + 'app = "a:b"')
    assert "or else an 'app'" in cachectl("stale").err
