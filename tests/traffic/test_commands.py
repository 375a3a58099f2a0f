"""Which commands count as reads, and whose."""

import re

import pytest
import redis

from cachectl.client import Cache
from cachectl.protocol.address import parse_url
from cachectl.servers.topology import connect
from cachectl.stale.stored import ValueReader
from cachectl.traffic import key_specs
from cachectl.traffic.commands import Commands, Effect
from cachectl.traffic.document import traffic_blocks
from cachectl.traffic.measure import MeasureOptions, Session, measure
from cachectl.traffic.result import Check
from tests.client.support import CALM
from tests.grants import limited_url
from tests.support import version
from tests.traffic.load import Load

# KEY is a key that the command reads. Any other read takes its key first, and then numbers.
ARGUMENTS = {
    "mget sunion sinter sdiff pfcount exists lcs": "KEY KEY",
    "zunion zinter zdiff zintercard sintercard": "2 KEY KEY",
    "sunionstore sinterstore sdiffstore": "to KEY KEY",
    "zunionstore zinterstore zdiffstore": "to 2 KEY KEY",
    "zrangestore": "to KEY 0 1",
    "xread": "COUNT 1 STREAMS KEY KEY 0 0",
    "xinfo": "STREAM KEY",
    "zrangebylex zrevrangebylex zlexcount": "KEY - +",
    "georadius_ro": "KEY 1 1 1 km",
    "georadiusbymember_ro": "KEY a 1 km",
    "geosearch": "KEY FROMLONLAT 1 1 BYRADIUS 1 km",
    "bitfield_ro": "KEY GET u8 0",
    "hgetex hgetdel": "KEY FIELDS 1 a",
    "getex getdel sort": "KEY",
}
# And what only looks like a read: a script, whose own commands count, and a cursor.
PROBES = re.compile(
    r"type|object|memory|touch|clusterscan|h?p?(ttl|expiretime)|(eval|evalsha|fcall)_ro"
)


def observe(url, action, method="exact"):
    """The traffic of `action`, which runs once while the window is open."""
    done = []
    session = Session(lambda: bool(done), lambda: done.append(action()))
    with connect(parse_url(url)) as deployment, session:
        return measure(deployment, MeasureOptions(60, method, 1), lambda _: True, session)


def calls_of_every_read(client):
    given = {name: words for names, words in ARGUMENTS.items() for name in names.split()}
    client.response_callbacks.clear()
    for name, arity, flags, first, *_ in client.execute_command("COMMAND"):
        name = name.decode().lower()
        if name in given:
            yield name, given[name].split()
        elif (
            b"readonly" in flags
            and (first or b"movablekeys" in flags)
            and not PROBES.fullmatch(name)
        ):
            yield name, ["KEY", *["1"] * (abs(arity) - 2)]


@pytest.mark.parametrize("described", [True, False])
def test_every_read_command_of_the_server_is_counted(server, tmp_path, described):
    client, url = server.client(), limited_url(server, "hitrate")
    calls = dict(calls_of_every_read(client))
    if not described:  # the table has no module's commands, nor Redis 8's arrays
        client.execute_command("ACL", "SETUSER", "few", "-command")
        calls = {name: words for name, words in calls.items() if not name.startswith(("v", "ar"))}
    calls.pop("stralgo", None)  # Redis 6.2 does not say where its keys are
    pipe, families = client.pipeline(transaction=False), {}
    for name, words in calls.items():
        families[name] = keys = [f"{name}:{n}" for n in range(words.count("KEY"))]
        names = iter(keys)
        pipe.execute_command(name, *(next(names) if word == "KEY" else word for word in words))
    traffic = observe(url, lambda: pipe.execute(raise_on_error=False))
    read = {key.decode() for each in traffic.families for key, _ in each.hottest if each.reads}
    assert len(calls) > 55
    assert read == {key for keys in families.values() for key in keys}
    assert sum(each.reads for each in traffic.families) == len(read)
    assert traffic.gaps == ()


def test_the_servers_description_places_keys_as_the_server_does(server):
    with connect(parse_url(server.url)) as deployment:
        commands = Commands(key_specs.ask(deployment.nodes[0]))
    lines = ["ZUNIONSTORE to 2 a b WEIGHTS 1 2", "xread count 1 streams a b 0 0", "XINFO STREAM a"]
    if version(server.client()) >= (7,):
        lines += ["BLPOP a b 0", "LMPOP 2 a b LEFT", "BITOP AND to a b", "COPY a b", "SMOVE a b c"]
    for words in (line.encode().split() for line in lines):
        found = [key for spec in commands.specs(words) for key in spec.keys(words)]
        expected = server.client().execute_command("COMMAND GETKEYS", *words)
        assert (commands[words[0]], sorted(k.decode() for k in found)) == (
            Effect.BY_SPECS,
            sorted(expected),
        )


def test_reads_that_the_server_does_not_count_are_not_taken_for_hits(server):
    client = server.client()
    if "hgetdel" not in dict(calls_of_every_read(server.client())):
        pytest.skip("this version has no such command")
    for name in ("full:1", "taken:1"):
        client.hset(name, "a", 1)

    def read():
        for command, key in (("HGETEX", "full:1"), ("HGETEX", "empty:1"), ("HGETDEL", "taken:1")):
            client.execute_command(command, key, "FIELDS", 1, "a")

    traffic = observe(server.url, read)
    rates = {each.family.pattern: (each.reads, each.hit_rate) for each in traffic.families}
    assert rates == {"full:*": (1, 1), "empty:*": (1, 0), "taken:*": (1, None)}
    assert (traffic.check.server_lookups, traffic.gaps) == (traffic.check.seen_lookups, ())


def test_many_uncounted_reads_do_not_look_like_unannounced_misses():
    counted = {"server_lookups": 80, "server_misses": 80, "reads": 500}
    assert Check(**counted, seen_misses=80).unheard_misses == 0
    assert Check(**counted, seen_misses=0).unheard_misses == 80


def test_reads_that_no_command_names_are_a_gap_in_the_first_line(server, cachectl):
    client = server.client()
    client.rpush("ids", *range(50))
    with Load(lambda: client.sort("ids", get="user:*")):
        done = cachectl("hitrate", "-u", server.url, "-y", "--duration", 0.5, "--max-load", 100)
        top = cachectl("top", "-u", server.url, "-y", "--duration", 0.5, "--max-load", 100)
    for each in (done, top):
        assert (
            each.code,
            "of the server's reads could not be assigned to a key family" in each.out,
        ) == (
            3,
            True,
        )


def test_reads_in_other_databases_lead_the_report(server):
    other = server.client(db=1)
    traffic = observe(server.url, lambda: [other.get("a:1") for _ in range(5)])
    assert next(traffic_blocks(traffic)).text.startswith("Most reads were in other databases")


def test_cachectls_own_reads_are_left_out_and_its_evictions_are_not(server):
    client, url = server.client(db=2), server.url.rpartition("/")[0] + "/2"
    client.hset("hash:1", "a", 1)
    client.set("text:1", 1)

    def work():
        commands = [(name, "user:1") for name in ("HGETALL", "GET", "EXISTS", "UNLINK")]
        ours.nodes[0].link.pipeline(commands)
        with connect(parse_url(url + "?client_name=mine")) as later:
            assert len(ValueReader(later, 1).read([b"hash:1", b"text:1"])) == 2
        client.get("page:1")

    with connect(parse_url(url)) as ours:
        traffic = observe(url, work)
    found = {each.family.pattern: (each.reads, each.signs.deletes) for each in traffic.families}
    assert (found, traffic.check.unexplained) == ({"user:*": (0, 1), "page:*": (1, 0)}, 0)


def test_a_scanners_sizes_are_no_reads(server):
    scanner, application = (redis.Redis.from_url(server.url, protocol=2) for _ in range(2))

    def work():
        scanner.type("a:1"), scanner.strlen("a:1"), application.llen("b:1")

    assert [each.family.pattern for each in observe(server.url, work).families] == ["b:*"]


@pytest.mark.parametrize("policy", ["allkeys-lfu", "volatile-ttl"])
def test_what_the_library_does_to_keep_its_locks_is_no_read_or_write(sandbox, policy):
    url = sandbox.redis("maxmemory 64mb", f"maxmemory-policy {policy}").url

    def work():
        for _ in range(2):
            cache.get_or_load("user:1", lambda: 1, ttl=600)
            with cache.invalidating("user:1"):
                pass

    with Cache(url, **CALM) as cache:
        cache.get_or_load("warm:1", lambda: 1, ttl=600)
        traffic = observe(url, work)
    found = [(each.reads, each.misses, each.writes) for each in traffic.families]
    assert (found, traffic.check.unexplained) == ([(2, 2, 2)], 0)
