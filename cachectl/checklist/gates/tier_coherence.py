from collections.abc import Iterator

from cachectl.checklist.evidence import Evidence, Status, Verdict
from cachectl.checklist.gate import Gate
from cachectl.checklist.ways import ADD_APP, Way
from cachectl.findings.assessment import Assessment
from cachectl.findings.rule import Severity

_LONGEST_S = 5
_STATUS: dict[Severity, Status] = {"critical": "fail", "warning": "warn", "info": "pass"}


def judge(evidence: Evidence) -> Iterator[Verdict]:
    in_process = list(
        evidence.settings(
            lambda s: s.local_ttl <= _LONGEST_S or s.bus,
            f"in-process copies last at most {_LONGEST_S} s, or are dropped when their key is "
            "evicted",
            f"in-process copies last over {_LONGEST_S} s, and are not dropped when their key is "
            "evicted",
            "local_ttl=1, bus=True",
        )
    )
    yield from in_process
    if evidence.edge:
        yield from _edge(evidence.edge, alone=not in_process)


def _edge(edge: Assessment, *, alone: bool) -> Iterator[Verdict]:
    """Sound pages say nothing of the copies in a process, so `alone` they cannot pass the gate."""
    for finding in edge.findings:
        status = _STATUS[finding.severity]
        if status != "pass" or not alone:
            yield Verdict(status, "edge", finding.message, finding.advice, finding.fix)
    for use in edge.waivers:
        if use.status == "used" and not alone:
            until = f"Waived until {use.waiver.until}: {use.waiver.reason}"
            yield Verdict("waived", "config", f"{use.findings[0].message} {until}")
    for reason in dict.fromkeys(each.reason for each in edge.unchecked):
        yield Verdict("unknown", "edge", f"Not checked: {reason}.", "cachectl edge says more.")
    if alone:
        yield Verdict(
            "unknown",
            "edge",
            "Checking the edge_urls does not show how long the application keeps in-process "
            "copies.",
        )
    elif not (edge.findings or edge.unchecked):
        yield Verdict("pass", "edge", "The edge_urls have no finding.")


GATE = Gate(
    id="tier-coherence",
    holds_when="In-process copies live 5 s at most, or follow an invalidation bus; and the "
    "config's edge_urls are cached safely.",
    settled_by=(ADD_APP, Way("attest to how the application keeps in-process copies")),
    judge=judge,
)
