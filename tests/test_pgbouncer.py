"""The commands that use Postgres, through a real PgBouncer in transaction mode."""

import os
import shutil

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from cachectl.sandbox.processes import HOST, free_port, wait_until
from tests.bloom.conftest import filter_server, shop
from tests.bloom.support import STRANGER
from tests.follow.support import cache, cached, install, launch

__all__ = ["filter_server", "shop"]
pytestmark = pytest.mark.system

CONFIG = """
[databases]
{dbname} = host={host} port={port} user={user} password={password}
[pgbouncer]
listen_addr = {host}
listen_port = {own_port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
"""


@pytest.fixture
def pooled(shop, sandbox, tmp_path):
    """Each transaction gets the next of three server connections."""
    port = free_port()
    config = CONFIG.format(**conninfo_to_dict(shop.dsn), own_port=port)
    (tmp_path / "pgbouncer.ini").write_text(config + "user = nobody\n" * (os.geteuid() == 0))
    program = shutil.which("pgbouncer")
    assert program, "install PgBouncer"
    sandbox.spawn([program, tmp_path / "pgbouncer.ini"], {})
    dsn = make_conninfo(shop.dsn, host=HOST, port=port)

    def fill_the_pool():
        try:
            sessions = [shop.session(dsn, autocommit=False) for _ in range(3)]
        except psycopg.OperationalError:
            return False
        backends = {db.execute("SELECT pg_backend_pid()").fetchone() for db in sessions}
        for db in sessions:
            db.rollback()
        return len(backends) == 3

    wait_until(fill_the_pool, "PgBouncer")
    return dsn


def test_bloom_stale_and_discover_leave_the_sessions_as_they_were(shop, pooled, cachectl):
    db = shop.session(pooled)
    state = "SELECT name, setting FROM pg_settings WHERE name <> 'application_name'"
    db.prepare_threshold = None
    before = {row for _ in range(3) for row in db.execute(state)}
    for where in ((), ("--where", "(SELECT true)")):
        assert shop.build(*where, "--yes", dsn=pooled)["rows"] == 100
        assert shop.run("bloom", "verify", "users", dsn=pooled).code == 0
    assert shop.answers(7, STRANGER) == ["maybe", "absent"]
    shop.redis.mset({f"user:{id}": "free" if id > 1 else "old" for id in range(1, 101)})
    check = ("--key", "user:{id}", "--query", "SELECT plan FROM users WHERE id = $1", "--yes")
    done = cachectl("stale", "-u", shop.url, "--dsn", pooled, *check, "--format", "json")
    assert (done.json["sampled"], done.json["stale"]) == (100, 1)
    shop.redis.mset({f"mail:{id}": f"u{id}@example.com" for id in range(1, 101)})
    found = cachectl("discover", "-u", shop.url, "--dsn", pooled, "--yes", "--format", "json")
    assert [each["template"] for each in found.json["families"]] == ["mail:{id}"]
    assert {row for _ in range(3) for row in db.execute(state)} == before


def test_the_outbox_is_installed_and_followed(shop, pooled):
    install(shop, dsn=pooled)
    process = launch(shop, dsn=pooled)
    wait_until(lambda: shop.run("follow", "status", dsn=pooled).code == 0, "the follower")
    cache(shop, "user:7")
    shop.sql("UPDATE users SET plan = 'pro' WHERE id = 7; INSERT INTO users VALUES (500)")
    wait_until(lambda: not cached(shop) and shop.answers(500) == ["maybe"], "the changes")
    process.terminate()
    assert "ERROR" not in process.communicate()[1]
