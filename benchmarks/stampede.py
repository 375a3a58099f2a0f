"""The load generator's ceiling, and XFetch against theory. Run: python -m benchmarks.stampede"""

import json
import math

from benchmarks.harness import CACHECTL, run, show
from cachectl.sandbox import Sandbox
from cachectl.sandbox.binaries import redis_program


def stampede(server, *options):
    command = (CACHECTL, "stampede-test", "-u", server.url, "--format", "json")
    return json.loads(run(*command, "--scenario", "expiry", *options).output)["runs"][0]


def main() -> None:
    with Sandbox() as sandbox:
        server = sandbox.redis()
        show("stampede-test with no options", run(CACHECTL, "stampede-test", "-u", server.url))
        peer = run(redis_program("redis-benchmark"), "-p", server.port, "-t", "get", "--csv")
        peer_rate = float(peer.output.splitlines()[-1].split(",")[1].strip('"'))
        print(f"redis-benchmark GET: {peer_rate:,.0f}/s")
        for strategy in ("full", "naive"):
            for rate in (5, 10, 15, 20, 30, 40, 60, 80, 100):
                load = ("--rate", f"{rate}k", "--duration", 5, "--ttl", 60, "--processes", 2)
                result = stampede(server, "--strategy", strategy, *load)
                achieved, p99 = result["achieved_per_second"], result["latency_ms"]["p99"]
                verdict = "fell behind" if result["fell_behind"] else "held"
                figures = f"{achieved:,.0f}/s ({achieved / peer_rate:.2f}×), p99 {p99:.1f} ms"
                print(f"{strategy} at {rate},000/s: {verdict}, {figures}", flush=True)
                if result["fell_behind"]:
                    break
        xfetch(server)


def xfetch(server) -> None:
    load = ("--rate", 500, "--duration", 150, "--ttl", "550ms", "--origin-latency", "50ms")
    for seed, beta in enumerate((1, 1.5), 1):
        result = stampede(server, "--strategy", "xfetch", "--beta", beta, "--seed", seed, *load)
        mean, expiries = math.exp(1 / beta), result["expiries"]
        error = 1.96 * math.sqrt(mean * (mean - 1) / expiries)
        measured = f"{result['loads_per_expiry']:.2f} loads in each of {expiries} expiries"
        print(f"xfetch, β = {beta}: {measured}; theory {mean:.2f} ± {error:.2f}")


if __name__ == "__main__":
    main()
