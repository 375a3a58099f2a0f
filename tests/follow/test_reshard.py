"""A cluster whose slots are moving."""

import pytest

from cachectl.protocol.cluster import slot_of
from cachectl.sandbox.processes import HOST, wait_until
from cachectl.servers import resharding
from tests.bloom.support import KEY, STRANGER
from tests.follow.support import cache, install


class Shards:
    """Two that serve slots, and one that has just joined."""

    def __init__(self, sandbox):
        self.cluster = sandbox.cluster(shards=2)
        servers = [*self.cluster.primaries, sandbox.redis("cluster-enabled yes")]
        self.clients = [server.client(single_connection_client=True) for server in servers]
        self.ports = [server.port for server in servers]
        for place in (0, 1):
            self.ask(place, "MEET", HOST, self.ports[2])
        self.ids = [self.ask(place, "MYID") for place in range(3)]
        for place in range(3):
            wait_until(lambda place=place: self._knows_all(place), "the new node")

    def _knows_all(self, place):
        nodes, info = self.ask(place, "NODES"), self.ask(place, "INFO")
        return all(id in nodes for id in self.ids) and b"cluster_state:ok" in info

    def ask(self, place, *words):
        return self.clients[place].execute_command("CLUSTER", *words)

    def begin(self, key, to):
        """Moves the key, and leaves its slot MIGRATING. Returns what ends that."""
        slot = slot_of(key.encode())
        owner = int(slot >= 8192)
        self.ask(to, "SETSLOT", slot, "IMPORTING", self.ids[owner])
        self.ask(owner, "SETSLOT", slot, "MIGRATING", self.ids[to])

        def move(*keys):
            self.clients[owner].migrate(HOST, self.ports[to], keys, 0, 5000)

        def end():
            if rest := self.ask(owner, "GETKEYSINSLOT", slot, 100):
                move(*rest)
            for place in dict.fromkeys([to, owner, 0, 1, 2]):
                self.ask(place, "SETSLOT", slot, "NODE", self.ids[to])

        move(key)
        return end

    def held(self):
        every = (key.decode() for client in self.clients for key in client.scan_iter())
        return {key for key in every if not key.startswith("cachectl:")}


@pytest.fixture
def shards(shop, sandbox):
    made = Shards(sandbox)
    shop.use(made.cluster)
    return made


def test_evictions_and_sweeps_reach_keys_that_move(shop, shards, follower, monkeypatch):
    install(shop, "--bloom", "users", "--evict", "user:{id}")
    follower.settle()
    cache(shop, *(f"user:{id}" for id in range(1, 21)))
    end = shards.begin("user:1", to=2)
    shards.begin("user:2", to=2)()
    shop.sql("DELETE FROM users WHERE id < 10")
    follower.inner._check_at = float("inf")  # so that it goes by the old map
    follower.inner.poll()
    assert shards.held() == {f"user:{id}" for id in range(10, 21)}
    end()
    assert follower.settle() == []
    assert shop.json("follow", "status")["healthy"]

    follower.reconnect()
    follower.settle()
    assert len(shards.held()) == 11  # a new shard is no reason for a sweep

    def move_keys_behind_the_walk(deployment):
        for place, node in enumerate(resharding.nodes_to_walk(deployment)):
            if place == 1:
                ahead = sorted(key for key in shards.held() if slot_of(key.encode()) >= 8192)
                shards.begin(ahead[0], to=0)
                shards.begin(ahead[1], to=0)()
            yield node

    monkeypatch.setattr("cachectl.follow.sweeper.nodes_to_walk", move_keys_behind_the_walk)
    shop.sql("TRUNCATE users")
    follower.check()
    assert shards.held() == set()


def test_a_filter_whose_slot_moves_holds_up_no_eviction(shop, shards, follower, monkeypatch):
    install(shop, "--bloom", "users", "--evict", "user:{id}")
    follower.settle()
    cache(shop, "user:500", "user:7")
    end = shards.begin(KEY, to=2)
    shards.begin("user:7", to=2)
    shop.sql("INSERT INTO users VALUES (500)")
    follower.check()
    assert shards.held() == {"user:7"}
    assert follower.applier.filters.moments() == {}  # so no guard is told "absent"
    assert "is moving to another node" in shop.run("follow", "status").words
    end()
    follower.settle()
    assert shop.answers(500, STRANGER) == ["maybe", "absent"]


def test_a_sweep_reaches_a_node_with_no_slot_yet(shop, shards, follower):
    cache(shop, "user:1", "user:2")
    shards.begin("user:1", to=2)
    install(shop, "--evict", "user:{id}", "--sweep")
    follower.check()
    assert shards.held() == set()


def test_any_connection_follows_a_key_and_keeps_a_watch(shop, shards):
    cache(shop, "a", "b", "c")
    with shop.connect() as deployment:
        shards.begin("a", to=2)
        shards.begin("b", to=2)()

        def remove(key, meanwhile=lambda: None):
            link = deployment.node_for(key).open_link()
            link.call("WATCH", key)
            assert link.call("GET", key) == b"cached"
            meanwhile()
            return link.pipeline([("MULTI",), ("UNLINK", key), ("EXEC",)])[-1]

        assert remove(b"c", lambda: shards.begin("c", to=2)) is None
        assert remove(b"b", lambda: shards.clients[2].set("b", "cached")) is None
        assert [remove(key) for key in (b"a", b"b", b"c")] == [[1]] * 3
    assert shards.held() == set()


def test_other_commands_see_the_keys_of_moving_slots(shop, shards, cachectl):
    for id in range(1, 21):
        shop.redis.set(f"user:{id}", '{"plan": "old"}', ex=3600)
    shards.begin("user:1", to=2)
    shards.begin("user:2", to=int(slot_of(b"user:2") < 8192))

    def report(*words):
        return cachectl(*words, "-u", shop.url, "--format", "json").json

    for load in (25, 100):
        seen = report("audit", "--full", "--max-load", load)["keyspace"]
        assert (seen["examined"], seen["complete"]) == (20, True)
    jittered = report("rejitter", "user:*", "--window", "10m", "--yes")
    assert jittered["skipped"]["moved"] == 2
    check = ("--key", "user:{id}", "--query", "SELECT plan FROM users WHERE id = $1")
    report("stale", *check, "--dsn", shop.dsn, "--full", "--evict", "--yes", "--settle", "10ms")
    assert shards.held() == set()
