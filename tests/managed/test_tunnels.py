"""Port-forwards to a cluster or a Sentinel, whose announced addresses lead nowhere from here."""

import contextlib
import socket

import pytest

from cachectl.client import Cache, RedisUnavailable
from cachectl.errors import UsageError
from cachectl.protocol.address import Endpoint, parse_tunnels
from cachectl.sandbox.processes import HOST, free_port, wait_until
from tests.client.support import CALM, OnALoop, never
from tests.support import numbered

pytestmark = pytest.mark.xdist_group("tunnels")
FAR = "127.0.0.2"  # also on loopback
KEYS = numbered("row:%d", 30)


@pytest.fixture(scope="module")
def far_cluster(shared_sandbox):
    """Its nodes reach each other at FAR, and announce a port there that nobody listens on."""
    cluster = shared_sandbox.cluster(f"bind {HOST} {FAR}", shards=2)
    for node in cluster.primaries:
        node.far_port = free_port()
        node.client().config_set("cluster-announce-ip", FAR)
        node.client().config_set("cluster-announce-port", node.far_port)
        node.client().config_rewrite()
        node.client().execute_command("CLUSTER", "SAVECONFIG")
        node.kill()  # Redis 6.2 takes up its own new port only when it starts
        node.start()

    def announced(node):
        if "cluster_state': 'ok" not in str(node.client().execute_command("CLUSTER INFO")):
            return 0
        slots = node.client().execute_command("CLUSTER", "SLOTS")
        return sum(f"{FAR}', {each.far_port}" in str(slots) for each in cluster.primaries)

    wait_until(lambda: all(announced(node) == 2 for node in cluster.primaries), "new addresses")
    return cluster


def mapping(*nodes):
    return ",".join(f"{FAR}:{node.far_port}={node.port}" for node in nodes)


def test_it_names_each_address_to_map(far_cluster, cachectl):
    first, second = far_cluster.primaries
    result = cachectl("audit", "-u", far_cluster.url)
    assert result.code == 3
    assert f"--map {FAR}:{first.far_port}=127.0.0.1:7001,{FAR}:{second.far_port}=" in result.words
    # Half a map is no reason to report a broken cluster.
    result = cachectl("audit", "-u", far_cluster.url, "--map", mapping(first))
    assert (result.code, result.out) == (3, "")
    assert f"--map {FAR}:{second.far_port}=" in result.words
    with pytest.raises(RedisUnavailable, match="map="):
        Cache(far_cluster.url, **CALM).check()


def test_it_does_not_wait_out_the_timeout_for_addresses_that_drop_packets(far_cluster, cachectl):
    with contextlib.ExitStack() as closing:
        for node in far_cluster.primaries:  # a full backlog drops them
            closing.enter_context(socket.create_server((FAR, node.far_port), backlog=0))
            closing.enter_context(socket.create_connection((FAR, node.far_port)))
        result = cachectl("audit", "-u", far_cluster.url, "--timeout", "1h")
    assert "timed out" in result.words
    assert "--map" in result.words


def test_a_mapped_cluster_works(far_cluster, cachectl):
    tunnels = mapping(*far_cluster.primaries)
    for build in (Cache, OnALoop):
        cache = build(f"{far_cluster.url}?map={tunnels}", local_ttl=0, **CALM)
        cache.invalidate(*KEYS)
        cache.get_or_load_many(KEYS, lambda missing: dict.fromkeys(missing, 1), 900)
        assert cache.get_or_load_many(KEYS, never, 900) == dict.fromkeys(KEYS, 1)
        cache.close()
    where = ("-u", far_cluster.url, "--map", tunnels, "--format", "json")
    audit = cachectl("audit", *where).json
    assert [each["keys"] for each in audit["keyspace"]["families"]] == [30]
    fixes = "\n".join(finding["fix"] for finding in audit["findings"])
    assert "redis-cli -p" in fixes
    assert f"-h {FAR}" not in fixes
    assert cachectl("hitrate", *where, "--duration", 0.1, "-y").json["method"] == "exact"
    assert cachectl("rejitter", "row:*", "--window", "1h", "-y", *where).json["changed"] == 30
    load = ("--scenario", "cold", "--strategy", "full", "--processes", 1)
    assert cachectl("stampede-test", *load, *where).json["runs"][0]["origin_calls"] == 1


def test_a_sentinel(sandbox, cachectl):
    group = sandbox.sentinel()
    group.primary.far_port = group.primary.port
    watch = ("SENTINEL", "MONITOR", "far", FAR, group.primary.port, 1)
    group.sentinel.client().execute_command(*watch)
    url = group.url.replace("/cache/", "/far/")
    result = cachectl("audit", "-u", url)
    assert (result.code, f"--map {FAR}:{group.primary.port}=" in result.words) == (3, True)
    assert cachectl("audit", "-u", url, "--map", mapping(group.primary)).code == 0
    Cache(f"{url}?map={mapping(group.primary)}", **CALM).check()


def test_how_a_map_is_written():
    assert parse_tunnels("Node-1.svc=7001, [fd00::2]:6380 = localhost:7002") == (
        (Endpoint("node-1.svc", 6379), Endpoint(HOST, 7001)),
        (Endpoint("fd00::2", 6380), Endpoint("localhost", 7002)),
    )
    for text in ("a:1", "=7001", "a:1=b", "a:1=0", "a:1=70000", "a=1,a=2", "a=1,b=1", "a=1,"):
        with pytest.raises(UsageError):
            parse_tunnels(text)
