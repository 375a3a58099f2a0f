"""The checklist as a document, as JSON data and as the cases of a CI report."""

from collections import Counter
from collections.abc import Iterator

from cachectl.audit.details import keyspace_blocks
from cachectl.audit.document import coverage, title
from cachectl.checklist.evidence import Evidence, Status, Verdict
from cachectl.checklist.gate import Checklist, GateResult
from cachectl.config import Attestation, Waiver
from cachectl.findings import fix_lines
from cachectl.keynames.masking import mask
from cachectl.report.ci import Case, Suite
from cachectl.report.model import Block, Callout, Document, Heading, Paragraph, Table, Tone
from cachectl.units import format_duration, plural

_MOST_SHOWN = 5
_TONES: dict[Status, Tone] = {"fail": "critical", "warn": "warning", "unknown": "info"}


def _sources(result: GateResult) -> list[str]:
    excused = ["config"] if result.status in ("attested", "waived") else []
    return list(dict.fromkeys([*(verdict.source for verdict in result.deciding), *excused]))


def _expiry(excuse: Waiver | Attestation) -> str:
    kind, subject = "attestation", excuse.gate
    if isinstance(excuse, Waiver):
        kind, subject = "waiver", excuse.gate or excuse.rule
    return f"The {kind} of {subject} expired after {excuse.until}."


def _too_long(attestation: Attestation) -> str:
    return (
        f"The attestation of {attestation.gate} does not count: {attestation.until} is over a "
        "year ahead."
    )


def _verdict(checklist: Checklist) -> tuple[str, Tone]:
    under = " under --strict" if checklist.strict else ""
    if not checklist.passed:
        return f"Failed{under}", "critical"
    if checklist.evidence.snapshot.keyspace.mostly_unseen:
        return "No gate failed, but most keys were not examined", "warning"
    if unknown := sum(result.status == "unknown" for result in checklist.gates):
        return (
            f"No gate failed, but {unknown} of {len(checklist.gates)} could not be checked",
            "warning",
        )
    return f"Passed{under}", "good"


def checklist_data(checklist: Checklist) -> dict[str, object]:
    keyspace = checklist.evidence.snapshot.keyspace
    return {
        "command": "checklist",
        "passed": checklist.passed and not keyspace.mostly_unseen,
        "strict": checklist.strict,
        "gates": [
            {
                "id": result.gate.id,
                "status": result.status,
                "reason": result.reason,
                "blocks": result.blocks,
                "sources": _sources(result),
                "advice": result.advice,
                "fix": "\n".join(result.fix),
                "evidence": [
                    {"source": each.source, "status": each.status, "reason": each.reason}
                    for each in result.verdicts
                ],
            }
            for result in checklist.gates
        ],
        "expired": [_expiry(each) for each in checklist.expired],
        "ignored_attestations": [_too_long(each) for each in checklist.too_long],
        "unused_waivers": [each.gate for each in checklist.unused],
        "keyspace": {n: getattr(keyspace, n) for n in ("keys", "examined", "complete")},
    }


def checklist_suite(checklist: Checklist, anchor: str) -> Suite:
    cases = [
        Case(
            result.gate.id,
            "failed" if result.blocks else "passed" if result.status == "pass" else "skipped",
            f"{result.status}: {result.reason}",
            [*filter(None, [result.advice]), *result.fix],
            "error" if result.blocks else "warning" if result.status in _TONES else "note",
            checked=result.blocks or result.status == "warn",
        )
        for result in checklist.gates
    ]
    descriptions = {result.gate.id: result.gate.holds_when for result in checklist.gates}
    for waiver in checklist.blocking_waivers:
        advice = ["Remove it, or give it a new date."]
        cases.append(Case("expired-waiver", "failed", _expiry(waiver), advice, "error"))
        descriptions["expired-waiver"] = "No waiver has expired."
    return Suite("cachectl.checklist", cases, descriptions, anchor)


def checklist_document(checklist: Checklist, *, charts: bool = False) -> Document:
    gates, evidence = checklist.gates, checklist.evidence
    counts = Counter(result.status for result in gates)
    tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    verdict, tone = _verdict(checklist)
    rows = [(result.gate.id, result.status, _summary(result)) for result in gates]
    blocks: list[Block] = [
        Paragraph(f"{verdict}: {tally}.", tone),
        *coverage(evidence.snapshot),
        *(Paragraph(text, "quiet") for text in _other_evidence(evidence)),
        *(Paragraph(_expiry(each), "warning") for each in checklist.expired),
        *(Paragraph(_too_long(each), "warning") for each in checklist.too_long),
        *(Paragraph(f"The waiver of {each.gate} is not needed.") for each in checklist.unused),
        Table(("Gate", "Status", "Evidence"), rows, text_columns=3, whole_columns=2),
        *(
            callout
            for status in _TONES
            for r in gates
            if r.status == status
            for callout in _callouts(r, evidence.everything)
        ),
    ]
    if charts:
        blocks += _charts(evidence)
    return Document(f"Checklist for {title(evidence.snapshot)}", blocks)


def _charts(evidence: Evidence) -> Iterator[Block]:
    yield from keyspace_blocks(evidence.audit, mask, evidence.everything)
    if runs := list(evidence.probes.values()):
        from cachectl.stampede.document import latency_bars, timelines

        yield Heading("Probes of the app's cache: calls at the origin, and latency")
        yield from (*timelines(runs), *latency_bars(runs))


def _summary(result: GateResult) -> str:
    if result.status in _TONES and result.deciding:
        return f"[{', '.join(_sources(result))}] See below."
    if result.status in _TONES:
        return f"None. {result.advice}"
    reason = result.deciding[0].reason if result.status == "pass" else result.reason
    return f"[{', '.join(_sources(result))}] {reason}"


def _callouts(result: GateResult, everything: bool) -> Iterator[Callout]:
    by_advice: dict[str, list[Verdict]] = {}
    for verdict in result.deciding:
        by_advice.setdefault(verdict.advice or result.advice, []).append(verdict)
    for advice, verdicts in by_advice.items():
        shown = verdicts if everything else verdicts[:_MOST_SHOWN]
        reasons = list(dict.fromkeys(verdict.reason for verdict in shown))
        if len(verdicts) > len(shown):
            reasons.append(f"And {len(verdicts) - len(shown)} more.")
        fix = fix_lines.shown(fix_lines.merged(verdict.fix for verdict in shown), everything)
        tone, label = _TONES[result.status], result.status.upper()
        yield Callout(tone, label, result.gate.id, reasons, advice, fix)


def _other_evidence(evidence: Evidence) -> Iterator[str]:
    snapshot = evidence.snapshot
    used = [plural(len(snapshot.reports), "running client")] if snapshot.reports else []
    if evidence.probes:
        used.append("probes of the app's cache")
    if traffic := snapshot.observed:
        used.append(f"{format_duration(round(traffic.seconds, 1))} of traffic ({traffic.method})")
    if evidence.follower:
        used.append("Postgres")
    if evidence.stale:
        used.append("the stale checks")
    if evidence.edge:
        used.append("the edge_urls")
    if used:
        yield f"Other evidence: {'; '.join(used)}."
    yield from traffic.notes + traffic.gaps if traffic else ()
