"""The ceiling of `stampede-test --http`, beside wrk's. Run: python -m benchmarks.service"""

import json
import re
import shutil
import tempfile
from pathlib import Path

from benchmarks.harness import CACHECTL, run
from cachectl.sandbox import Sandbox
from cachectl.sandbox.binaries import install
from tests.web import nginx

_SECONDS = 5


def main() -> None:
    with Sandbox() as sandbox, tempfile.TemporaryDirectory() as folder:
        url = nginx(sandbox, Path(folder), f"return 200 {'x' * 1000};")
        wrk = shutil.which("wrk") or install("wrk") / "wrk"
        said = run(wrk, "-t1", "-c50", f"-d{_SECONDS}s", url).output
        peer = float(re.search(r"Requests/sec:\s*([\d.]+)", said)[1])
        print(f"wrk, as fast as it can: {peer:,.0f} a second")
        for rate in (2500, 5000, 7500, 10_000, 15_000):
            load = ("--scenario", "expiry", "--rate", rate, "--duration", _SECONDS, "--yes")
            done = run(
                CACHECTL, "stampede-test", "--http", url, *load, "--format", "json", exits=(0, 3)
            )
            (result,) = json.loads(done.output)["runs"]
            held = "fell behind" if result["fell_behind"] or result["stopped"] else "held"
            achieved, p99 = result["achieved_per_second"], result["latency_ms"]["p99"]
            print(f"{rate:,}/s: {held}; {achieved / peer:.2f}× wrk, p99 {p99:.1f} ms")


if __name__ == "__main__":
    main()
