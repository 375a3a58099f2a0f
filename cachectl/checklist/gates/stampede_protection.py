from collections.abc import Iterator

from cachectl.checklist import service_runs
from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.checklist.gather import PROBE_PROCESSES
from cachectl.checklist.ways import ADD_APP, ATTEST, add_service_run, observe
from cachectl.units import plural


def judge(evidence: Evidence) -> Iterator[Verdict]:
    cold = evidence.probes.get("cold")
    if cold and cold.origin_calls:
        loads = plural(cold.origin_calls, "load")
        reason = f"{cold.requests} callers of a missing key caused {loads}."
        if cold.origin_calls == 1:
            yield Verdict("pass", "app", reason)
        else:
            yield Verdict("warn" if cold.origin_calls <= PROBE_PROCESSES else "fail", "app", reason)
    yield from evidence.settings(
        lambda s: s.singleflight and (s.lock or s.beta),
        "callers share a load",
        "a hot key loads more than once",
        "singleflight=True, lock=True",
    )
    yield from evidence.settings(
        lambda s: s.lock, "", "each process loads a cold key for itself", "lock=True", "warn"
    )
    yield from service_runs.cold(evidence)
    yield from evidence.findings("traffic", "stampede")
    # Callers that never meet at a missing key show nothing about what happens when they do.
    yield from evidence.seen_in_traffic(
        lambda signs: signs.shared_misses, "callers waited for another caller's load"
    )


GATE = Gate(
    id="stampede-protection",
    holds_when="Hot keys load once: callers in a process share a load, and processes use a lock or "
    "an early refresh.",
    settled_by=(ADD_APP, add_service_run("cold"), observe("while there is traffic"), ATTEST),
    judge=judge,
    probe="cold",
)
