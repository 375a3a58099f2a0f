"""What a discovery may do to the two servers."""

import re

from cachectl.discover.lookups import RowFinder
from cachectl.discover.screening import MOST_FINALISTS
from tests.discover.support import MEMBERS, cache, reasons, tables
from tests.grants import limited_dsn, limited_url
from tests.support import calls


def test_it_asks_first(shop, run):
    cache(shop, "'user:' || id", table="users")
    before = calls(shop.redis, "getrange")
    for command in ("discover", "stale", "init"):
        refused = run(command, consent=(), format="text")
        assert (refused.code, "--yes" in refused.err) == (2, True)
        assert "unique indexes. Each query is read-only" in refused.words
    assert run("discover", consent=["--dry-run"]).json["dry_run"] is True
    assert calls(shop.redis, "getrange") == before


def test_it_only_reads_by_index_with_a_timeout(shop, run, monkeypatch):
    shop.sql(MEMBERS + "; ANALYZE")  # so that Postgres would rather scan these small tables
    cache(shop, "'m:' || id")
    cache(shop, "'n:' || login", "name")
    seen, ask = [], RowFinder._ask

    def explained(self, query, arrays):
        settings = "SELECT current_setting('transaction_read_only'), current_setting(%s)"
        cursor = ask(self, query, arrays)
        plan = type(cursor)(self._db).execute(f"EXPLAIN {query}", arrays).fetchall()
        scans = re.findall(r"(Seq Scan|Index Cond)", str(plan))
        seen.append((*self._db.execute(settings, ["statement_timeout"]).fetchone(), *scans))
        return cursor

    monkeypatch.setattr(RowFinder, "_ask", explained)
    changes = shop.redis.info()["rdb_changes_since_last_save"]
    report = run("discover", "--query-timeout", "3s").json
    assert (set(seen), report["queries"]) == ({("on", "3s", "Index Cond")}, len(seen))
    indexes, families = 3, 2
    assert report["queries"] <= indexes + families * MOST_FINALISTS
    assert shop.redis.info()["rdb_changes_since_last_save"] == changes


def test_ids_are_never_sql_and_tokens_never_reach_postgres(shop, run, monkeypatch):
    shop.sql(MEMBERS + """; UPDATE members SET login = login || ' '');--"{,}\\ NULL %s $1'""")
    cache(shop, "'m:' || login")
    cache(shop, "'reset:' || md5(name)")
    cache(shop, "'sess:' || md5(name)")
    asked, ask = [], RowFinder._ask
    monkeypatch.setattr(RowFinder, "_ask", lambda *words: (asked.append(words[2]), ask(*words))[1])
    assert tables(run("discover")) == {"m:{login}": "members"}
    assert ("login" in str(asked), re.search("[0-9a-f]{32}", str(asked))) == (True, None)


def test_a_table_that_cannot_be_searched_is_named(shop, run):
    shop.sql(MEMBERS)
    shop.sql(
        "CREATE TABLE guarded (id int PRIMARY KEY); ALTER TABLE guarded ENABLE ROW LEVEL SECURITY;"
        "CREATE TABLE denied (id int PRIMARY KEY); CREATE TABLE fine (id int PRIMARY KEY);"
        "CREATE TABLE more (id int PRIMARY KEY); CREATE UNIQUE INDEX ON members (name) WHERE admin"
    )
    cache(shop, "'m:' || id")
    cache(shop, "'user:' || id", "email", "users")
    grants = "SELECT ON members, guarded, fine, more", "SELECT (id, email) ON users"
    dsn = shop.role(*(f"GRANT {each} TO {{}}" for each in grants))
    migration = shop.session(autocommit=False)
    migration.execute("LOCK TABLE members")
    result = run("discover", dsn=dsn)
    assert tables(result) == {"user:{id}": "users"}
    assert result.json["tables_left_out"] == {
        "denied": "this role may not read it",
        "guarded": "row security would hide rows from this role",
        "members": "another transaction has locked it",
    }
    assert "3 tables could not be searched" in reasons(result)["m:*"]
    migration.rollback()
    blind = run("discover", dsn=shop.role())
    assert (blind.code, "most tables could not be searched" in blind.err) == (3, True)


def test_the_documented_grants_are_enough(shop, run, server):
    shop.use(server)
    cache(shop, "'user:' || id", table="users")
    shop.redis.hset("user:7:cart", "a", 1)
    login = {"url": limited_url(server, "discover"), "dsn": limited_dsn(shop, "discover")}
    assert tables(run("discover", **login)) == {"user:{id}": "users"}
    assert run("stale", **login).json["sampled"] == 100
    assert {entry["object"] for entry in shop.redis.acl_log()} <= {"client", "client|no-touch"}
    shop.redis.execute_command("ACL", "SETUSER", "few", "resetkeys", "~other:*")
    denied = run("discover", **login)
    assert (denied.code, "the ACL denies most keys" in denied.err) == (3, True)


def test_slow_look_ups_end_it(shop, run):
    shop.sql(
        "CREATE FUNCTION slow() RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN "
        "IF current_setting('transaction_read_only')::bool THEN PERFORM pg_sleep(9); END IF; "
        "RETURN true; END $$"
    )
    for number in range(5):
        shop.sql(
            f"CREATE TABLE t{number} (id int); CREATE UNIQUE INDEX ON t{number} (id) WHERE slow()"
        )
    cache(shop, "'user:' || id", "email", "users")
    result = run("discover", "--query-timeout", "50ms")
    assert (result.code, "look-ups timed out" in result.err) == (3, True)


def test_on_a_standby(shop, run, sandbox):
    cache(shop, "'user:' || id", table="users")
    standby = sandbox.postgres(primary=shop.postgres)
    (found,) = run("discover", dsn=standby.dsn_for(shop.name)).json["families"]
    assert (found["template"], found["followed"]) == ("user:{id}", False)


def test_empty_servers_and_a_missing_one(shop, run):
    assert "no keys" in run("discover", format="text").out
    assert run("stale").code == 0
    missing = run("discover", dsn=shop.postgres.dsn_for("absent"))
    assert (missing.code, "cannot connect to Postgres" in missing.err) == (3, True)
