"""Passwords that expire, and services that can no longer log in or make progress."""

import asyncio
import base64
import json
import logging
import shlex
import subprocess
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.client import AsyncCache, Cache, CacheUsageError, RedisUnavailable, SetupError
from cachectl.errors import CannotFinish
from cachectl.follow.applier import FollowOptions
from cachectl.follow.service import Service
from cachectl.protocol import tokens
from cachectl.protocol.address import Endpoint, parse_url
from cachectl.protocol.faults import ConnectionFault, LoginFault
from cachectl.sandbox.processes import HOST, wait_until
from cachectl.servers import patience, postgres
from cachectl.servers.link import Link
from cachectl.servers.topology import connect
from tests.bloom.support import blocks
from tests.client.support import CALM, OnALoop, never
from tests.follow.support import install
from tests.managed.stand_in import Issuer, StandIn, Ways
from tests.support import fill, finish, numbered, spawn

both_caches = pytest.mark.parametrize("build", [Cache, OnALoop])


@pytest.fixture
def service(server):
    with StandIn(server, issuer=Issuer()) as made:
        yield made


@pytest.fixture
def often(monkeypatch):
    """Logins are renewed as they would be in hours."""
    monkeypatch.setattr(tokens, "renew_after_s", lambda _: 0.2)


def printing(service, ending="\n"):
    """A command that prints a token, and leaves a line in `runs` each time."""
    Path("token").write_text(service.issuer() + ending, newline="")
    return "sh -c 'echo >> runs; cat token'"


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_the_command_runs_for_each_login(service, cachectl, ending):
    fill(service.client(), numbered("a:%d", 50), ex=900)
    login = ("-u", service.url, "--password-command", printing(service, ending))
    result = cachectl("audit", *login, "--format", "json")
    assert result.json["keyspace"]["keys"] == 50
    assert Path("runs").read_text().count("\n") == len(service.logins) > 1
    assert "secret" not in result.words
    assert "cat token" not in result.words


def test_child_processes_run_it_too(service, cachectl, monkeypatch):
    monkeypatch.setenv("CACHECTL_PASSWORD_COMMAND", printing(service))
    monkeypatch.setenv("REDISCLI_AUTH", "of another server")
    rates = cachectl("hitrate", "-u", service.url, "--duration", 0.1, "-y", "--format", "json")
    assert rates.json["method"] == "exact"
    load = ("--scenario", "cold", "--strategy", "full", "--processes", 1, "--format", "json")
    assert cachectl("stampede-test", "-u", service.url, *load).json["runs"][0]["origin_calls"] == 1


def test_a_sentinel_that_asks_gets_the_token_too(sandbox, cachectl):
    url = sandbox.sentinel(password="pw", own_password="pw").url.replace(":pw@", "")
    assert cachectl("audit", "-u", url, "--password-command", "echo pw").code == 0


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        ("", 2, "is empty"),
        ("echo 'secret", 2, "quote that is not closed"),
        ("echo secret | tr a b", 2, "with no shell"),
        ("secret-program", 3, "cannot run the password command: No such file"),
        ("true", 3, "gave nothing"),
        ("printf 'secret\\nsecret'", 3, "more than one line"),
        ("sh -c 'echo secret; echo secret is stale >&2; exit 4'", 3, "with 4: *** is stale"),
        (f"sh -c 'echo bad secret{'x' * 40} >&2; exit 1'", 3, "exited with 1: bad ***"),
        ("echo secret", 3, "rejected the user name or password"),
        ("echo $(touch secret)", 3, "rejected the user name or password"),
    ],
)
def test_a_bad_command(service, cachectl, command, code, said):
    result = cachectl("audit", "-u", service.url, "--password-command", command)
    assert (result.code, said in result.words, "secret" in result.words) == (code, True, False)
    assert not Path("secret").exists()


def test_a_config_file_cannot_name_a_command(service, cachectl):
    for line in ('password_command = "touch ran"', f'url = "{service.url}?password_command=ls"'):
        Path("cachectl.toml").write_text(line)
        assert cachectl("audit").code == 2
    assert not Path("ran").exists()


def test_a_login_stands_for_a_third_of_what_its_token_has_left():
    def jwt(life_s):
        claims = json.dumps({"exp": time.time() + life_s}).encode()
        return f"a.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.c"

    signed_at = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() - 600))
    aws = f"cache/?Action=connect&X-Amz-Date={signed_at}&X-Amz-Expires=900"
    for token, most_s in ((jwt(300), 100), (aws, 100), (jwt(9000), 300), ("ya29.opaque", 300)):
        assert 0.7 * most_s < tokens.renew_after_s(token) <= most_s


@given(st.text() | st.binary().map(lambda raw: f"a.{base64.urlsafe_b64encode(raw).decode()}.c"))
def test_any_token_is_renewed_in_time(token):
    assert 0 < tokens.renew_after_s(token) <= 300


def test_a_link_logs_in_again_and_an_idle_one_connects_again(service):
    address = replace(parse_url(service.url), password=service.issuer)
    link = Link(Endpoint(HOST, service.port), address, 30)
    link.attempt("READONLY")
    link._renew_at = 0
    assert link.call("PING") == b"PONG"
    assert service.logins == ["first", "again"]
    service.cut()  # as the server does to a login that has run out
    link._renew_at = link._lapses_at = 0
    assert link.call("PING") == b"PONG"
    assert (service.logins[-1], service.sent["readonly"]) == ("first", 2)
    link.close()


@both_caches
def test_the_library_renews_every_connection(service, often, build):
    cache = build(service.url, password=service.issuer, **CALM)
    assert cache.get_or_load("a:1", lambda: 1, 60) == 1
    wait_until(lambda: "again" in service.logins and service.sent["subscribe"] > 4, "new logins")
    wait_until(lambda: cache.stats().bus_connected, "the bus")
    service.issuer.ends_at.clear()
    service.cut()
    wait_until(lambda: cache.invalidate("a:2"), "an eviction")
    assert cache.get_or_load("a:1", never, 60) == 1
    cache.close()


@both_caches
def test_a_login_outlasts_a_failing_source(service, often, caplog, build):
    asked, given = [], [service.issuer()]

    def token():
        asked.append(1)
        if not given:
            raise OSError("secret")
        return given[0]

    quiet = {"bus": False, "local_ttl": 0, "publish_interval": 0, "health_check_interval": 0}
    cache = build(service.url, password=token, max_connections=1, **quiet, **CALM)
    cache.get_or_load("a:1", lambda: 1, 60)
    given.clear()
    before = len(asked)
    wait_until(lambda: len(asked) > before, "a renewal")
    assert cache.get_or_load("a:1", never, 60) == 1
    service.cut()
    with caplog.at_level(logging.DEBUG):
        wait_until(lambda: cache.get_or_load("a:1", lambda: 2, 60) == 2, "a read without Redis")
    assert "the password function raised OSError" in cache.stats().setup_fault
    assert "secret" not in caplog.text
    cache.close()


@both_caches
def test_a_connection_that_is_lost_at_its_renewal_is_replaced(service, often, build):
    asked = []

    def token():
        asked.append(1)
        if len(asked) == 2:
            service.cut()
        return service.issuer()

    quiet = {"bus": False, "local_ttl": 0, "publish_interval": 0, "health_check_interval": 0}
    cache = build(service.url, password=token, max_connections=1, **quiet, **CALM)
    cache.get_or_load("a:1", lambda: 1, 60)
    wait_until(lambda: len(asked) > 1, "a renewal")
    wait_until(lambda: cache.get_or_load("a:1", lambda: 2, 60) == 1, "a hit")
    assert service.logins.count("first") > 1
    cache.close()


def test_what_the_library_takes_for_a_password(service, server):
    async def token():
        return service.issuer()

    asyncio.run(AsyncCache(service.url, password=token, **CALM).check())
    cache = Cache(service.url, password=service.issuer(), **CALM)
    cache.clone().check()
    with pytest.raises(SetupError, match="needs a password"):
        cache.clone(service.url).check()
    with pytest.raises(SetupError, match="gave a bytes, not text"):
        Cache(service.url, password=lambda: b"secret", **CALM).check()
    for where, password in ((service.url, token), (service.url, 7), (server.client(), "pw")):
        with pytest.raises(CacheUsageError, match="password"):
            Cache(where, password=password)


def test_an_outage_of_the_login_service_is_no_wrong_password(server, cachectl):
    with StandIn(server, Ways("auth", "ERR IAM Authentication service is not available.")) as down:
        result = cachectl("audit", "-u", down.url, "--password-command", "echo token")
        with pytest.raises(RedisUnavailable, match="its IAM service is down"):
            Cache(down.url, password=lambda: "token", **CALM).check()
    assert (result.code, "its IAM service is down" in result.err) == (3, True)


def test_djangos_options_take_a_function(service):
    from cachectl.django.options import cache_for

    cache_for(service.url, {"password": service.issuer, "socket_timeout": 20}).check()
    assert service.logins


class Following:
    def __init__(self, shop, connect, give_up_s=300):
        self.errors, self.shop = [], shop
        self.service = Service(shop.dsn, connect, FollowOptions(0.01, 60, 1), give_up_s)
        self.thread = threading.Thread(target=self._run)
        self.thread.start()
        shop.callback(self.thread.join)
        shop.callback(self.service.stop.set)

    def _run(self):
        try:
            self.service.run()
        except CannotFinish as error:
            self.errors.append(f"{error} {error.hint}")

    def evicts(self, id_):
        self.shop.redis.set(f"user:{id_}", "old")
        self.shop.sql("UPDATE users SET plan = plan || 'x' WHERE id = %s", id_)
        wait_until(lambda: not self.shop.redis.exists(f"user:{id_}"), "an eviction")

    def last_words(self):
        wait_until(lambda: self.errors, "the follower to give up")
        return self.errors[0]


def test_a_follower_renews_its_logins(shop, often):
    install(shop)
    service = shop.enter_context(StandIn(shop.server, issuer=Issuer()))
    address = replace(parse_url(service.url), password=service.issuer)
    following = Following(shop, lambda: connect(address, 30))
    wait_until(lambda: service.sent["subscribe"] > 3, "new subscriptions")
    following.evicts(1)
    assert following.service.metrics.errors._value.get() == 0
    service.issuer.ends_at.clear()
    service.cut()
    following.evicts(2)


def test_a_follower_with_no_way_to_renew_exits(shop, monkeypatch):
    monkeypatch.setattr(patience, "_FOR_A_LOGIN_S", 0.2)
    install(shop)
    service = shop.enter_context(StandIn(shop.server, issuer=Issuer()))
    address = replace(parse_url(service.url), password=service.issuer())
    following = Following(shop, lambda: connect(address, 30))
    following.evicts(1)
    service.issuer.ends_at.clear()
    service.cut()
    assert "rejected the user name or password" in following.last_words()
    assert "--password-command" in following.last_words()


def test_a_follower_that_sticks_at_a_batch_exits(shop):
    install(shop, "--evict", "user:{id}")
    shop.sql("UPDATE users SET plan = 'paid'")
    shop.url = shop.enter_context(StandIn(shop.server, Ways("unlink"))).url
    result = finish(spawn(*shop.arguments("follow", "run", "--give-up-after", "0.3s")))
    assert result.code == 3
    assert "with no progress" in result.err.splitlines()[-2]
    assert "has no UNLINK" in result.err.splitlines()[-2]
    assert shop.sql("SELECT count(*) FROM cachectl.outbox WHERE table_id <> ''")[0] > 0


def test_an_exporter_that_keeps_failing_exits(service):
    login = ("-u", service.url, "--password-command", printing(service))
    process = spawn("audit", *login, "--serve", 0, "--every", "0.1s", "--give-up-after", "0.3s")
    try:
        wait_until(lambda: service.sent["dbsize"] > 4, "several audits")
        service.issuer.ends_at.clear()
        result = finish(process)
    finally:
        process.kill()
    assert result.code == 3
    assert "with no progress" in result.err
    assert "secret" not in result.err


def test_patience(monkeypatch):
    clock = [1.0]
    monkeypatch.setattr(patience, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    waiting = patience.Patience(300)

    def fails(after_s, kind):
        clock[0] += after_s
        waiting.failed(kind("why"))

    fails(0, ConnectionFault)
    fails(299, ConnectionFault)
    waiting.progressed()
    fails(200, ConnectionFault)
    fails(200, LoginFault)
    fails(9, LoginFault)
    with pytest.raises(CannotFinish, match="no progress: why"):
        fails(1, LoginFault)


def test_the_documented_password_file_gives_postgres_each_new_token(sandbox, monkeypatch):
    server = sandbox.postgres()
    admin, role = postgres.open_connection(server.dsn), postgres.without_password(server.dsn)
    script = next(each for each in blocks("managed.md", "sh") if "PGPASSFILE" in each)
    monkeypatch.setenv("PGPASSFILE", str(Path("pgpass").absolute()))
    for token in ("db:5432/?Action=connect&X=a%2F1", "db:5432/?Action=connect&X=a%2F2"):
        admin.execute(f"ALTER ROLE postgres PASSWORD '{token}'")
        with pytest.raises(LoginFault):
            postgres.open_connection(role)
        getting = f"get-token() {{ echo {shlex.quote(token)}; }}\n"
        subprocess.run(["bash", "-c", getting + script], check=True)
        postgres.open_connection(role).close()
    admin.close()
