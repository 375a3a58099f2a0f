from collections.abc import Iterator

from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.units import plural


def judge(evidence: Evidence) -> Iterator[Verdict]:
    if outage := evidence.probes.get("outage"):
        lost = outage.errors.total() + outage.unfinished
        reason = (
            f"With Redis dead, then frozen, {lost:,} of {plural(outage.requests, 'read')} failed; "
            f"p99 {outage.latency_ms['p99']:,.0f} ms."
        )
        advice = "Reads must reach the loader in time; check load_timeout and max_loads."
        yield Verdict("fail" if lost else "pass", "app", reason, advice)
    yield from evidence.settings(
        lambda s: s.breaker_failures,
        "reads fall back behind a breaker",
        "there is no breaker, so every read waits for a frozen Redis",
        "breaker_failures=3",
    )
    yield from evidence.settings(
        lambda s: s.max_loads, "", "nothing caps the loads in an outage", "max_loads=32", "warn"
    )


GATE = Gate(
    id="graceful-failure",
    holds_when="With Redis dead or frozen, reads fall back behind a breaker.",
    settled_by="add --app MODULE:ATTR, or attest to an outage drill.",
    judge=judge,
    probe="outage",
)
