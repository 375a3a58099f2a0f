import datetime
from pathlib import Path

import pytest

from cachectl.audit import rules
from cachectl.audit.judge import judge
from cachectl.audit.rule import all_rules
from cachectl.audit.snapshot import Client, SlowCall
from cachectl.config import Config, Waiver
from cachectl.protocol.address import Endpoint
from cachectl.servers.info import Info
from tests.audit.snapshots import MIB, keys, node, snapshot

TODAY = datetime.date(2030, 6, 1)
SESSIONS, QUEUE = keys("login:%d", 9), keys("queue:mail", 1, None)
JOBS = keys("rq:job:%d", 3000, None)
NO_TTL = keys("a:%d", 50, None)
ROOMY = {"maxmemory_policy": "noeviction", "used_memory": 100 * MIB}

# The rule, its severity, part of its fix, and a snapshot with just that fault.
FAULTS = [
    ("expiry-cliff", "critical", "rejitter 'a:*' --window 9m", snapshot(keys("a:%d", 6000, 3600))),
    ("expiry-cliff", "warning", "--window 20s", snapshot(keys("a:%d", 600, 30))),
    ("missing-ttl", "warning", "rejitter 'a:*' --set-missing 1h", snapshot(NO_TTL)),
    ("missing-ttl", "warning", "--except 'a:*:b'", snapshot(NO_TTL, keys("a:%d:b", 50))),
    ("missing-ttl", "info", "rejitter settings", snapshot(keys("settings", 1, None))),
    ("missing-ttl", "info", "only -- -x", snapshot(keys("-x", 1, None))),
    ("missing-ttl", "warning", 'pattern = "x:*"', snapshot(keys("x:%d", 50, None), QUEUE, **ROOMY)),
    ("lock-without-ttl", "warning", "# ", snapshot(keys("lock:%d", 1, None), **ROOMY)),
    (
        "lock-without-ttl",
        "critical",
        "#   cachectl rejitter 'lock:*' --include-state --set-missing DURATION",
        snapshot(keys("lock:%d", 1, None), keys("lock:1%d", 5), **ROOMY),
    ),
    ("state-without-ttl", "warning", "'rl:*'", snapshot(keys("rl:%d", 5, None), **ROOMY)),
    ("evictable-state", "critical", "second server", snapshot(SESSIONS)),
    (
        "evictable-state",
        "critical",
        "second server",
        snapshot(SESSIONS, QUEUE, maxmemory_policy="volatile-ttl"),
    ),
    ("evictable-state", "critical", "policy volatile-lru", snapshot(QUEUE)),
    ("evictable-state", "warning", "second server", snapshot(keys("get_session_count|%d", 9))),
    ("evictable-state", "warning", "volatile-lru", snapshot(keys("zc:tags", 1, None))),
    (
        "unevictable-memory",
        "critical",
        "maxmemory 2000mb",
        snapshot(keys("queue:%d", 2000, None, 400_000), maxmemory_policy="volatile-lru"),
    ),
    ("eviction-policy", "warning", "allkeys-lru", snapshot(**ROOMY)),
    ("eviction-policy", "critical", "allkeys-lru", snapshot(maxmemory_policy="noeviction")),
    ("eviction-policy", "warning", "allkeys-lru", snapshot(maxmemory_policy="allkeys-random")),
    ("memory-full", "critical", "maxmemory 2000mb", snapshot(JOBS, maxmemory_policy="noeviction")),
    ("no-maxmemory", "warning", "maxmemory 1980mb", snapshot(maxmemory=0)),
    (
        "lru-or-lfu",
        "info",
        "allkeys-lfu",
        snapshot(keyspace_misses=15_000, config={"maxmemory-samples": "10"}),
    ),
    ("maxmemory-samples", "warning", "samples 10", snapshot(config={"maxmemory-samples": "2"})),
    ("eviction-velocity", "critical", "maxmemory 2000mb", snapshot(evictions_per_s=100)),
    ("fragmentation", "warning", "activedefrag yes", snapshot(allocator_frag_ratio=3.5)),
    (
        "fragmentation",
        "warning",
        "MEMORY PURGE",
        snapshot(allocator_rss_ratio=3.2, allocator_rss_bytes=50 * MIB),
    ),
    (
        "fragmentation",
        "warning",
        "FAILOVER",
        snapshot(mem_allocator="libc", mem_fragmentation_ratio=2),
    ),
    ("swapping", "critical", "VmSwap", snapshot(used_memory_rss=500 * MIB)),
    ("fork-headroom", "critical", "maxmemory 880mb", snapshot(total_system_memory=1200 * MIB)),
    ("big-key", "warning", "UNLINK 'a'\"'\"';b'", snapshot(keys("a';b", 1, size=5 * MIB))),
    ("big-key", "warning", "MEMORY USAGE x:0", snapshot(keys("x:%d", 1, size=5 * MIB))),
    ("big-key", "critical", "--reveal-keys", snapshot(keys("u:a@b.c", 1, size=90 * MIB))),
    ("low-hit-rate", "warning", "hitrate", snapshot(keyspace_misses=90_000, evicted_keys=0)),
    ("client-limit", "critical", "maxclients 20000", snapshot(connected_clients=9900)),
    ("client-limit", "warning", "maxclients", snapshot(rejected_connections=4)),
    ("client-buffers", "warning", "KILL ID 7", snapshot(clients=(Client(7, 0, 40 * MIB, "N"),))),
    ("client-buffers", "warning", "KILL ID 8", snapshot(clients=(Client(8, 0, 0, "O"),))),
    ("idle-clients", "info", "timeout 3600", snapshot(clients=(Client(1, 9000, 0, "N"),) * 600)),
    ("keys-command", "warning", "-keys", snapshot(cmdstat_keys="calls=3,usec_per_call=80000")),
    ("slow-commands", "warning", "SLOWLOG", snapshot(slow_calls=(SlowCall("SMEMBERS", 60, 2),))),
    ("command-latency", "warning", "SLOWLOG", snapshot(latency_percentiles_usec_get="p99=25000")),
    ("replication", "critical", "INFO", snapshot(role="slave", master_link_status="down")),
    ("replication", "warning", "replica-read-only yes", snapshot(slave_read_only=0)),
    ("replication", "warning", "INFO", snapshot(slave0="state=online,lag=40")),
    ("replication", "warning", "repl-backlog-size", snapshot(sync_partial_err=9)),
    ("replication", "warning", "INFO", snapshot(mode="sentinel")),
    ("persistence-failure", "critical", "BGSAVE", snapshot(rdb_last_bgsave_status="err")),
    ("slow-fork", "warning", "INFO", snapshot(latest_fork_usec=900_000)),
    ("script-cache", "warning", "SCRIPT FLUSH", snapshot(number_of_cached_scripts=5000)),
    ("open-access", "warning", "requirepass", snapshot(open_to_anyone=True, config={"bind": "*"})),
    ("open-access", "warning", "requirepass", snapshot(open_to_anyone=True, reached_locally=False)),
    (
        "cluster-state",
        "critical",
        "NODES",
        snapshot(mode="cluster", unreachable=(Endpoint("h", 1),)),
    ),
    (
        "cluster-state",
        "critical",
        "NODES",
        snapshot(mode="cluster", cluster=Info({"cluster_state": "fail"})),
    ),
    (
        "cluster-skew",
        "warning",
        "--cluster info",
        snapshot(mode="cluster", nodes=[node(1), node(2, used_memory=100 * MIB)]),
    ),
]

HEALTHY = {
    "a full cache that evicts slowly": snapshot(evictions_per_s=1),
    "state on a server that never evicts": snapshot(SESSIONS, QUEUE, **ROOMY),
    "a queue under a volatile policy": snapshot(QUEUE, maxmemory_policy="volatile-lru"),
    "limits that share a window": snapshot(keys("rl:%d", 9000, 60), **ROOMY),
    "a denylist that lasts": snapshot(keys("jwt:blacklist:%d", 50, None), **ROOMY),
    "keys with a TTL and no config": snapshot(keys("x:%d", 500)),
    "a tiny server's ratio": snapshot(
        mem_fragmentation_ratio=14, allocator_frag_ratio=2, allocator_frag_bytes=MIB
    ),
    "an untouched backlog": snapshot(used_memory_rss=40 * MIB, mem_replication_backlog=960 * MIB),
    "no password on loopback": snapshot(open_to_anyone=True),
    "an old slow call": snapshot(slow_calls=(SlowCall("DEL", 200_000, 2),)),
    "idle subscribers": snapshot(clients=(Client(1, 9000, 0, "P"),) * 600),
    "an even cluster": snapshot(mode="cluster", nodes=[node(1), node(2)]),
}


def audit(subject, **config):
    return judge(subject, Config(**config), TODAY)


@pytest.mark.parametrize(("rule", "severity", "fix", "subject"), FAULTS, ids=[f[0] for f in FAULTS])
def test_one_fault_gives_one_finding(rule, severity, fix, subject):
    (finding,) = audit(subject).findings
    assert (finding.rule, finding.severity) == (rule, severity)
    assert fix in "\n".join(finding.fix)
    assert finding.evidence


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_servers_are_quiet(case):
    result = audit(HEALTHY[case])
    assert (result.findings, result.unchecked) == ((), ())


def test_each_rule_is_named_after_its_file():
    files = Path(rules.__file__).parent.glob("[a-z]*.py")
    assert set(all_rules()) == {file.stem.replace("_", "-") for file in files}


def test_a_missing_figure_is_unchecked_not_passed():
    result = audit(snapshot(maxmemory=None, missing={"slowlog": "denied"}))
    reasons = {each.rule: each.reason for each in result.unchecked}
    assert reasons["no-maxmemory"] == "this server's INFO has no maxmemory"
    assert reasons["slow-commands"] == "denied"


def test_an_unknown_policy_is_unknown():
    result = audit(snapshot(SESSIONS, maxmemory_policy="eviction"))
    assert result.findings == ()
    assert {"evictable-state", "eviction-policy"} <= {each.rule for each in result.unchecked}


def test_a_fix_never_takes_more_ram_than_there_is():
    (finding,) = audit(snapshot(evictions_per_s=100), machine_memory=2000 * MIB).findings
    assert all(line.startswith("#") for line in finding.fix)
    assert "2.6 GiB of RAM" in finding.fix[0]


def test_a_waiver_takes_its_family_out_of_a_shared_finding():
    subject = snapshot(SESSIONS, keys("rl:%d", 9), keys("otp:%d", 9))
    (finding,) = audit(
        subject, waivers=(Waiver("evictable-state", "why", TODAY, "login:*"),)
    ).findings
    assert (finding.severity, sorted(finding.families)) == ("warning", ["otp:*", "rl:*"])


def test_a_sample_clears_no_rule_that_one_key_can_break():
    result = audit(snapshot(weight=10, db0="keys=20000,expires=19980"))
    reasons = {each.rule: each.reason for each in result.unchecked}
    assert "counts 20 keys without a TTL" in reasons["missing-ttl"]
    assert {"big-key", "lock-without-ttl", "evictable-state"} <= set(reasons)


def test_without_config_the_fix_is_a_setting():
    (finding,) = audit(
        snapshot(maxmemory=0, missing={"config": "the server has no CONFIG"}, takes_settings=False)
    ).findings
    assert finding.fix == ["maxmemory 1980mb"]
    assert "CONFIG SET is not allowed here" in finding.advice


def test_shards_with_one_fault_share_a_finding():
    nodes = [node(1, maxmemory=0), node(2, maxmemory=0), node(3)]
    (finding,) = audit(snapshot(mode="cluster", nodes=nodes)).findings
    assert finding.evidence["nodes"] == ["127.0.0.1:1", "127.0.0.1:2"]
    assert len(finding.fix) == 2


def test_thresholds_can_be_changed():
    assert audit(snapshot(), thresholds={"big-key": {"bytes": 50}}).findings[0].rule == "big-key"


def test_waivers():
    yesterday = TODAY - datetime.timedelta(1)
    waivers = (
        Waiver("missing-ttl", "why", TODAY, "a:*"),
        Waiver("missing-ttl", "why", yesterday, "b:*"),
        Waiver("big-key", "why", TODAY),
        Waiver("slow-commands", "why", TODAY),
    )
    subject = snapshot(NO_TTL, keys("b:%d", 50, None), missing={"slowlog": "denied"})
    result = audit(subject, waivers=waivers)
    assert [finding.family for finding in result.findings] == ["b:*"]
    assert [use.status for use in result.waivers] == ["used", "expired", "unused", "unchecked"]
