import base64
import itertools
import os
import random
import re
import signal
import stat
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from cachectl.client import Cache
from cachectl.rejitter.deadlines import Deadlines
from cachectl.rejitter.journal import Journal
from cachectl.sandbox.processes import wait_until
from cachectl.sandbox.proxy import FaultProxy
from tests.keyspace.keyspaces import Names
from tests.support import calls, cluster_client, fill, finish, numbered, spawn, version

# Exact on every version, as long as the clock does not tick between the two readings.
_DEADLINES = """
local function clock() local t = redis.call('TIME') return t[1] * 1000 + math.floor(t[2] / 1000) end
local result = {}
for i, key in ipairs(KEYS) do
  repeat
    local before, ttl = clock(), redis.pcall('PEXPIRETIME', key)
    if type(ttl) == 'number' then result[i] = ttl break end
    ttl = redis.call('PTTL', key)
    result[i] = ttl < 0 and ttl or before + ttl
  until before == clock()
end
return result
"""


def deadlines(client, names):
    chunks = (names[at : at + 5000] for at in range(0, len(names), 5000))
    return [ms for chunk in chunks for ms in client.eval(_DEADLINES, len(chunk), *chunk)]


def peak(deadlines_ms):
    return max(Counter(ms // 1000 for ms in deadlines_ms).values())


def cliff(client, count, template="product:%d", ttl_s=3600):
    names, at_ms = numbered(template, count), (int(time.time()) + ttl_s) * 1000
    fill(client, names, pxat=at_ms)
    return names, at_ms


@pytest.fixture
def rejitter(cachectl):
    def run(target, *options, code=0):
        url = target if isinstance(target, str) else target.url
        result = cachectl(
            "rejitter", *options, "-u", url, "-y", "--format", "json", "--max-load", 100
        )
        assert result.code == code, result.err
        return result.json if result.out else result.err

    return run


def test_a_cliff_is_flattened_once_and_can_be_restored(server, rejitter):
    client = server.client()
    names, at_ms = cliff(client, 6000)
    spared = [*numbered("product:%d:lock", 10), "product:lockab12cd34ef", "cachectl:x", "other:1"]
    fill(client, spared, pxat=at_ms)
    fill(client, numbered("product:9999%d", 10))
    client.config_resetstat()
    result = rejitter(server, "[pc]*", "--window", "10m")
    assert not {"get", "dump", "set", "keys"} & {n[8:] for n in client.info("commandstats")}
    assert calls(client, "getrange") <= 8  # to see whether the values hold an expiry
    assert (result["matched"], result["changed"]) == (6022, pytest.approx(6000, abs=2))
    assert result["skipped"].items() >= {"state": 11, "no-ttl": 10, "cachectl": 1}.items()
    moved = deadlines(client, names)
    assert peak(moved) == result["peak_per_second"]["after"] < 30
    assert at_ms <= min(moved) < max(moved) <= at_ms + 600_000
    assert set(deadlines(client, spared)) == {at_ms}
    assert client.ttl("product:99990") == -1
    assert stat.S_IMODE(Path(result["journal"]).stat().st_mode) == 0o600

    again = rejitter(server, "[pc]*", "--window", "10m")
    assert (again["changed"], again["journal"]) == (0, None)
    assert deadlines(client, names) == moved
    assert rejitter(server, "--undo", result["journal"])["changed"] == result["changed"]
    assert set(deadlines(client, names)) == {at_ms}


def test_200_000_keys_end_near_the_ideal_and_the_audit_agrees(server, rejitter, cachectl):
    def cliffs():
        audit = cachectl("audit", "-u", server.url, "--format", "json", "--max-load", 100)
        return [f for f in audit.json["findings"] if f["rule"] == "expiry-cliff"]

    names, _ = cliff(server.client(), 200_000)
    assert cliffs()
    rejitter(server, "product:*", "--window", "10m")
    assert peak(deadlines(server.client(), names)) <= 1.3 * 200_000 / 600
    assert not cliffs()


@pytest.mark.parametrize("keys", [8000, 120_000])
def test_max_rate(server, rejitter, keys):
    names, at_ms = cliff(server.client(), keys)
    rejitter(server, "product:*", "--max-rate", "200/s")
    moved = deadlines(server.client(), names)
    assert peak(moved) <= 200
    assert max(moved) - at_ms < 2 * keys / 200 * 1000
    assert rejitter(server, "product:*", "--max-rate", "200/s")["changed"] == 0


def test_earlier_never_leaves_only_moments(server, rejitter):
    client = server.client()
    names, at_ms = cliff(client, 2000, ttl_s=100)
    client.set("product:soon", 1, ex=9)
    started_ms = time.time() * 1000
    result = rejitter(server, "product:*", "--window", "1h", "--direction", "earlier")
    assert result["skipped"]["expiring"] == 1
    moved = deadlines(client, names)
    assert started_ms + 10_000 <= min(moved) <= max(moved) <= at_ms
    assert peak(moved) < 60


def test_set_missing(server, rejitter, tmp_path):
    client = server.client()
    names = numbered("a:%d", 500)
    fill(client, [*names, "a:keep:1:lock", "a:keep:1", "a:skip:1", "a:tag:x:entries"])
    client.xadd("a:log", {"f": 1})
    (tmp_path / "cachectl.toml").write_text(
        '[[families]]\npattern = "a:keep:*"\nno_ttl_reason = "r"\nkind = "cache"'
    )
    assert rejitter(server, "a:*", "--set-missing", "1h")["skipped"]["unknown"] == 501
    with (tmp_path / "cachectl.toml").open("a") as config:
        config.write('\n[[families]]\npattern = "a:*"\nkind = "cache"')
    result = rejitter(server, "a:*", "--set-missing", "1h", "--except", "a:skip:*")
    assert result["skipped"] == {"state": 2, "no-ttl": 1, "excepted": 1, "index": 1}
    ttls = [client.ttl(name) for name in names]
    assert 3500 < min(ttls) < 3620
    assert 4000 < max(ttls) <= 4140
    assert rejitter(server, "a:*", "--set-missing", "1h", "--except", "a:skip:*")["changed"] == 0
    rejitter(server, "--undo", result["journal"])
    assert client.info("keyspace")["db0"]["expires"] == 0


def test_the_plan_says_what_will_be_deleted_and_lists_that_first(server, cachectl, monkeypatch):
    client = server.client()
    fill(client, numbered("cart:%d", 900))
    fill(client, numbered(":1:template.cache.menu.%d", 20))
    command = ("rejitter", "*", "--set-missing", "1h", "-u", server.url, "--dry-run")
    words = cachectl(*command).words
    assert "20 keys with no TTL will get one, and so be deleted in 1h to 1h9m" in words
    assert words.index("menu.* cache 20 20") < words.index("cart:* unknown 900 0")
    monkeypatch.setattr("cachectl.rejitter.plan._SAMPLE", 100)
    fill(client, numbered(":1:template.cache.soon.%d", 500), ex=900)
    words = cachectl(*command, "--missing-only").words
    assert re.search(r"menu.* cache 20 ~\d+ .* 900 skipped .* ~\d+ skipped the TTL can stay", words)


def test_a_key_that_only_sits_among_a_frameworks_cache_gets_no_ttl(server, rejitter):
    client, names = server.client(), Names(1)
    fill(client, [f"q:{names.hex()}" for _ in range(20_000)], ex=900)
    fill(client, ["q:17"])
    rejitter(server, "q:*", "--set-missing", "1h")
    assert client.ttl("q:17") == -1


def test_undo_counts_each_key_once_and_truly(server, rejitter, tmp_path, monkeypatch):
    client, journal = server.client(), tmp_path / "j"
    names, at_ms = cliff(client, 300)
    for window in ("1h", "2h", "3h"):
        rejitter(server, "product:*", "--window", window, "--journal", journal)
    monkeypatch.setattr("cachectl.rejitter.undo._KEYS_IN_MEMORY", 200)
    client.expire("product:1", 77)
    result = rejitter(server, "--undo", journal)
    assert (result["matched"], result["changed"]) == (300, 299)
    assert result["skipped"] == {"rewritten": 1}
    assert deadlines(client, names).count(at_ms) == 299
    assert rejitter(server, "--undo", journal)["skipped"] == {"unchanged": 299, "rewritten": 1}


def test_an_output_that_cannot_be_written_changes_nothing(server, rejitter, tmp_path):
    names, at_ms = cliff(server.client(), 10)
    (tmp_path / "f").touch()
    assert "Not a directory" in rejitter(server, "product:*", "-o", "f/x", code=2)
    assert set(deadlines(server.client(), names)) == {at_ms}


def test_every_script_call_names_a_key(server, rejitter):
    """ElastiCache Serverless refuses one that does not."""
    cliff(server.client(), 10)
    with server.client().monitor() as monitor:
        rejitter(server, "product:*")
        server.client().echo("end")
        commands = itertools.takewhile(lambda c: c["command"] != "ECHO end", monitor.listen())
        counts = [c["command"].split()[2] for c in commands if c["command"].startswith("EVALSHA")]
    assert counts
    assert "0" not in counts


def test_state_needs_its_flag_and_the_config_can_name_more(server, rejitter, tmp_path):
    fill(server.client(), ["sess:1", "cart:1", "page:" + "x" * 600 + ":lock"], ex=9000)
    (tmp_path / "cachectl.toml").write_text('[[families]]\npattern = "cart:*"\nkind = "state"')
    assert rejitter(server, "*", "--window", "1h")["skipped"] == {"state": 3}
    assert rejitter(server, "*", "--window", "1h", "--include-state")["changed"] == 3


def test_a_lease_of_the_library_is_left_alone(server, rejitter):
    with Cache(server.url, lease=30) as cache:

        def loader():
            return rejitter(server, "user:*", "--window", "1h")

        assert cache.get_or_load("user:1", loader, ttl=300)["skipped"] == {"lease": 1}
        assert rejitter(server, "user:*", "--window", "1h")["changed"] == 1


def test_writes_between_the_read_and_the_swap_win(server, rejitter, monkeypatch):
    client, swap = server.client(), Deadlines.swap
    cliff(client, 10)

    def race(*arguments, **options):
        client.set("product:1", "new", ex=50)
        client.persist("product:2")
        client.delete("product:3")
        return swap(*arguments, **options)

    monkeypatch.setattr(Deadlines, "swap", race)
    result = rejitter(server, "product:*", "--window", "1h")
    assert (result["changed"], result["skipped"]) == (7, {"rewritten": 2, "vanished": 1})
    assert 0 < client.ttl("product:1") <= 50
    assert (client.ttl("product:2"), client.ttl("product:3")) == (-1, -2)


def test_a_concurrent_writer_never_gets_an_old_deadline_back(server):
    client = server.client()
    names, _ = cliff(client, 40_000, ttl_s=900_000)
    process = spawn("rejitter", "product:*", "-u", server.url, "-y", "--format", "json")
    wait_until(lambda: calls(client, "pexpireat") > 1, "the first change")
    written = []
    while process.poll() is None and len(written) < len(names):
        written += (batch := names[len(written) : len(written) + 20])
        fill(client, batch, ex=1000)
    assert finish(process).json["skipped"]["rewritten"] > 0
    assert max(deadlines(client, written)) <= (time.time() + 1150) * 1000


def test_kill_9_then_a_rerun_adds_nothing_and_undo_restores_all(server, rejitter, tmp_path):
    client = server.client()
    names, at_ms = cliff(client, 40_000)
    options = ("product:*", "--journal", tmp_path / "j")
    process = spawn("rejitter", *options, "-u", server.url, "-y", "--max-load", 5)
    wait_until(lambda: calls(client, "pexpireat") > 6000, "some changes", 90)
    process.kill()
    finish(process)
    assert 0 < rejitter(server, *options)["changed"] < 35_000
    assert max(deadlines(client, names)) <= at_ms + 540_000
    rejitter(server, "product:*", "--journal", tmp_path / "j", "--window", "1h")
    rejitter(server, "--undo", tmp_path / "j")
    assert set(deadlines(client, names)) == {at_ms}


def test_undo_spares_keys_that_changed_or_would_expire(server, rejitter, monkeypatch):
    client = server.client()
    fill(client, ["a:1", "a:2", "a:3"], ex=900)
    journal = rejitter(server, "a:*", "--window", "300d")["journal"]
    client.expire("a:2", 77)
    recorded = Journal.newest_first

    def an_hour_later_for_one_key(self):
        for changes in recorded(self):
            shifts = [3_600_000 if name == b"a:3" else 0 for name in changes.names]
            yield replace(changes, old_ms=changes.old_ms - shifts)

    monkeypatch.setattr(Journal, "newest_first", an_hour_later_for_one_key)
    result = rejitter(server, "--undo", journal)
    assert (result["changed"], result["skipped"]) == (1, {"rewritten": 1, "expiring": 1})
    assert (client.ttl("a:2") <= 77, client.exists("a:3")) == (True, 1)


def test_a_bad_journal_changes_nothing(sandbox, server, rejitter, tmp_path):
    client = server.client()
    names, _ = cliff(client, 12_000)
    good = Path(rejitter(server, "product:*")["journal"]).read_bytes()
    moved, path = deadlines(client, names), tmp_path / "j"
    for content, message in [
        (good[:-9], "damaged or cut short"),
        (good[:500] + b"x" + good[501:], "damaged"),
        (good[:16] + b"\x09" + good[17:], "format 9"),
        (b"my notes", "not a cachectl journal"),
    ]:
        path.write_bytes(content)
        assert message in rejitter(server, "--undo", path, code=2)
        assert message in rejitter(server, "product:*", "--window", "1h", "--journal", path, code=2)
        assert path.read_bytes() == content
    path.write_bytes(good)
    assert "another server" in rejitter(sandbox.redis(), "--undo", path, code=2)
    assert "another server" in rejitter(server, "--undo", path, "-n", 1, code=2)
    assert "No such file" in rejitter(server, "--undo", "absent", code=2)
    assert deadlines(client, names) == moved


def test_a_full_disk_changes_nothing(server, rejitter, monkeypatch):
    names, at_ms = cliff(server.client(), 100)
    monkeypatch.setattr(os, "pwrite", lambda *_: 0)
    assert "No space left" in rejitter(server, "product:*", code=3)
    assert set(deadlines(server.client(), names)) == {at_ms}


def test_consent(server, cachectl):
    client = server.client()
    names, at_ms = cliff(client, 100)
    client.set("product:1:lock", 1, ex=60)
    command = ("rejitter", "product:*", "-u", server.url)
    unasked = finish(spawn(*command))
    assert (unasked.code, "--yes" in unasked.err) == (2, True)
    for shown in ("product:*:lock state 1 0", "1 skipped locks", "Before: at most 100", "after"):
        assert shown in unasked.words
    dry = cachectl(*command, "--dry-run", "--yes", "--format", "json")
    assert (dry.code, dry.json["changed"], dry.json["matched"]) == (0, 0, 101)
    for answer, code in ((b"n\n", 2), (b"y\n", 0)):
        assert set(deadlines(client, names)) == {at_ms}
        ours, theirs = os.openpty()
        os.write(ours, answer)
        assert finish(spawn(*command, stdin=theirs)).code == code
    assert peak(deadlines(client, names)) < 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.txt", "b.txt"], "in quotes"),
        (["state"], "in quotes"),
        (["a:*", "--window", "0"], "more than zero"),
        (["a:*", "--window", "0%"], "more than zero"),
        (["a:*", "--window", "soon"], "not a duration"),
        (["a:*", "--max-rate", "5/day"], "not a rate"),
        (["a:*", "--window", "1m", "--max-rate", "5"], "not both"),
        (["a:*", "--undo", "j"], "takes no pattern"),
        (["a:*", "--journal", "j", "-o", "./j"], "overwrite the journal"),
        ([], "give a pattern"),
    ],
)
def test_wrong_usage(server, rejitter, tmp_path, arguments, message):
    (tmp_path / "state").mkdir()
    assert message in rejitter(server, *arguments, code=2)


def test_no_match_suggests_families(server, cachectl):
    fill(server.client(), ["product:1", "user:1:prefs"])
    result = cachectl("rejitter", "Products:*", "-u", server.url)
    assert result.code == 0
    assert result.words == "No key matches Products:*. These families exist: product:*"


def test_a_replica_is_refused(sandbox, server, rejitter):
    assert f"primary, 127.0.0.1:{server.port}" in rejitter(sandbox.replica(server), "a:*", code=2)


def test_grants(server, rejitter):
    client, url = server.client(), f"redis://u:pw@127.0.0.1:{server.port}"
    fill(client, [*numbered("app:%d", 600), "secret:1"], ex=9000)
    for command in ("evalsha", "pexpireat", "time", "scan"):
        client.execute_command(
            "ACL", "SETUSER", "u", "on", ">pw", "allkeys", "+@all", f"-{command}"
        )
        assert f"grant +{command}" in rejitter(url, "*", code=3)
    client.execute_command("ACL", "SETUSER", "u", "resetkeys", "~app:*", "+@all")
    assert "Grant write access" in rejitter(url, "secret:*", code=3)
    result = rejitter(url, "*", "--window", "1h")
    assert (result["changed"], result["skipped"]) == (600, {"denied": 1})


def test_lfu_counters_are_kept_where_the_server_can(sandbox, cachectl):
    server = sandbox.redis("maxmemory-policy allkeys-lfu", "lfu-log-factor 0", "lfu-decay-time 0")
    client = server.client()
    client.set("a:1", "text", ex=9000)  # small integers share one counter before Redis 8
    result = cachectl("rejitter", "a:*", "-u", server.url, "-y")
    kept = version(client) >= (7, 2)
    assert (client.object("freq", "a:1") == 5) == kept
    assert ("NO-TOUCH" not in result.out) == kept


def test_it_works_on_a_full_server(server, rejitter):
    cliff(server.client(), 100)
    server.client().config_set("maxmemory", 1)
    assert rejitter(server, "product:*", "--window", "1h")["changed"] == 100


def test_cluster(cluster, rejitter):
    client = cluster_client(cluster)
    _, at_ms = cliff(client, 3000)

    def all_deadlines():
        nodes = [node.client() for node in cluster.primaries]
        return [deadlines(node, [name])[0] for node in nodes for name in node.scan_iter(count=999)]

    result = rejitter(cluster.replicas[0], "product:*", "--window", "1h")
    assert result["changed"] == 3000
    assert peak(all_deadlines()) < 12
    assert rejitter(cluster, "--undo", result["journal"])["changed"] == 3000
    assert set(all_deadlines()) == {at_ms}


def test_undo_allows_for_the_drift_of_a_reshard(cluster, rejitter):
    client = cluster_client(cluster)
    names, at_ms = cliff(client, 300, "product:{b}:%d")
    journal = rejitter(cluster, "product:*", "--window", "1h")["journal"]
    owner = client.get_node_from_key(names[0]).redis_connection
    for name, deadline in zip(names, deadlines(owner, names), strict=True):
        owner.pexpireat(name, deadline + (5000 if name == names[0] else 8))
    rejitter(cluster, "--undo", journal)
    rewritten, *restored = deadlines(owner, names)
    assert rewritten > at_ms
    assert set(restored) == {at_ms}


LONG_STATE = [
    "app:session_{long}",
    "app:lock.{long}",
    "app:sessionX{long}",
    "app:django.contrib.sessions.cache{long}",
    "app:{long}:lock:{long}",
    "app:{long}:lock:" + "0a1b" * 8,
    "app:a:b:c:d:e:f:lock:{list}",
    "app:{list}:mutex:{list}",
]


def test_a_long_name_that_is_marked_as_state_is_spared(server, rejitter, tmp_path):
    rng, client = random.Random(1), server.client()

    def names(template):
        lists = (":".join(map(str, rng.sample(range(1000, 9999), 150))) for _ in range(20))
        return [
            template.format(list=each, long=base64.urlsafe_b64encode(rng.randbytes(600)).decode())
            for each in lists
        ]

    cache, state = names("app:{long}") + names("app:{list}"), {t: names(t) for t in LONG_STATE}
    client.mset(dict.fromkeys([*cache, *(name for own in state.values() for name in own)], 1))
    (tmp_path / "cachectl.toml").write_text('[[families]]\npattern = "app:*"\nkind = "cache"')
    rejitter(server, "app:*", "--set-missing", "1h")
    assert min(map(client.ttl, cache)) > 0
    assert [template for template, own in state.items() if max(map(client.ttl, own)) > 0] == []


def test_it_pauses_while_a_replica_lags_and_works_through_sentinel(sandbox):
    group = sandbox.sentinel()
    cliff(group.primary.client(), 100)
    group.replica.freeze()
    wait_until(lambda: group.primary.client().info()["slave0"]["lag"] > 1, "the lag to show")
    process = spawn("rejitter", "product:*", "-u", group.url, "-y", "--max-lag", "1s")
    assert "Pausing: the replica" in process.stderr.readline()
    assert calls(group.primary.client(), "pexpireat") == 1  # the check of the grant
    threading.Timer(0.3, group.replica.thaw).start()
    assert "Changed " in finish(process).out


@pytest.mark.parametrize(("step", "load"), [("swap", 100), ("swap", 90), ("read", 90)])
def test_a_lost_connection_says_how_far_it_got(server, cachectl, monkeypatch, step, load):
    client = server.client()
    names, at_ms = cliff(client, 12_000)
    with FaultProxy(("127.0.0.1", server.port)) as proxy:
        original = getattr(Deadlines, step)

        def cut_after_the_first_chunk(*arguments, **options):
            if calls(client, "pexpireat") > 1:
                proxy.kill()
            return original(*arguments, **options)

        monkeypatch.setattr(Deadlines, step, cut_after_the_first_chunk)
        result = cachectl("rejitter", "product:*", "-p", proxy.port, "-y", "--max-load", load)
    changed = sum(deadline != at_ms for deadline in deadlines(client, names))
    assert result.code == 3
    assert 0 < changed < 12_000
    assert "The run stopped after " in result.err
    assert "Running the command again is safe" in result.err
    # Only a swap that got no answer leaves the count in doubt.
    assert f"Changed {'at least ' * (step == 'swap')}{changed:,} " in result.out
    assert "--undo" in result.out


def test_ctrl_c_stops_between_batches(server):
    cliff(server.client(), 40_000)
    process = spawn(
        "rejitter", "product:*", "-u", server.url, "-y", "--max-load", 5, "--format", "json"
    )
    wait_until(lambda: calls(server.client(), "pexpireat") > 1, "the first change", 90)
    process.send_signal(signal.SIGINT)
    result = finish(process)
    assert (result.code, result.json["complete"]) == (130, False)
    assert result.json["changed"] == calls(server.client(), "pexpireat") - 1


def test_a_gaussian_spread_is_a_bounded_bell_and_settles(server, rejitter):
    client, names = server.client(), numbered("page:%d", 4000)
    fill(client, names, ex=10_000)
    words = ("page:*", "--window", "6000s", "--distribution", "gaussian")
    rejitter(server, *words)
    ttls = [client.ttl(name) for name in names]
    assert 9900 < min(ttls) < max(ttls) <= 16_000
    assert 0.64 < sum(12_000 < ttl < 14_000 for ttl in ttls) / len(ttls) < 0.72
    rejitter(server, *words)
    assert all(client.ttl(name) <= ttl for name, ttl in zip(names, ttls, strict=True))
