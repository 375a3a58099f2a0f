import contextlib
import itertools
import queue
import time

import pytest
import sqlalchemy

from cachectl.client import Cache
from cachectl.sandbox.processes import free_port, wait_until
from cachectl.stampede.http.statistics import database_counter
from cachectl.stampede.schedule import FIRST_ABSENT
from tests.bloom.conftest import filter_server, shop
from tests.bloom.support import Shop
from tests.grants import limited_dsn, limited_url
from tests.support import children, is_running, spawn
from tests.traffic.load import Load
from tests.web import caching, nginx, serving

__all__ = ["filter_server", "shop"]
SMALL = ("--processes", 2, "--concurrency", 10)


@pytest.fixture
def probe(cachectl):
    def run(url, *options, format="json"):
        return cachectl("stampede-test", "--http", url, *SMALL, "-y", "--format", format, *options)

    return run


@pytest.fixture(scope="session")
def counting_postgres(shared_sandbox):
    return shared_sandbox.postgres("shared_preload_libraries = 'pg_stat_statements'")


@pytest.fixture
def counted(counting_postgres, server, cachectl):
    with Shop(counting_postgres, server, cachectl) as made:
        made.sql("CREATE EXTENSION pg_stat_statements")
        yield made


@contextlib.contextmanager
def service(shop, *, library=False, ttl=60, pooled=True):
    """Serves /users/ID from a slow query, and lists the ids that it asked for in `loads`."""
    pool = queue.SimpleQueue()
    for _ in range(20 * pooled):
        pool.put(shop.session())

    def load(id):
        site.loads.append(id)
        db = pool.get() if pooled else shop.session()
        with db.transaction():
            query = "SELECT (SELECT plan FROM users WHERE id = %s), pg_sleep(0.3)"
            (plan, _), *_ = db.execute(query, [id])
        pool.put(db) if pooled else db.close()
        return plan

    def page(request):
        key = f"user:{(id := int(request.path.rpartition('/')[2]))}"
        if library:
            plan = cache.get_or_load(key, lambda: load(id), ttl)
        elif not (plan := shop.redis.get(key)) and (plan := load(id)):
            shop.redis.set(key, plan, px=int(ttl * 1000), nx=True)
        shop.redis.set("session:a1", 1, ex=60)
        return 200 if plan else 404, {}, b"page"

    with Cache(shop.url, redis_timeout=5) as cache, serving(page) as site:
        site.loads, site.users = [], site.url + "/users/{id}"
        yield site


@pytest.mark.parametrize("library", [False, True])
def test_a_cold_key_with_and_without_the_library(counted, probe, library):
    servers = ("-u", counted.url, "--dsn", counted.dsn)
    with service(counted, library=library) as site:
        cold = (site.users, "--scenario", "cold", "--evict", "user:{id}", "--id", 7)
        for _ in range(2):  # the second finds it cached
            site.loads.clear()
            done = probe(*cold, *servers, "--max-origin-calls", 1)
            (run,) = done.json["runs"]
            assert (run["origin_calls"], run["fills"]) == (len(site.loads),) * 2
            assert (done.code, len(site.loads) == 1) == (int(not library), library)
    assert (run["origin_calls_from"], run["statuses"]) == ("pg_stat_statements", {"200": 20})
    assert {path for path, _ in site.requests} == {"/users/7"}


@pytest.mark.parametrize("library", [False, True])
def test_an_expiry_and_absent_ids(counted, probe, library):
    scenarios = ("--scenario", "expiry", "--scenario", "penetration", "--duration", 1.5)
    with service(counted, library=library, ttl=0.5) as site:
        done = probe(site.users, *scenarios, "--rate", 40, "--dsn", counted.dsn)
    expiry, penetration = done.json["runs"]
    absent = [id for id in site.loads if id >= FIRST_ABSENT]
    assert (expiry["origin_calls"], penetration["origin_calls"]) == (
        site.loads.count(1),
        len(absent),
    )
    assert (expiry["origin_calls"] <= 6) == (len(absent) < penetration["requests"]) == library
    assert (done.code, penetration["errors"], list(penetration["statuses"])) == (0, 0, ["404"])


@pytest.mark.parametrize("lock", ["off", "on"])
def test_nginx_with_and_without_its_lock(counted, probe, sandbox, tmp_path, lock):
    with service(counted) as site:
        front = caching(site.url, f"proxy_cache_valid 1m; proxy_cache_lock {lock};")
        done = probe(nginx(sandbox, tmp_path, front) + "/users/1", "--dsn", counted.dsn)
    (run,) = done.json["runs"]
    assert (run["origin_calls"], run["origin_calls"] == 1) == (len(site.requests), lock == "on")


@pytest.mark.parametrize("pooled", [False, True])
def test_a_postgres_without_the_extension(shop, probe, pooled):
    shop.db.close()
    with service(shop, pooled=pooled) as site:
        (run,) = probe(site.url + "/users/1", "--dsn", shop.dsn).json["runs"]
        holds_back = pooled and shop.session().info.server_version < 150000
    assert run["origin_calls"] == (None if holds_back else len(site.loads))
    assert len(site.loads) > 1


def test_other_traffics_stores_are_not_the_pages_fills(server, probe):
    client, ids = server.client(), itertools.count(2)
    with (
        serving(lambda _: (200, {}, b"page")) as site,
        Load(lambda: client.set(f"user:{next(ids)}", 1, ex=60), pause_s=0.005),
    ):
        cold = (site.url + "/users/{id}", "--scenario", "cold", "-u", server.url)
        (named,) = probe(*cold, "--evict", "user:{id}").json["runs"]
        unnamed = probe(*cold, "--max-origin-calls", 1000)
    assert (named["fills"], named["origin_calls"]) == (0, None)
    (run,) = unnamed.json["runs"]
    assert (unnamed.code, run["fills"], "other traffic" in str(run["notes"])) == (1, None, True)


def test_what_cannot_be_counted_is_null(counted, probe, server, sandbox):
    with service(counted) as site:
        cold = (site.users, "--scenario", "cold")
        (run,) = probe(*cold).json["runs"]
        assert [run[name] for name in ("origin_calls", "fills", "stale_reads")] == [None] * 3
        assert "--dsn" in probe(*cold, "--max-origin-calls", 1).err
        elsewhere = probe(*cold, "-u", sandbox.redis().url, "--max-origin-calls", 1)
        assert (elsewhere.code, elsewhere.json["runs"][0]["origin_calls"]) == (1, None)
        wrong = probe(*cold, "-u", server.url, "--evict", "usr:1", "--max-p99", "1m")
        assert "usr:1 was not in Redis before or after" in wrong.json["failures"][0]
        absent = probe(site.users, "--scenario", "penetration", "--duration", 0.2, "-u", server.url)
        assert absent.json["runs"][0]["origin_calls"] is None
        assert "not known" in probe(*cold, format="text").words


def test_a_run_that_tested_nothing_passes_no_gate(counted, probe, counting_postgres):
    with service(counted) as site:
        url, gate = site.url + "/users/1", ("--max-origin-calls", 1)
        wrong = ("--dsn", counting_postgres.dsn, "-u", counted.url)
        elsewhere = probe(url, *wrong, *gate)
        assert (elsewhere.code, elsewhere.json["runs"][0]["origin_calls"]) == (1, len(site.loads))
        warm = probe(url, "--dsn", counted.dsn, *gate)
        assert "was not cold" in warm.json["failures"][0]
        assert probe(url, "--dsn", counted.dsn, "--max-origin-calls", 0).code == 0
        assert (
            probe(url, "-u", counted.url, "--scenario", "expiry", "--duration", 0.2, *gate).code
            == 1
        )


def test_what_a_driver_sends_is_no_origin_call(counted):
    with database_counter(counted.dsn) as counter:
        counter.begin()
        with sqlalchemy.create_engine("postgresql+psycopg://", creator=counted.session).connect():
            for text in ("/* app */ BEGIN", "SELECT 1 AS ok /* ping */", "COMMIT"):
                counted.db.execute(text)
            counted.db.execute("SELECT set_config('a.b', 'c', true), (SELECT count(*) FROM users)")
        assert counter.end().calls == 1


def test_the_listed_grants_are_enough(counted, probe, server):
    with service(counted) as site:
        url, row = site.url + "/users/1", "stampede-test --http"
        by_redis = probe(url, "-u", limited_url(server, row), "--evict", "user:1").json["runs"][0]
        assert (by_redis["origin_calls"], by_redis["origin_calls_from"]) == (
            len(site.loads),
            "redis",
        )
        (run,) = probe(url, "--dsn", limited_dsn(counted, row)).json["runs"]
    assert (run["origin_calls"], run["origin_calls_from"]) == (0, "pg_stat_statements")
    assert server.client().acl_log() == []


def test_it_asks_first(cachectl, server):
    server.client().set("user:1", 1)
    with serving(lambda _: (200, {}, b"")) as site:
        words = ("--http", site.url + "/?key=s3cret", "-H", "Cookie: s3cret", "-u", server.url)
        done = cachectl("stampede-test", *words, "--evict", "user:1", "--ttl", "1m")
    assert (done.code, site.requests, server.client().exists("user:1")) == (2, [], 1)
    assert ("Delete user:1" in done.words, "s3cret" in done.words) == (True, False)


@pytest.mark.parametrize("status", [503, 302, 404])
def test_it_stops_when_errors_mount(probe, status):
    scenarios = ("--scenario", "expiry", "--scenario", "penetration", "--duration", 60)
    with serving(lambda _: (status, {"Location": "/elsewhere"}, b"")) as site:
        done = probe(site.url + "/{id}", *scenarios)
        assert (done.code, len(done.json["runs"]), done.json["passed"]) == (3, 1, False)
        assert {path for path, _ in site.requests} == {"/1"}
        assert 20 <= len(site.requests) == done.json["runs"][0]["errors"] < 60
        assert probe(site.url, "--ok-status", status).code == 0


def test_a_service_that_hangs_or_is_not_there(probe):
    with serving(lambda _: time.sleep(2)) as site:
        hung = probe(site.url, "--scenario", "expiry", "--duration", 60, "--http-timeout", 0.2)
    assert (hung.code, "no answer in time" in hung.err) == (3, True)
    assert "refused" in probe(f"http://127.0.0.1:{free_port()}", "--concurrency", 1).err


def test_it_says_when_it_fell_behind(probe, sandbox, tmp_path):
    url = nginx(sandbox, tmp_path, "return 200;")
    done = probe(url, "--scenario", "expiry", "--rate", "200k", "--duration", 0.05, format="text")
    assert "fell behind" in done.words


def test_the_load_ends_with_a_killed_command():
    with serving(lambda _: (200, {}, b"")) as site:
        process = spawn("stampede-test", "--http", site.url, *SMALL, "--ttl", 60, "-y")
        wait_until(lambda: len(site.requests) > 30, "the load")
        workers = children(process)
        process.kill()
        process.communicate()
        wait_until(lambda: not any(map(is_running, workers)), "the workers to end")
    assert len(workers) == 2


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--scenario", "race"], "no scenario race"),
        (["--scenario", "penetration"], "needs {id}"),
        (["--strategy", "full"], "does not go with --http"),
        (["--evict", "user:*"], "not a pattern"),
        (["--evict", "a", "--scenario", "expiry"], "goes with the scenario cold"),
    ],
)
def test_wrong_options(probe, cachectl, words, said):
    with serving(lambda _: (200, {}, b"")) as site:
        done = probe(site.url, *words)
    assert (done.code, said in done.err, site.requests) == (2, True, [])
    assert "needs --http" in cachectl("stampede-test", "--sandbox", "--evict", "a").err
