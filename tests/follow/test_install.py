"""What goes into Postgres, and that the application's writes never fail because of it."""

import subprocess

import psycopg
import pytest

from cachectl.sandbox.binaries import postgres_program
from cachectl.sandbox.processes import free_port, wait_until
from tests.bloom.support import KEY
from tests.follow.support import DUTIES, PATIENT, backlog, cache, cached, install

INSTALL = ("follow", "install", "--table", "users")


def traces(shop):
    return shop.sql(
        "SELECT nspname FROM pg_namespace WHERE nspname = 'cachectl' "
        "UNION ALL SELECT tgname FROM pg_trigger WHERE NOT tgisinternal "
        "UNION ALL SELECT evtname FROM pg_event_trigger"
    )


def outbox(shop):
    changes = "SELECT before, after FROM cachectl.outbox WHERE table_id <> '' ORDER BY id"
    return shop.db.execute(changes).fetchall()


def test_it_shows_its_sql_and_asks(shop):
    for options, code in (((), 2), (("--dry-run",), 0), (("--sql",), 0)):
        result = shop.run(*INSTALL, *DUTIES, *options)
        assert result.code == code
        assert "CREATE TRIGGER" in result.out
        assert traces(shop) == []
    shop.sql(result.out)
    with shop.db.transaction():
        shop.sql(result.out)
    assert shop.json("follow", "status", code=1)["tables"][0]["triggers_healthy"]
    shop.sql(shop.run("follow", "uninstall", "--table", "users", "--sql").out)
    assert traces(shop) == []


def test_the_outbox_is_logged_and_holds_only_what_is_needed(shop):
    install(shop, "--bloom", "users")
    shop.sql("UPDATE users SET email = 'x'; DELETE FROM users WHERE id = 1")
    shop.sql("INSERT INTO users VALUES (500, 'a'); UPDATE users SET id = 501 WHERE id = 500")
    assert outbox(shop) == [
        ({"id": "1"}, None),
        (None, {"id": "500"}),
        ({"id": "500"}, {"id": "501"}),
    ]
    assert shop.sql("SELECT relpersistence FROM pg_class WHERE relname = 'outbox'") == ["p"]


def test_running_it_again_adds_and_disturbs_nothing(shop, follower):
    install(shop, "--bloom", "users", "--evict", "user:{ID}")
    follower.settle()
    cache(shop, "user:1")
    again = install(shop, "--evict", "user:{id}", "--evict", "plan:{plan}")
    assert (again["evict"], again["columns"]) == (["user:{id}", "plan:{plan}"], ["id", "plan"])
    assert (follower.check(), shop.health().keeper, cached(shop)) == ([], "follower", {"user:1"})
    result = shop.run(*INSTALL, "--evict", "user:{id}", "--replace", *PATIENT)
    assert "No longer evict plan:{plan}" in result.words
    assert (shop.health().keeper, shop.health().followed) == ("nobody", False)


def test_a_filter_keeps_the_columns_that_it_was_built_from(shop):
    shop.build("--column", "email", "--name", "emails")
    filters = install(shop, "--bloom", "emails", "--bloom", "pairs=plan,id")["filters"]
    assert [each["columns"] for each in filters] == [["email"], ["plan", "id"]]
    shop.sql("CREATE TABLE other (id int PRIMARY KEY)")
    shop.build(table="other")
    assert "was built from public.other" in shop.run(*INSTALL, "--bloom", "other").err
    taken = shop.run("follow", "install", "--table", "other", "--bloom", "emails")
    assert "already follows public.users" in taken.err
    for rows in (("--column", "id"), ("--column", "email", "--where", "id < 5")):
        result = shop.run("bloom", "build", "--table", "users", "--name", "emails", *rows, "-y")
        assert "follows all rows" in result.err


def test_neither_install_nor_uninstall_needs_redis(shop):
    shop.url = f"redis://127.0.0.1:{free_port()}"
    result = shop.run(*INSTALL, *DUTIES, *PATIENT)
    assert (result.code, "will use the primary key" in result.err) == (0, True)
    assert "Redis was not told" in shop.run("follow", "uninstall", "--table", "users", *PATIENT).out
    assert traces(shop) == []


@pytest.mark.parametrize(
    ("table", "duties", "message"),
    [
        ("seen", ["--evict", "u:{id}"], "it is a view"),
        ("parent", ["--evict", "u:{id}"], "heir inherits from it"),
        ("usres", ["--evict", "u:{id}"], "Did you mean 'users'?"),
        ("users", ["--evict", "u:{emial}"], "Did you mean 'email'?"),
        ("users", ["--evict", "u:{id"], "malformed"),
        ("users", ["--evict", "u:{id:05}"], "has a format"),
        ("users", ["--evict", "{email}*"], "no fixed text"),
        ("users", ["--evict", "u:*{id}"], "must be followed by a separator"),
        ("users", ["--evict", "u:{id}*:{plan}"], "starts with the same characters"),
        ("users", ["--evict", "cachectl:{id}"], "cachectl's own"),
        ("users", ["--evict", ""], "needs a key template"),
        ("users", [], "--bloom NAME"),
        ("heir", ["--bloom", "h"], "--bloom h=COLUMN"),
        ("heir", ["--bloom", "h=price"], "numeric"),
        ("heir", ["--evict", "p:{price}"], "numeric"),
    ],
)
def test_bad_input_installs_nothing(shop, table, duties, message):
    shop.sql(
        "CREATE VIEW seen AS TABLE users; CREATE TABLE parent (id int, price numeric);"
        "CREATE TABLE heir () INHERITS (parent)"
    )
    result = shop.run("follow", "install", "--table", table, *duties, "--yes")
    assert (result.code, result.out, traces(shop)) == (2, "", [])
    assert message in result.err


def test_a_missing_privilege_leaves_nothing(shop):
    # Enough to get as far as the last step, which only the table's owner may take.
    dsn = shop.role("GRANT ALL ON users TO {}", f"GRANT CREATE ON DATABASE {shop.name} TO {{}}")
    result = shop.run(*INSTALL, *DUTIES, *PATIENT, dsn=dsn)
    assert (result.code, traces(shop)) == (3, [])
    assert "must be owner" in result.err


def test_it_gives_up_on_the_lock(shop):
    shop.session(autocommit=False).execute("INSERT INTO users VALUES (500)")
    result = shop.run(*INSTALL, *DUTIES, "--yes", "--lock-timeout", "50ms")
    assert (result.code, traces(shop)) == (3, [])
    assert "waiting for a lock" in result.err


def test_names_and_templates_stay_text(shop, follower):
    table, column = "o'd\"d $cachectl$ %s\\", "$cachectl_body$ '%I' x"
    shop.sql(f'CREATE TABLE "o\'d""d $cachectl$ %s\\" ("{column}" int PRIMARY KEY)')
    install(shop, "--bloom", "it's", "--evict", f"{{{{$cachectl1$'\\}}}}:{{{column}}}", table=table)
    follower.settle()
    cache(shop, "{$cachectl1$'\\}:5")
    shop.sql('INSERT INTO "o\'d""d $cachectl$ %s\\" VALUES (5)')
    follower.check()
    assert (cached(shop), shop.answers(5, 6, name="it's")) == (set(), ["maybe", "absent"])
    assert shop.json("follow", "uninstall", "--table", table, *PATIENT)["removed"]


def test_a_writer_needs_no_grant_and_gets_no_access(shop):
    install(shop)
    writer = shop.session(shop.role("GRANT ALL ON users TO {}"))
    writer.execute("SET search_path = pg_temp, public; CREATE TEMP TABLE outbox (n int)")
    writer.execute("INSERT INTO users VALUES (500, NULL); TRUNCATE users")
    assert outbox(shop) == [(None, {"id": "500", "email": None}), (None, None)]
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        writer.execute("TABLE cachectl.outbox")


def test_an_owner_can_follow_and_repair_a_partitioned_table(shop):
    creating = f"GRANT CREATE ON DATABASE {shop.name} TO {{}}"
    owner = shop.role("GRANT CREATE ON SCHEMA public TO {}", creating)
    shop.session(owner).execute(
        "CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id);"
        "CREATE TABLE p PARTITION OF parted DEFAULT"
    )
    for _ in range(2):
        install(shop, "--evict", "p:{id}", table="parted", dsn=owner)
        assert shop.json("follow", "status", code=1)["tables"][0]["triggers_healthy"]
        shop.sql("ALTER TABLE parted DISABLE TRIGGER ALL")


def test_the_owner_can_still_add_partitions(shop):
    shop.sql("CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id)")
    owner = shop.role("ALTER TABLE parted OWNER TO {}", "GRANT CREATE ON SCHEMA public TO {}")
    install(shop, "--bloom", "parted", table="parted")
    shop.session(owner).execute(
        "CREATE TABLE p PARTITION OF parted DEFAULT; INSERT INTO p VALUES (1)"
    )
    assert backlog(shop) == 1


@pytest.mark.parametrize(
    ("change", "recorded"),
    [
        ("RENAME email TO address", {"id": "500"}),
        ("DROP email", {"id": "500"}),
        ("ALTER id TYPE numeric", {"id": "500", "email": None}),
        ("RENAME TO people; CREATE VIEW users AS TABLE people", {"id": "500", "email": None}),
    ],
)
def test_writes_outlive_a_change_to_the_table(shop, change, recorded):
    install(shop)
    writes = "INSERT INTO users VALUES (500); UPDATE users SET plan = 'pro' WHERE id = 500;"
    writes += "DELETE FROM users WHERE id = 500"
    shop.sql(f"{writes}; DELETE FROM cachectl.outbox; ALTER TABLE users {change}")
    for session in (shop.db, shop.session()):  # with the function's plans cached, and without
        session.execute(writes)
    assert outbox(shop) == [(None, recorded), (recorded, recorded), (recorded, None)] * 2


def test_writes_outlive_the_outbox_and_unusual_rows(shop):
    shop.sql("ALTER TABLE users ADD note json")
    install(shop)
    shop.sql(r"""INSERT INTO users (id, note) VALUES (500, '"\u0000"')""")  # to_jsonb refuses it
    shop.sql("DROP TABLE cachectl.outbox; INSERT INTO users VALUES (501)")
    assert "the outbox was dropped" in shop.run("follow", "status").words
    install(shop)
    assert backlog(shop) == 0


def test_uninstall_removes_everything(shop, follower):
    shop.sql("CREATE TABLE other (id int PRIMARY KEY)")
    install(shop)
    install(shop, "--evict", "other:{id}", table="other")
    shop.sql("INSERT INTO users VALUES (500)")
    follower.settle()
    shop.sql("INSERT INTO users VALUES (501); INSERT INTO other VALUES (1)")
    assert shop.run("follow", "uninstall", "--table", "users").code == 2
    assert shop.health().keeper == "follower"
    shop.json("follow", "uninstall", "--table", "users", *PATIENT)
    assert (shop.health().keeper, backlog(shop), follower.check()) == ("nobody", 1, [])
    assert not shop.json("follow", "uninstall", "--table", "users", *PATIENT)["removed"]
    assert "Did you mean" in shop.run("follow", "uninstall", "--table", "othre").err
    shop.sql("DROP TABLE other")
    shop.json("follow", "uninstall", "--table", "other", *PATIENT)
    assert traces(shop) == []
    assert set(shop.redis.keys()) == {KEY.encode(), b"cachectl:blooms"}


def test_another_version_of_the_schema_is_left_alone(shop):
    install(shop)
    shop.sql("UPDATE cachectl.state SET version = 9")
    for words in (INSTALL, ("follow", "run"), ("follow", "status")):
        assert "at version 9" in shop.run(*words).err


@pytest.mark.parametrize(
    "loss", ["REVOKE ALL ON cachectl.outbox FROM {}", "ALTER SCHEMA cachectl OWNER TO postgres"]
)
def test_writes_outlive_the_installers_rights_and_the_loss_is_mended(shop, follower, loss):
    install(shop)
    role = f"installer_{shop.db.info.dbname}"
    (function,) = shop.sql("SELECT 'cachectl.capture_' || id FROM cachectl.followed")
    shop.sql(f"CREATE ROLE {role}; ALTER SCHEMA cachectl OWNER TO {role}")
    shop.sql(
        f"GRANT INSERT ON cachectl.outbox TO {role}; ALTER FUNCTION {function} OWNER TO {role}"
    )
    follower.settle()
    cache(shop, "user:500")
    shop.sql(loss.format(role))
    shop.sql("INSERT INTO users VALUES (500, 'unrecorded')")
    follower.check()
    assert "may not write to the outbox" in shop.run("follow", "status").words
    install(shop)
    assert follower.settle()
    assert cached(shop) == set()
    assert shop.json("bloom", "check", "users", 500)["results"][0]["answer"] == "maybe"


def test_a_column_that_is_replaced_in_one_step_is_swept_for(shop, follower):
    install(shop)
    follower.settle()
    cache(shop, "user:email:a")
    shop.sql("ALTER TABLE users DROP email, ADD email text DEFAULT 'n'")
    follower.settle()
    assert cached(shop) == set()


def test_a_star_needs_a_separator(shop):
    assert (
        "starts with the same characters"
        in shop.run(*INSTALL, "--evict", "feed:{id}*", "--yes").err
    )


def test_text_columns_need_an_encoding_that_always_converts(shop, postgres):
    name = f"ascii_{shop.db.info.dbname}"
    shop.sql(f"CREATE DATABASE {name} ENCODING 'SQL_ASCII' TEMPLATE template0")
    with psycopg.connect(dsn := postgres.dsn_for(name)) as db:
        db.execute("CREATE TABLE users (id int PRIMARY KEY, email text)")
    assert "in a SQL_ASCII database" in shop.run(*INSTALL, *DUTIES, "--yes", dsn=dsn).err
    assert install(shop, "--evict", "user:{id}", dsn=dsn)


def test_a_subscriber_that_is_sent_the_outbox_goes_on(shop, sandbox):
    install(shop, "--evict", "user:{id}")
    shop.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    other = sandbox.postgres()
    dump = [postgres_program("pg_dump"), "--schema-only", "--no-publications", shop.dsn]
    schema = subprocess.run(dump, capture_output=True, check=True).stdout
    subprocess.run([postgres_program("psql"), "-q", other.dsn], input=schema, check=True)
    copy = shop.session(other.dsn)
    copy.execute(f"CREATE SUBSCRIPTION copy CONNECTION '{shop.dsn}' PUBLICATION everything")

    def count(query):
        return copy.execute(f"SELECT count(*) FROM {query}").fetchone()[0]

    wait_until(lambda: not count("pg_subscription_rel WHERE srsubstate <> 'r'"), "the copy", 90)
    shop.sql("INSERT INTO users SELECT generate_series(500, 502)")
    wait_until(lambda: count("users") == 103, "replication", 90)
    copy.execute("DROP SUBSCRIPTION copy")
    copy.execute("INSERT INTO users VALUES (503)")  # as after a move to that server
    assert count("cachectl.outbox") == 4
