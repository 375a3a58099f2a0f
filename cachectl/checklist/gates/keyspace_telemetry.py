from collections.abc import Iterator

from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.checklist.ways import SET_METRICS_URL, Way
from cachectl.units import plural


def judge(evidence: Evidence) -> Iterator[Verdict]:
    snapshot = evidence.snapshot
    if snapshot.published:
        clients = plural(len(snapshot.reports), "running client")
        families = plural(len(snapshot.published), "family", "families")
        yield Verdict("pass", "clients", f"Hits, misses and latency of {families}, from {clients}.")
    if not evidence.config.metrics_url:
        yield from evidence.settings(
            lambda s: s.publish_interval, "", "counters are not published", "publish_interval=2"
        )
    elif evidence.exporter_problem:
        reason = f"The config's metrics_url {evidence.exporter_problem}."
        fix = [snapshot.paste.cachectl("hitrate", "--serve")]
        yield Verdict("fail", "exporter", reason, "Serve cache.collector() there, or run:", fix)
    else:
        yield Verdict("pass", "exporter", "The config's metrics_url exports hits by family.")


GATE = Gate(
    id="keyspace-telemetry",
    holds_when="Hits, misses and latency are exported by key family.",
    settled_by=(Way("run the checklist while the application is running"), SET_METRICS_URL),
    judge=judge,
)
