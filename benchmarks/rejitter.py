"""cachectl rejitter beside redis-py pipelines. Run: python -m benchmarks.rejitter [--quick]"""

import json
import sys
import time

import redis

from benchmarks.harness import CACHECTL, median, run, show
from cachectl.sandbox import Sandbox

_PEER = """
import random, sys, redis
client, cursor = redis.Redis.from_url(sys.argv[1]), None
while cursor != 0:
    cursor, names = client.scan(cursor or 0, "product:*", 1000)
    pipe = client.pipeline(transaction=False)
    for name in names:
        pipe.pttl(name)
    for name, ttl in zip(names, pipe.execute()):
        if ttl > 0:
            pipe.pexpire(name, ttl + random.randrange(600_000))
    pipe.execute()
"""
_FILL = """
for i = tonumber(ARGV[1]), tonumber(ARGV[2]) do
  redis.pcall('SET', 'product:' .. i, 'value', 'EXAT', ARGV[3])
end
"""


def make_cliff(servers, keys: int) -> None:
    """In a cluster each node refuses the others' keys."""
    deadline = int(time.time()) + 36_000
    for server in servers:
        for first in range(0, keys, 100_000):
            server.client().eval(_FILL, 0, first, first + 99_999, deadline)


def rejitter(servers, keys: int):
    make_cliff(servers, keys)
    servers[0].client().config_resetstat()
    options = ("--window", "10m", "--max-load", 100, "--yes", "--format", "json")
    result = run(CACHECTL, "rejitter", "product:*", "-u", servers[0].url, *options)
    assert json.loads(result.output)["changed"] > 0.999 * keys
    return result


def notes(server, result, keys: int) -> str:
    latency = server.client().info("latencystats")
    p99 = max(latency[f"latency_percentiles_usec_{name}"]["p99"] for name in ("scan", "evalsha"))
    peak = json.loads(result.output)["peak_per_second"]["after"] / (keys / 600)
    return (
        f"{keys / result.seconds:,.0f} keys/s, p99 call {p99 / 1000:.1f} ms, peak {peak:.2f}× ideal"
    )


def main() -> None:
    with Sandbox() as sandbox:
        server, keys = sandbox.redis(), 1_000_000
        make_cliff([server], keys)
        pairs = [
            (run(sys.executable, "-c", _PEER, server.url), rejitter([server], keys))
            for _ in range(5)
        ]
        peer, ours = (median(list(runs)) for runs in zip(*pairs, strict=True))
        show(f"redis-py {redis.__version__} pipelines, 1M keys", peer)
        show("rejitter, 1M keys", ours, f"{peer.seconds / ours.seconds:.2f}× as fast")
        print(f"  {notes(server, ours, keys)}")
        shards = sandbox.cluster().primaries
        pairs = [(rejitter([server], keys), rejitter(shards, keys)) for _ in range(3)]
        one, three = (median(list(runs)) for runs in zip(*pairs, strict=True))
        show(
            "rejitter, 1M keys in a cluster of 3",
            three,
            f"{three.seconds / one.seconds:.2f}× one's",
        )
        print(f"  {notes(shards[0], three, keys)}")
        if "--quick" not in sys.argv:
            ours = rejitter([server], 10 * keys)
            show("rejitter, 10M keys", ours, notes(server, ours, 10 * keys))


if __name__ == "__main__":
    main()
