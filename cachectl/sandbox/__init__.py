"""Private Redis and Postgres servers on loopback, for the demo, the tests and the benchmarks."""

from cachectl.sandbox.launcher import Sandbox

__all__ = ["Sandbox"]
