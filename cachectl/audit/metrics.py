"""The latest audit as Prometheus metrics."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cachectl.audit.judge import Audit
from cachectl.audit.rule import rules_for
from cachectl.findings.rule import SEVERITIES

_MOST_FAMILIES = 200
_NAME = "cachectl_audit"


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"{_NAME}_{name}", meaning, labels=labels)


class AuditMetrics(Collector):
    def __init__(self) -> None:
        self._latest: tuple[list[Metric], float] = [], 0  # replaced whole: another thread serves it

    def set(self, audit: Audit | None) -> None:
        """None is an audit that failed. Its figures go, so that no graph shows them as current."""
        if audit is None:
            self._latest = [], self._latest[1]
        else:
            self._latest = [*_families(audit), *_findings(audit), *_server(audit)], time.time()

    def collect(self) -> Iterator[Metric]:
        metrics, at_s = self._latest
        yield GaugeMetricFamily(f"{_NAME}_up", "Whether the last audit worked", bool(metrics))
        yield GaugeMetricFamily(
            f"{_NAME}_last_success_timestamp_seconds", "When an audit last worked", at_s
        )
        yield from metrics


def _families(audit: Audit) -> Iterator[Metric]:
    totals: dict[tuple[str, str], Counter[str]] = {}
    keyspace = audit.snapshot.keyspace
    for place, stats in enumerate(keyspace.families):
        labels: tuple[str, str] = (
            (stats.pattern, stats.family.kind) if place < _MOST_FAMILIES else ("*", "unknown")
        )
        totals.setdefault(labels, Counter()).update(
            keys=stats.keys, bytes=stats.bytes or 0, lasting=stats.lasting
        )
    keys = _gauge("family_keys", "Keys, estimated from a sample", "family", "kind")
    memory = _gauge("family_memory_bytes", "Memory, estimated from a sample", "family", "kind")
    covered = _gauge("family_ttl_ratio", "The share of its keys that expire", "family", "kind")
    for labels, counts in totals.items():
        keys.add_metric(labels, counts["keys"])
        covered.add_metric(labels, 1 - counts["lasting"] / counts["keys"])
        if "sizes" not in keyspace.missing:
            memory.add_metric(labels, counts["bytes"])
    yield from (keys, memory, covered)
    examined = (1 - keyspace.unseen_share) / keyspace.weight
    yield GaugeMetricFamily(f"{_NAME}_sample_ratio", "The share examined", examined)
    about = "The share of keys that the server would not show"
    yield GaugeMetricFamily(f"{_NAME}_unseen_ratio", about, keyspace.unseen_share)


def _findings(audit: Audit) -> Iterator[Metric]:
    counts = Counter((finding.rule, finding.severity) for finding in audit.findings)
    doubted = {each.rule for each in audit.unchecked}
    findings = _gauge("findings", "Findings that are not waived", "rule", "severity")
    unchecked = _gauge("unchecked", "1 if the rule could not be fully checked", "rule")
    for rule in rules_for(audit.snapshot):
        unchecked.add_metric([rule.id], rule.id in doubted)
        for severity in SEVERITIES:
            findings.add_metric([rule.id, severity], counts[rule.id, severity])
    yield from (findings, unchecked)


def _server(audit: Audit) -> Iterator[Metric]:
    for kind, name, meaning, figure in (
        (GaugeMetricFamily, "used_memory_bytes", "Of all shards", "used_memory"),
        (GaugeMetricFamily, "maxmemory_bytes", "0 with no limit", "maxmemory"),
        (CounterMetricFamily, "evicted_keys", "By the server", "evicted_keys"),
    ):
        if (number := audit.snapshot.total_if_shown(figure)) is not None:
            yield kind(f"{_NAME}_{name}", meaning, number)
