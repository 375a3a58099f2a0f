"""cachectl audit beside redis-cli --keystats. Run: python -m benchmarks.audit [--quick]"""

import base64
import json
import random
import string
import sys

from benchmarks.harness import CACHECTL, fill_mixed, median, run, show
from cachectl.sandbox import Sandbox
from cachectl.sandbox.binaries import redis_program


def cpu_seconds(client) -> float:
    info = client.info("cpu")
    return info["used_cpu_sys"] + info["used_cpu_user"]


def measure(server, keys: int, rounds: int) -> None:
    client = server.client()
    audit = (CACHECTL, "audit", "-u", server.url, "--format", "json")
    keystats = (redis_program("redis-cli"), "-p", server.port, "--keystats", "--count", 1000)
    pairs = [(run(*keystats), run(*audit, "--full", "--max-load", 100)) for _ in range(rounds)]
    peer, full = (median(list(runs)) for runs in zip(*pairs, strict=True))
    keyspace = json.loads(full.output)["keyspace"]
    assert (keyspace["examined"], len(keyspace["families"])) == (keys, 5), keyspace["families"]
    print(f"{keys:,} keys")
    show("  redis-cli --keystats --count 1000", peer)
    show("  audit --full --max-load 100", full, f"{peer.seconds / full.seconds:.2f}× as fast")
    client.config_resetstat()
    before = cpu_seconds(client)
    sampled = run(*audit)
    load = (cpu_seconds(client) - before) / json.loads(sampled.output)["seconds"]
    scan = client.info("latencystats")["latency_percentiles_usec_scan"]
    show("  audit", sampled, f"server {load:.0%} busy, SCAN p99 {scan['p99'] / 1000:.1f} ms")


def long_names(server, keys: int = 100_000) -> None:
    rng, client = random.Random(1), server.client()
    words = [
        "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 15))) for _ in range(5000)
    ]
    ids = {
        "short": lambda: rng.randbytes(16).hex(),
        "2 KB of hex": lambda: rng.randbytes(1000).hex(),
        "2 KB of base64": lambda: base64.b64encode(rng.randbytes(1500)).decode(),
        "200 words": lambda: " ".join(rng.choices(words, k=200)),
        "200 words between colons": lambda: ":".join(rng.choices(words, k=200)),
    }
    times = []
    for kind, new_id in ids.items():
        client.flushall()
        for _ in range(keys // 1000):
            client.mset({f"query:{new_id()}": 1 for _ in range(1000)})
        audit = (CACHECTL, "audit", "-u", server.url, "--full", "--max-load", 100)
        times.append(median([run(*audit) for _ in range(3)]))
        show(f"{keys:,} names, {kind}", times[-1], f"{times[-1].seconds / times[0].seconds:.1f}×")
    client.flushall()


def wordy_names(server, keys: int = 250_000) -> None:
    rng, client = random.Random(2), server.client()
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9))) for _ in range(5000)]
    facets = {name: rng.sample(words, 40) for name in ("brand", "colour", "size", "sort", "shop")}
    ids = {
        "numbered": lambda: str(rng.randrange(10**9)),
        "six words between colons": lambda: ":".join(rng.choices(words, k=6)),
        "six words between underscores": lambda: "_".join(rng.choices(words, k=6)),
        "facets": lambda: ":".join(f"{name}={rng.choice(each)}" for name, each in facets.items()),
    }
    commands = {"audit": ("--full",), "rejitter": ("query:*", "--window", "10m", "--dry-run")}
    numbered = {}
    for kind, new_id in ids.items():
        client.flushall()
        with client.pipeline(transaction=False) as pipeline:
            for number in range(1, keys + 1):
                pipeline.set(f"query:{new_id()}", 1, ex=36_000)
                if number % 5000 == 0:
                    pipeline.execute()
        for name, options in commands.items():
            command = (CACHECTL, name, *options, "-u", server.url, "--max-load", 100)
            result = median([run(*command) for _ in range(3)])
            ratio = result.seconds / numbered.setdefault(name, result).seconds
            show(f"{name}, {kind}", result, f"{ratio:.1f}×")
    client.flushall()


def main() -> None:
    helps = [run(CACHECTL, "--help") for _ in range(15)]
    bare = median([run(sys.executable, "-c", "pass") for _ in range(15)])
    print(
        f"--help: {median(helps).seconds * 1000:.0f} ms; bare Python: {bare.seconds * 1000:.0f} ms"
    )
    with Sandbox() as sandbox:
        server = sandbox.redis()
        long_names(server)
        wordy_names(server)
        fill_mixed(server.client(), 0, 1_000_000)
        measure(server, 1_000_000, rounds=3)
        if "--quick" not in sys.argv:
            fill_mixed(server.client(), 1_000_000, 10_000_000)
            measure(server, 10_000_000, rounds=1)


if __name__ == "__main__":
    main()
