"""Snapshots made in memory, so that a rule's test needs no server."""

import numpy as np

from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.config import DeclaredFamily
from cachectl.keyspace.tally import Probed, Tally
from cachectl.protocol.address import Endpoint, parse_url
from cachectl.servers.info import Info
from cachectl.servers.pasteable import Pasteable

MIB = 1 << 20
HEALTHY_INFO = {
    "redis_version": "8.0.0",
    "role": "master",
    "process_id": 42,
    "maxmemory": 1000 * MIB,
    "maxmemory_policy": "allkeys-lru",
    "used_memory": 990 * MIB,
    "used_memory_rss": 1050 * MIB,
    "total_system_memory": 4000 * MIB,
    "mem_allocator": "jemalloc-5.3.0",
    "mem_fragmentation_ratio": 1.06,
    "mem_fragmentation_bytes": 60 * MIB,
    "allocator_frag_ratio": 1.03,
    "allocator_frag_bytes": 30 * MIB,
    "allocator_rss_ratio": 1.01,
    "allocator_rss_bytes": 10 * MIB,
    "keyspace_hits": 97_000,
    "keyspace_misses": 3000,
    "evicted_keys": 50_000,
    "connected_clients": 200,
    "maxclients": 10_000,
    "total_commands_processed": 200_000,
    "rdb_last_bgsave_status": "ok",
    "latest_fork_usec": 9000,
    "number_of_cached_scripts": 12,
    "cmdstat_get": "calls=100000,usec_per_call=1.0",
    "latency_percentiles_usec_get": "p50=1.0,p99=3.0,p99.9=9.0",
    "db0": "keys=2000,expires=2000",
}
DECLARED = dict.fromkeys(["page:*", "a:*:b", "a:*", "b:*", "settings", "-x", "a';b"], "cache")
DECLARED |= {"login:*": "state", "queue:*": "state"}
HEALTHY_CONFIG = {"maxmemory-samples": "5", "save": "3600 1", "bind": "127.0.0.1 -::1"}


def keys(template, count, ttl_s="spread", size=100):
    """`ttl_s` is a number, None for no TTL, or "spread"."""
    return [
        (
            template.replace("%d", str(n)).encode(),
            n % 3600 + 60 if ttl_s == "spread" else ttl_s,
            size,
        )
        for n in range(count)
    ]


def node(port=6400, config=None, **changes):
    own = {
        name: changes.pop(name) for name in list(changes) if name in NodeSnapshot.__annotations__
    }
    fields = {name: str(v) for name, v in (HEALTHY_INFO | changes).items() if v is not None}
    settings = HEALTHY_CONFIG | (config or {})
    return NodeSnapshot(Endpoint("127.0.0.1", port), Info(fields), settings, **own)


def snapshot(*extra_keys, nodes=None, mode="standalone", weight=1, unreachable=(), **changes):
    rows = keys("page:%d", 2000) + [row for group in extra_keys for row in group]
    names, ttls, sizes = zip(*rows, strict=True)
    ttl_ms = np.array([-1 if ttl is None else ttl * 1000 for ttl in ttls])
    tally = Tally([DeclaredFamily(*each) for each in DECLARED.items()], 0, lfu=False)
    tally.add(Probed(list(names), [b"string"] * len(rows), ttl_ms, np.array(sizes), ttl_ms * 0, 0))
    keyspace = tally.finish(len(rows) * weight, weight, complete=weight == 1, sized=True)
    paste = Pasteable(parse_url("redis://127.0.0.1:6400"), typed=False)
    return Snapshot(mode, tuple(nodes or [node(**changes)]), keyspace, paste, unreachable)
