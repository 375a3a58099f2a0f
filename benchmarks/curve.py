"""The hit rates that `size --observe` predicts, beside real servers of each size.

Run: python -m benchmarks.curve [FILE...], with traces as for benchmarks.tier.
"""

import datetime
import itertools
import json
import lzma
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import CACHECTL, run
from cachectl.sandbox import Sandbox

FACTORS = (0.5, 1, 1.5, 2)
_RATE, _STEP = 2000, 20
_WARM_UP_S, _OBSERVE_S = 45, 60
# Cache-aside. A script keeps the load light enough for eight servers on two cores.
_REPLAY = """
local hits, value = 0, string.rep('v', ARGV[1])
for i = 3, #ARGV do
  local key = 'item:' .. ARGV[i]
  if redis.call('GET', key) then hits = hits + 1
  else redis.call('SET', key, value, 'EX', ARGV[2]) end
end
return hits
"""


def zipf() -> Iterator[int]:
    weights, rng = 1 / np.arange(1, 100_001) ** 0.9, np.random.default_rng(1)
    while True:
        yield from rng.choice(len(weights), 100_000, p=weights / weights.sum()).tolist()


def compare(title: str, keys: Iterator[int], value_bytes: int, ttl_s: int = 86_400) -> list[str]:
    with Sandbox() as sandbox:
        servers = {
            (policy, factor): sandbox.redis(
                f"maxmemory {int(factor * (12 << 20))}", f"maxmemory-policy allkeys-{policy}"
            )
            for policy in ("lru", "lfu")
            for factor in FACTORS
        }
        scripts = {case: each.client().register_script(_REPLAY) for case, each in servers.items()}
        log: list[tuple[float, dict[tuple[str, float], int]]] = []
        done, starts = threading.Event(), {}

        def replay() -> None:
            began = time.monotonic()
            for step in itertools.count():
                if done.wait(max(began + step * _STEP / _RATE - time.monotonic(), 0)):
                    return
                arguments = [value_bytes, ttl_s, *itertools.islice(keys, _STEP)]
                log.append((time.time(), {c: s(args=arguments) for c, s in scripts.items()}))

        def predict(policy: str) -> dict[float, dict]:
            words = ("--observe", _OBSERVE_S, "--yes", "--format", "json")
            output = run(CACHECTL, "size", "-u", servers[policy, 1].url, *words).output
            report = json.loads(output)
            starts[policy] = datetime.datetime.fromisoformat(report["observed"]["from"]).timestamp()
            return {point["factor"]: point for point in report["curve"]}

        with ThreadPoolExecutor(3) as threads:
            replaying = threads.submit(replay)
            try:
                time.sleep(_WARM_UP_S)
                curves = dict(
                    zip(("lru", "lfu"), threads.map(predict, ("lru", "lfu")), strict=True)
                )
            finally:
                done.set()
            replaying.result()
    lines = []
    for policy, curve in curves.items():
        cells = []
        window = [hits for at_s, hits in log if 0 <= at_s - starts[policy] < _OBSERVE_S]
        for factor in FACTORS:
            real = sum(hits[policy, factor] for hits in window) / (_STEP * len(window))
            predicted = curve[factor]["hit_rate"]
            off = curve[factor]["reason"] or f"{(predicted - real) * 100:+.1f}"
            cells.append(f"{factor:g}×: {real:.1%} {off}")
        lines.append(f"{title}, {policy}:".ljust(26) + "   ".join(cells))
    return lines


def main() -> None:
    cases = [("Zipf", zipf(), 1700), ("Zipf, TTL 20 s", zipf(), 1700, 20)]
    for path in map(Path, sys.argv[1:]):
        keys = np.frombuffer(lzma.decompress(path.read_bytes()), ">u4").tolist()
        cases.append((path.name.partition(".")[0], itertools.cycle(keys), 5000))
    print("The real hit rate, and how many points the prediction is off")
    with ThreadPoolExecutor(len(cases)) as threads:
        for lines in threads.map(lambda case: compare(*case), cases):
            print("\n".join(lines), flush=True)


if __name__ == "__main__":
    main()
