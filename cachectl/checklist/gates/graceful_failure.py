from collections import Counter, defaultdict
from collections.abc import Iterator

from cachectl.checklist import service_runs
from cachectl.checklist.evidence import Evidence, Source, Verdict
from cachectl.checklist.gate import Gate
from cachectl.checklist.ways import ADD_APP, Way, add_service_run
from cachectl.units import plural

_ENOUGH_CALLS = 5


def _own_errors(evidence: Evidence) -> Iterator[Verdict]:
    """Right settings prove nothing about a process whose reads fail."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for report in evidence.snapshot.reports:
        for pattern, stats in report.stats.families.items():
            totals[pattern].update(
                reads=stats.hits + stats.misses,
                raised=stats.load_errors + stats.timeouts,
                uncached=stats.redis_errors,
                unstorable=stats.encode_errors,
            )
    advice = "Look for the cause in the application's log."
    for pattern, counts in totals.items():
        most = max(_ENOUGH_CALLS, counts["reads"] / 2)
        for count, least, what in (
            (counts["unstorable"], 1, "had a value that cannot be stored"),
            (counts["raised"], most, "raised an error"),
            (counts["uncached"], most, "could not use Redis"),
        ):
            if count >= least:
                reason = f"{pattern}: in running clients, {plural(count, 'read')} {what}."
                yield Verdict("fail", "clients", reason, advice)


def _setup_faults(evidence: Evidence) -> Iterator[Verdict]:
    running = dict.fromkeys(report.stats.setup_fault for report in evidence.snapshot.reports)
    exported = "its metrics say so, and its log says why" if evidence.exported_setup_fault else ""
    faults: list[tuple[Source, str | None]] = [("clients", fault) for fault in running]
    faults += [("app", evidence.app_setup_fault), ("exporter", exported)]
    for source, fault in faults:
        if fault:
            reason = f"The application's cache is set up wrongly: {fault.rstrip('.')}."
            yield Verdict("fail", source, reason, "Fix that, and call cache.check() at start-up.")


def judge(evidence: Evidence) -> Iterator[Verdict]:
    yield from _setup_faults(evidence)
    yield from _own_errors(evidence)
    yield from evidence.settings(lambda s: s.enabled, "", "caching is turned off", "enabled=True")
    yield from service_runs.outage(evidence)
    if outage := evidence.probes.get("outage"):
        lost = outage.errors.total() + outage.unfinished
        reason = (
            f"With Redis dead, then frozen, {lost:,} of {plural(outage.requests, 'read')} failed. "
            f"The p99 latency was {outage.latency_ms['p99']:,.0f} ms."
        )
        advice = "Reads must reach the loader in time; check load_timeout and max_loads."
        yield Verdict("fail" if lost else "pass", "app", reason, advice)
    yield from evidence.settings(
        lambda s: s.breaker_failures,
        "a circuit breaker lets reads skip a failing Redis",
        "there is no circuit breaker, so every read waits for a frozen Redis",
        "breaker_failures=3",
    )
    yield from evidence.settings(
        lambda s: s.max_loads,
        "",
        "nothing limits the database loads in an outage",
        "max_loads=32",
        "warn",
    )


GATE = Gate(
    id="graceful-failure",
    holds_when="Reads work, and a circuit breaker sends them to the database when Redis is dead or "
    "frozen.",
    settled_by=(ADD_APP, add_service_run("outage"), Way("attest to an outage drill")),
    judge=judge,
    probe="outage",
)
