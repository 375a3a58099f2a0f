"""The command and both caches reach the same servers by the same URL, or all say why not."""

import asyncio
import logging
from dataclasses import dataclass

import pytest
from prometheus_client import CollectorRegistry

from cachectl.client import AsyncCache, Cache, CacheUsageError, RedisUnavailable, SetupError
from cachectl.sandbox.processes import HOST, free_port, wait_until
from cachectl.sandbox.proxy import FaultProxy
from tests.client.support import CALM, OnALoop, never
from tests.support import finish, numbered, spawn

pytestmark = pytest.mark.xdist_group("connecting")
KEYS = numbered("row:%d", 30)  # enough for every shard
both_caches = pytest.mark.parametrize("build", [Cache, OnALoop])


def trusted(url, box):
    return f"{url}?ssl_ca_certs={box.certificates.ca}"


def acl_user(box, *rules):
    server = box.redis(password="hunter2")
    server.client().execute_command("ACL", "SETUSER", "shop", "on", ">pw", "resetchannels", *rules)
    return f"redis://shop:pw@{HOST}:{server.port}/0"


def by_address(box):
    return trusted(box.redis(tls=True).url, box).replace("localhost", HOST)


WORKING = {
    "standalone": lambda box: box.redis().url[:-1] + "3",
    "unix socket": lambda box: f"unix://{box.redis().socket_path}?db=2",
    "ACL user": lambda box: acl_user(box, "~*", "&*", "+@all"),
    "a password that is not needed": lambda box: box.redis().url.replace("//", "//:hunter2@"),
    "TLS": lambda box: trusted(box.redis(tls=True, password="pw").url, box),
    "TLS by address, with a name": lambda box: by_address(box) + "&sni=localhost",
    "TLS by address, unchecked": lambda box: by_address(box) + "&ssl_check_hostname=false",
    "TLS with a client certificate": lambda box: (
        trusted(box.redis("tls-auth-clients yes", tls=True).url, box)
        + f"&ssl_certfile={box.certificates.cert}&ssl_keyfile={box.certificates.key}"
    ),
    "Sentinel with no password": lambda box: box.sentinel(password="pw").url,
    "Sentinel with the same": lambda box: box.sentinel(password="pw", own_password="pw").url,
    "Sentinel with its own": lambda box: (
        box.sentinel(password="pw", own_password="own").url + "?sentinel_password=own"
    ),
    "TLS Sentinel": lambda box: trusted(box.sentinel(tls=True).url, box),
    "cluster": lambda box: box.cluster(shards=2).url,
    "TLS cluster": lambda box: trusted(box.cluster(shards=2, password="pw", tls=True).url, box),
}
# The URL, and what both must say.
BROKEN = {
    "wrong password": (
        lambda box: box.redis(password="right").url.replace("right", "hunter2"),
        "rejected the user name or password",
    ),
    "no password": (
        lambda box: box.redis(password="hunter2").url.replace(":hunter2@", ""),
        "needs a password",
    ),
    "unknown authority": (lambda box: box.redis(tls=True).url, "cannot verify the certificate"),
    "wrong name": (by_address, "mismatch"),
    "missing file": (lambda box: box.redis(tls=True).url + "?ssl_ca_certs=/none", "no file /none"),
    "no such database": (lambda box: box.redis().url[:-1] + "99", "database"),
    "Sentinel's password": (
        lambda box: box.sentinel(password="hunter2", own_password="own").url,
        "rejected the user name or password",
    ),
    "no such service": (
        lambda box: box.sentinel().url.replace("/cache/", "/other/"),
        "no service 'other'",
    ),
    "a denied command": (lambda box: acl_user(box, "~*", "&*", "+@all", "-pttl"), "grant +pttl"),
}


def check(cache):
    return cache.check() if isinstance(cache, Cache) else asyncio.run(cache.inner.check())


def read_all(cache, loader=lambda missing: dict.fromkeys(missing, "é")):
    assert cache.get_or_load_many(KEYS, loader, 900) == dict.fromkeys(KEYS, "é")


@pytest.mark.parametrize("case", WORKING)
def test_the_command_and_both_caches_connect(sandbox, cachectl, caplog, case):
    url = WORKING[case](sandbox)
    for build in (Cache, OnALoop):
        cache = build(url, local_ttl=0, **CALM)
        check(cache)
        assert cache.invalidate(*KEYS)
        read_all(cache)
        read_all(cache, never)
        wait_until(lambda cache=cache: cache.stats().bus_connected, "the bus")
        stats = cache.stats()
        cache.close()
        assert (stats.total.redis_errors, stats.setup_fault) == (0, None)
    assert not caplog.records
    audit = cachectl("audit", "-u", url, "--format", "json").json
    assert [(f["pattern"], f["keys"]) for f in audit["keyspace"]["families"]] == [("row:*", 30)]
    changed = cachectl("rejitter", "row:*", "--window", "1h", "-y", "-u", url, "--format", "json")
    assert changed.json["changed"] == len(KEYS)


@pytest.mark.parametrize("case", BROKEN)
def test_a_fault_in_the_set_up_is_loud(sandbox, cachectl, caplog, case):
    make_url, cause = BROKEN[case]
    url = make_url(sandbox)
    for build in (Cache, OnALoop):
        cache, registry = build(url, **CALM), CollectorRegistry()
        with pytest.raises(SetupError, match=cause.replace("+", r"\+")):
            check(cache)
        caplog.clear()
        read_all(cache)
        registry.register(getattr(cache, "inner", cache).collector())
        assert cause in cache.stats().setup_fault
        assert registry.get_sample_value("cachectl_client_setup_fault") == 1
        cache.close()
        assert any(cause in r.message for r in caplog.records if r.levelno == logging.ERROR)
        assert "hunter2" not in caplog.text
    result = cachectl("rejitter", "row:*", "-y", "-u", url)
    assert (result.code in (2, 3), cause in result.err) == (True, True), result.err


@both_caches
def test_an_outage_is_no_fault_in_the_set_up(build, caplog):
    cache = build(f"redis://{HOST}:{free_port()}")
    with pytest.raises(RedisUnavailable, match="cannot connect"):
        check(cache)
    read_all(cache)
    assert cache.stats().setup_fault is None
    cache.close()
    assert logging.ERROR not in [record.levelno for record in caplog.records]


@both_caches
def test_a_mended_password_clears_the_fault(sandbox, build):
    server = sandbox.redis(password="old")
    cache = build(server.url.replace("old", "new"), **CALM)
    read_all(cache)
    assert cache.stats().setup_fault
    server.client().config_set("requirepass", "new")
    wait_until(lambda: read_all(cache) or not cache.stats().setup_fault, "the fault to clear")
    cache.close()


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("~cachectl:* &* +@all", "denies a key"),
        ("~* +@all", "denies the bus"),
        ("~* &* +@all -time", "the ACL denies"),
        ("~* &* +@all -del", r"grant \+del"),
        ("~* &* +@all -zadd", "the ACL denies"),
    ],
)
def test_the_check_finds_each_missing_grant_and_leaves_nothing(sandbox, rules, cause):
    url = acl_user(sandbox, *rules.split())
    cache = Cache(url, **CALM)
    cache.cached("user:{id}", ttl=60)(lambda id: id)
    with pytest.raises(SetupError, match=cause):
        cache.check()


def test_the_check_leaves_nothing_and_refuses_a_replica(sandbox, server):
    client = server.client()
    Cache(server.url, **CALM).check()
    assert client.keys() == []
    wait_until(lambda: len(client.client_list()) == 1, "its connections to close")
    with pytest.raises(SetupError, match="leads to a replica"):
        Cache(sandbox.replica(server).url, **CALM).check()


@pytest.mark.parametrize("kind", ["Cache", "AsyncCache"])
def test_checklist_fails_for_an_app_with_a_wrong_password(sandbox, tmp_path, kind):
    server = sandbox.redis(password="right")
    wrong = server.url.replace("right", "hunter2")
    (tmp_path / "app.py").write_text(f"from cachectl.client import *\ncache = {kind}({wrong!r})")
    words = ("checklist", "-u", server.url, "--app", "app:cache", "--gate", "graceful-failure")
    result = finish(spawn(*words))
    assert (result.code, "rejected the user name or password" in result.words) == (1, True)
    assert "hunter2" not in result.words


def test_checklist_fails_for_a_running_client_that_an_acl_denies(sandbox, cachectl):
    url = acl_user(sandbox, "~*", "+@all")
    with Cache(url, publish_interval=0.05, **CALM) as cache:
        read_all(cache)
        words = ("checklist", "-u", url, "--gate", "graceful-failure")
        wait_until(lambda: "the ACL denies the bus" in cachectl(*words).words, "a report")
        assert cachectl(*words).code == 1


@dataclass
class Endpoint:
    """One address that a provider moves to the new primary, leaving old connections alone."""

    proxy: FaultProxy
    servers: list

    def fail_over(self):
        old, new = self.servers
        old.client().execute_command("FAILOVER")
        wait_until(lambda: new.client().info()["role"] == "master", "the failover")
        wait_until(lambda: old.client().info().get("master_link_status") == "up", "the old primary")
        self.proxy.upstream, self.servers = (HOST, new.port), [new, old]


def test_a_failover_behind_one_address(sandbox, server, cachectl):
    with FaultProxy((HOST, server.port)) as proxy:
        endpoint = Endpoint(proxy, [server, sandbox.replica(server)])
        url = f"redis://{HOST}:{proxy.port}"
        for build in (Cache, OnALoop):
            cache = build(url, publish_interval=0, **CALM)
            read_all(cache)
            endpoint.fail_over()
            primary = endpoint.servers[0].client()
            assert all(cache.invalidate(key) for key in KEYS)
            assert primary.dbsize() == 0
            wait_until(primary.pubsub_channels, "the bus to move")
            read_all(cache)
            assert (primary.dbsize(), cache.stats().total.redis_errors) == (len(KEYS), 0)
            cache.close()
        words = ("rejitter", "row:*", "--window", "1h", "-y", "-u", url, "--format", "json")
        assert cachectl(*words).json["changed"] == len(KEYS)


def test_a_urls_options_are_obeyed(server, cachectl):
    query = "?client_name=shop&socket_timeout=7&max_connections=3&health_check_interval=0"
    with Cache(server.url + query, max_connections=4) as cache:
        read_all(cache)
        assert {each["name"] for each in server.client().client_list()} == {"shop", ""}
    settings = cache.clone(beta=2).settings
    assert (settings.redis_timeout, settings.max_connections) == (7, 4)
    assert settings.health_check_interval == 0
    server.freeze()
    assert "within 0.2 s" in cachectl("audit", "-u", server.url + "?socket_timeout=0.2").err


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("socket_timout=1", "Did you mean 'socket_timeout'"),
        ("ssl_cert_reqs=none", "starts with rediss"),
        ("sentinel_password=hunter2", "starts with redis+sentinel"),
        ("protocol=3", "this value of 'protocol'"),
        ("retry_on_timeout=true", "this value of"),
        ("socket_timeout=nan", "this value of"),
        ("db=1&db=2", "twice"),
        ("hunter2=@x", "an option"),
    ],
)
def test_or_else_refused_by_all_alike(server, cachectl, query, message):
    url = f"{server.url}?{query}"
    result = cachectl("audit", "-u", url)
    assert (result.code, message in result.err, "hunter2" in result.err) == (2, True, False)
    for build in (Cache, AsyncCache):
        with pytest.raises(CacheUsageError) as raised:
            build(url)
        assert message in str(raised.value)
