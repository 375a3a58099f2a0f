"""The follower's Prometheus metrics."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge


class FollowerMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.changes = self._counter("changes", "Row changes that were applied")
        self.evicted = self._counter("evicted_keys", "Keys that existed and were evicted")
        self.rebuilds = self._counter("rebuilds", "Filters built")
        self.errors = self._counter("errors", "Lost connections, refusals and failed builds")
        self.leader = self._gauge("leader", "1 while at work, 0 on standby or disconnected")
        self.backlog = self._gauge("backlog", "About how many rows wait in the outbox")
        self.problems = self._gauge("problems", "Broken triggers, columns, slots and filters")
        self.retained = self._gauge("slot_retained_bytes", "WAL that the replication slot keeps")
        self.retention_limit = self._gauge(
            "slot_limit_bytes", "The most WAL that the slot can keep before Postgres invalidates it"
        )
        self._leases = self._gauge("lease_seconds", "Time left of a filter's lease", "filter")
        self._caught_up_at = time.monotonic()
        lag = self._gauge("lag_seconds", "Time since the follower had last caught up")
        lag.set_function(lambda: time.monotonic() - self._caught_up_at)

    def _counter(self, name: str, meaning: str) -> Counter:
        return Counter(f"cachectl_follow_{name}", meaning, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"cachectl_follow_{name}", meaning, labels, registry=self.registry)

    def keep_up_with(self, behind_s: float | None) -> None:
        if behind_s is not None:
            self._caught_up_at = time.monotonic() - behind_s

    def lease(self, name: str, left_s: float) -> None:
        """It runs down by itself, as the lease does when the follower is stuck."""
        until = time.monotonic() + left_s
        self._leases.labels(name).set_function(lambda: max(until - time.monotonic(), 0))
