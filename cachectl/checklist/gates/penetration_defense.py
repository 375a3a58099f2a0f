from collections.abc import Iterator

from cachectl.checklist import service_runs
from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.checklist.gather import PROBE_PROCESSES
from cachectl.checklist.ways import ADD_APP, ATTEST, add_service_run, observe
from cachectl.stampede.schedule import REPEATED_ABSENT
from cachectl.units import plural


def judge(evidence: Evidence) -> Iterator[Verdict]:
    snapshot = evidence.snapshot
    # Bloom guards are defence enough only where they are seen at work in every family that misses.
    missing = [s for report in snapshot.reports for s in report.stats.families.values() if s.misses]
    turned_away = sum(s.turned_away for s in missing) if all(s.turned_away for s in missing) else 0
    if turned_away:
        yield Verdict("pass", "clients", f"Bloom guards turned away {plural(turned_away, 'id')}.")
    else:
        yield from evidence.settings(
            lambda s: s.not_found_ttl,
            "absent ids get a not-found entry",
            "absent ids are never cached",
            "not_found_ttl=30",
        )
    if probe := evidence.probes.get("penetration"):
        loads = probe.repeated_absent_calls
        reason = (
            f"{REPEATED_ABSENT} absent ids, read over and over, caused {plural(loads, 'load')}."
        )
        if loads <= 2 * PROBE_PROCESSES * REPEATED_ABSENT:
            yield Verdict("pass", "app", reason)
        elif not turned_away:
            yield Verdict("fail", "app", reason)
    yield from service_runs.penetration(evidence)
    yield from evidence.findings("server", "bloom-not-current", "bloom-overfull", status="warn")
    yield from evidence.findings("traffic", "penetration")
    yield from evidence.seen_in_traffic(
        lambda signs: signs.not_found_stores, "not-found answers were stored"
    )


GATE = Gate(
    id="penetration-defense",
    holds_when="Absent ids get a not-found entry, or a Bloom guard turns them away.",
    settled_by=(
        ADD_APP,
        add_service_run("penetration"),
        observe("while absent ids are read"),
        ATTEST,
    ),
    judge=judge,
    probe="penetration",
)
