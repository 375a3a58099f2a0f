"""`follow run` as a process, and the promise under faults."""

import os
import random
import signal
import subprocess
import threading
import time
import urllib.request

import psycopg

from cachectl.client import BloomGuard, Cache
from cachectl.sandbox.processes import free_port, wait_until
from cachectl.sandbox.proxy import FaultProxy
from tests.bloom.support import after_the_scan
from tests.client.support import CALM, start
from tests.follow.support import (
    PATIENT,
    await_health,
    backlog,
    both_sources,
    cache,
    cached,
    install,
    launch,
)
from tests.grants import limited_dsn, limited_url
from tests.support import finish


def await_eviction(shop, id):
    cache(shop, f"user:{id}")
    shop.sql("INSERT INTO users VALUES (%s)", id)
    wait_until(lambda: not shop.redis.exists(f"user:{id}"), "the eviction", 90)


@both_sources
def test_it_builds_serves_metrics_reconnects_and_stops(shop):
    install(shop)
    port, direct = free_port(), shop.url
    with FaultProxy(("127.0.0.1", shop.server.port)) as proxy:
        shop.url = f"redis://127.0.0.1:{proxy.port}"
        process = launch(shop, "--metrics", port, env=os.environ | {"JOURNAL_STREAM": "1:1"})
        shop.url = direct
        await_health(shop)
        proxy.kill()
        assert any(line.startswith("<3>Trying again") for line in process.stderr)
        proxy.restore()
        await_eviction(shop, 500)
        shop.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE application_name = 'cachectl' AND datname = current_database()"
        )
        await_eviction(shop, 501)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
        for line in ("leader 1.0", "rebuilds_total 1.0", 'lease_seconds{filter="users"}'):
            assert f"cachectl_follow_{line}" in metrics
        assert "cannot listen on" in shop.run("follow", "run", "--metrics", port).err
        process.terminate()
        log = process.stderr.read()
    assert (process.wait(), log.endswith("<6>Stopped\n")) == (0, True)
    assert "lost the connection to Postgres" in log
    assert shop.postgres.password not in log


@both_sources
def test_a_standby_takes_over_from_a_frozen_follower(shop):
    install(shop, "--evict", "user:{id}")
    first = launch(shop)
    await_health(shop)
    assert "Standing by" in launch(shop).stderr.readline()
    first.send_signal(signal.SIGSTOP)
    await_eviction(shop, 500)
    first.send_signal(signal.SIGCONT)
    assert any("Standing by" in line for line in first.stderr)
    await_eviction(shop, 501)


def test_a_standby_takes_over_and_a_frozen_server_does_not_hold_up_the_exit(shop, server):
    shop.use(server)
    install(shop, "--evict", "user:{id}")
    first = launch(shop)
    await_health(shop)
    second = launch(shop, "--timeout", "1h")
    assert "Standing by" in second.stderr.readline()
    first.kill()
    await_eviction(shop, 500)
    server.freeze()
    shop.sql("INSERT INTO users VALUES (501)")
    busy = "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction' AND datname = %s"
    wait_until(lambda: shop.sql(busy, shop.name), "the follower to be stuck")
    second.send_signal(signal.SIGTERM)
    assert (finish(second).code, backlog(shop) >= 1) == (0, True)


def test_a_lasting_refusal_is_logged_once_and_loses_nothing(shop, server):
    shop.use(server)
    install(shop, "--evict", "user:{id}")
    shop.url = limited_url(server)
    shop.redis.execute_command("ACL", "SETUSER", "few", "~*", "&*", "+@all", "-unlink")
    cache(shop, "user:7")
    shop.sql("DELETE FROM users WHERE id = 7")
    process = launch(shop)
    wait_until(lambda: sum(each["count"] for each in shop.redis.acl_log()) > 2, "retries", 90)
    shop.redis.execute_command("ACL", "SETUSER", "few", "+unlink")
    wait_until(lambda: not cached(shop), "the eviction", 90)
    process.send_signal(signal.SIGINT)
    result = finish(process)
    assert (result.code, result.err.count("grant +unlink")) == (130, 1)


def test_a_follower_that_may_not_publish_still_evicts_and_warns_once(shop, server):
    shop.use(server)
    install(shop, "--evict", "user:{id}")
    shop.url = limited_url(server)
    shop.redis.execute_command("ACL", "SETUSER", "few", "~*", "&*", "+@all", "-publish")
    process = launch(shop)
    for id in (500, 501):
        await_eviction(shop, id)
    process.terminate()
    assert finish(process).err.count("Evictions are not announced") == 1


def test_a_wrong_start_is_an_error(shop):
    assert "follow install" in shop.run("follow", "run").err
    install(shop)
    assert shop.run("follow", "run", "--metrics", "nine").code == 2
    shop.url = f"redis://127.0.0.1:{free_port()}"
    assert shop.run("follow", "run").code == 3


def test_the_listed_grants_are_enough(shop, server):
    shop.use(server)
    owner, shop.url = limited_dsn(shop, "follow install"), limited_url(server, "follow install")
    install(shop, "--bloom", "users", "--evict", "user:{id}", "--evict", "feed:{id}:*", dsn=owner)
    limited_url(server, "follow run")
    process = launch(shop, dsn=limited_dsn(shop, "follow run"))
    cache(shop, "feed:500:1")
    await_eviction(shop, 500)
    wait_until(lambda: shop.health().keeper == "follower" and not cached(shop), "the follower")
    process.terminate()
    assert "ERROR" not in finish(process).err
    reader = limited_dsn(shop, "follow status")
    limited_url(server, "follow status")
    assert "no follower is running" in shop.json("follow", "status", code=1, dsn=reader)["problems"]
    limited_url(server, "bloom build")
    shop.build(dsn=limited_dsn(shop, "bloom build of a followed table"))
    assert shop.health().followed
    limited_url(server, "follow install")
    removed = shop.json("follow", "uninstall", "--table", "users", *PATIENT, dsn=owner)
    assert (removed["redis_problem"], shop.redis.acl_log()) == (None, [])


LEASE_S = 1


@both_sources
def test_the_promise_holds_under_faults(shop, server, monkeypatch):
    """No row older than the lease is ever absent, and no key stays stale."""
    shop.use(server)
    install(shop, "--bloom", "users", "--evict", "user:{id}")
    done, may_write, guard = threading.Event(), threading.Event(), BloomGuard("users")
    may_write.set()
    commits = [(id, time.monotonic()) for id in range(1, 101)]
    app = shop.enter_context(Cache(shop.url, **CALM, breaker_cooldown=0.05, not_found_ttl=0))

    def write(seed):
        rng, ids = random.Random(seed), iter(range(seed * 10**6, (seed + 1) * 10**6))
        with psycopg.connect(shop.dsn) as db:
            while may_write.wait() and not done.wait(0.005):
                new = [next(ids) for _ in range(rng.randint(1, 3))]
                db.execute("INSERT INTO users SELECT unnest(%s::bigint[])", [new])
                hot = rng.randrange(seed, 101, 3)  # its own rows, so that no writer waits
                db.execute("UPDATE users SET plan = %s WHERE id = %s", [str(rng.random()), hot])
                if rng.random() < 0.01:
                    done.wait(1.5 * LEASE_S)
                if rng.random() < 0.2:
                    db.rollback()
                else:
                    db.commit()
                    commits.extend((id, time.monotonic()) for id in new)

    def plan_of(db, id):
        query = "SELECT plan FROM users WHERE id = %s"
        return app.get_or_load(f"user:{id}", lambda: db.execute(query, [id]).fetchone()[0], 3600)

    def passing(ids):
        # Keys of this thread's own, or it could share another's load and never see its loader run.
        passed, id_of = [], {f"probe:{threading.get_ident()}:{id}": id for id in ids}
        app.get_or_load_many(
            id_of,
            lambda keys: passed.extend(keys) or {},
            60,
            guard=lambda key: guard.id(id_of[key]),
        )
        return {id_of[key] for key in passed}

    def read():
        rng, checked = random.Random(0), 0
        with psycopg.connect(shop.dsn, autocommit=True) as db:
            while not done.wait(0.01):
                limit = time.monotonic() - LEASE_S
                old = [id for id, at in list(commits) if at < limit]
                ids = {*old[-30:], *rng.sample(old, min(len(old), 30))}
                assert passing(ids) == ids
                checked += len(ids)
                plan_of(db, rng.randint(1, 100))
        return checked

    def follow():
        return launch(shop, "--lease", LEASE_S, stderr=subprocess.DEVNULL)

    def await_writes():
        count = len(commits)
        wait_until(lambda: len(commits) > count + 30, "writes", 90)

    def await_trust(after):
        """The filter vouches for rows committed since the fault, and turns strangers away."""
        await_writes()
        ids, written = {id for id, _ in list(commits)}, time.monotonic()
        wait_until(
            lambda: time.monotonic() > written + LEASE_S and not passing([-1]), f"trust {after}", 90
        )
        may_write.clear()  # or a slow check would add rows, and make the next one slower
        assert passing(ids) == ids
        may_write.set()

    def kill_the_follower():
        followers[-1].kill()
        followers.append(follow())

    def restart_redis():
        shop.redis.save()
        await_trust("after the dump")
        server.kill()
        server.start()
        shop.redis = server.client()

    def rebuild():
        assert shop.build("--capacity", rng.randrange(50_000, 90_000))["rows"] > 100

    after_the_scan(monkeypatch, await_writes)
    followers, rng = [follow()], random.Random(7)
    workers = [start(read), *(start(write, seed) for seed in (1, 2, 3))]
    try:
        await_trust("at first")
        faults = [kill_the_follower, restart_redis, rebuild, rebuild] * 2
        rng.shuffle(faults)
        for fault in faults:
            fault()
            await_trust(f"after {fault.__name__}")
    finally:
        done.set()
        may_write.set()
    checked, *_ = [worker.result(60) for worker in workers]
    assert checked > 1000
    waiting = "SELECT id FROM cachectl.outbox UNION ALL SELECT id FROM cachectl.sweeps"
    wait_until(lambda: not shop.sql(waiting), "the follower to finish", 90)
    assert shop.json("bloom", "verify", "users")["missing"] == 0
    assert shop.redis.keys("user:*")
    plans = shop.sql("SELECT plan FROM users WHERE id <= 100 ORDER BY id")
    wait_until(lambda: [plan_of(shop.db, id) for id in range(1, 101)] == plans, "fresh values")
