"""A Postgres that goes back: its lost commits may have been cached."""

import contextlib
import shutil
import signal

import psycopg
import pytest

from tests.bloom.support import Shop
from tests.follow.support import Stepped, cache, cached, install


@pytest.fixture
def shop(sandbox, server, cachectl):
    made = Shop(sandbox.postgres(), server, cachectl)
    install(made, "--evict", "user:{id}")
    Stepped(made).settle()
    yield made
    with contextlib.suppress(psycopg.OperationalError):  # its server may be gone
        made.close()


def left_by_a_follower(shop):
    shop.db = shop.session()
    cache(shop, "user:7")
    Stepped(shop).settle()
    return cached(shop)


def stop_cleanly(postgres):
    postgres.process.send_signal(signal.SIGINT)
    postgres.process.wait()


def test_a_failover_is_swept_for_once(shop, sandbox):
    standby = sandbox.postgres(primary=shop.postgres)
    standby.kill()
    shop.sql("UPDATE users SET plan = 'lost' WHERE id = 7")
    shop.postgres.kill()
    standby.start()
    shop.dsn = standby.dsn_for(shop.name)
    shop.session().execute("SELECT pg_promote()")
    assert left_by_a_follower(shop) == set()
    shop.sql("CHECKPOINT")
    assert left_by_a_follower(shop) == {"user:7"}


def test_a_crash_and_an_older_copy_are_swept_for_but_no_clean_restart(shop, tmp_path):
    postgres, data = shop.postgres, shop.postgres.folder / "data"
    postgres.kill()
    postgres.start()
    assert left_by_a_follower(shop) == set()

    stop_cleanly(postgres)
    shutil.copytree(data, tmp_path / "copy")
    postgres.start()
    assert left_by_a_follower(shop) == {"user:7"}

    for plan in ("lost", "lost too"):
        shop.sql("UPDATE users SET plan = %s WHERE id = 7", plan)
        Stepped(shop).settle()
    stop_cleanly(postgres)
    owner = data.stat()
    shutil.rmtree(data)
    shutil.move(tmp_path / "copy", data)
    for path in (data, *data.rglob("*")):
        shutil.chown(path, owner.st_uid, owner.st_gid)
    postgres.start()
    assert left_by_a_follower(shop) == set()
