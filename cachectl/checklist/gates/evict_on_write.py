from collections.abc import Iterator

from cachectl.checklist.coverage import uncovered
from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.checklist.ways import ADD_APP, ATTEST, LIST_STALE_CHECKS, observe
from cachectl.units import plural


def judge(evidence: Evidence) -> Iterator[Verdict]:
    if race := evidence.probes.get("race"):
        reason = f"Writes during loads left {plural(race.stale_reads or 0, 'stale read')}."
        yield Verdict("fail" if race.stale_reads else "pass", "app", reason)
    yield from evidence.settings(
        lambda s: s.refuse_stale_sets,
        "a loaded value is not stored if the key was evicted during the load",
        "a slow load can put an old value back after its key was evicted",
        "refuse_stale_sets=True",
    )
    yield from evidence.staleness()
    if evidence.stale and not (evidence.app or evidence.snapshot.reports):
        yield from uncovered(evidence)
    yield from evidence.findings("traffic", "update-in-place")
    yield from evidence.seen_in_traffic(lambda signs: signs.deletes, "cache keys were deleted")


GATE = Gate(
    id="evict-on-write",
    holds_when="Writes delete the key and never update it in place, and a slow load cannot put an "
    "old value back.",
    settled_by=(ADD_APP, observe("while rows change"), LIST_STALE_CHECKS, ATTEST),
    judge=judge,
    probe="race",
)
