"""What a gate is, and how its verdicts, attestations and waivers make one status."""

import datetime
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from cachectl.checklist.evidence import Evidence, Status, Verdict
from cachectl.checklist.names import GATE_IDS
from cachectl.checklist.ways import Way, advice_from
from cachectl.config import Attestation, Waiver
from cachectl.findings import fix_lines
from cachectl.servers.info import NotShown

# The first that any evidence gives is the gate's.
_PRECEDENCE: tuple[Status, ...] = ("fail", "warn", "unknown", "waived", "pass", "not-applicable")
_LONGEST_ATTESTATION = datetime.timedelta(366)


@dataclass(frozen=True, kw_only=True)
class Gate:
    id: str
    holds_when: str
    settled_by: Sequence[Way]  # the evidence to ask for, when there is none
    judge: Callable[[Evidence], Iterable[Verdict]]
    probe: str | None = None  # the stampede-test scenario that it wants --app put through


@dataclass(frozen=True)
class GateResult:
    gate: Gate
    status: Status
    reason: str
    deciding: Sequence[Verdict]
    verdicts: Sequence[Verdict]
    blocks: bool
    to_settle: str

    @property
    def advice(self) -> str:
        if self.status not in ("fail", "warn", "unknown"):
            return ""
        given = dict.fromkeys(verdict.advice for verdict in self.deciding if verdict.advice)
        return next(iter(given), self.to_settle)

    @property
    def fix(self) -> list[str]:
        return fix_lines.lines_of(fix_lines.merged(verdict.fix for verdict in self.deciding))


@dataclass(frozen=True)
class Checklist:
    evidence: Evidence
    strict: bool
    gates: Sequence[GateResult]
    expired: Sequence[Waiver | Attestation]
    unused: Sequence[Waiver]
    too_long: Sequence[Attestation]

    @property
    def blocking_waivers(self) -> list[Waiver]:
        return [each for each in self.expired if self.strict and isinstance(each, Waiver)]

    @property
    def passed(self) -> bool:
        return not self.blocking_waivers and not any(result.blocks for result in self.gates)


def all_gates(only: Sequence[str] = ()) -> list[Gate]:
    ids = [id_ for id_ in GATE_IDS if not only or id_ in only]
    names = (f"cachectl.checklist.gates.{id_.replace('-', '_')}" for id_ in ids)
    return [importlib.import_module(name).GATE for name in names]


def check(
    evidence: Evidence, today: datetime.date, *, strict: bool, only: Sequence[str] = ()
) -> Checklist:
    config = evidence.config
    gates = all_gates(only)
    results = [_result(gate, evidence, today, strict) for gate in gates]
    excuses: list[Waiver | Attestation] = [*config.waivers, *config.attestations]
    needless = {r.gate.id for r in results if r.status in ("pass", "attested", "not-applicable")}
    return Checklist(
        evidence,
        strict,
        results,
        expired=[each for each in excuses if each.until < today],
        unused=[each for each in config.waivers if each.gate in needless and each.until >= today],
        too_long=[a for a in config.attestations if a.until > today + _LONGEST_ATTESTATION],
    )


def _as_far_as_shown(gate: Gate, evidence: Evidence) -> Iterator[Verdict]:
    try:
        yield from gate.judge(evidence)
    except NotShown as error:
        yield Verdict("unknown", "server", f"This gate was not checked: {error}.")


def _result(gate: Gate, evidence: Evidence, today: datetime.date, strict: bool) -> GateResult:
    config, verdicts = evidence.config, list(_as_far_as_shown(gate, evidence))
    current = [a for a in config.attestations if a.gate == gate.id and a.until >= today]
    attestation = next((a for a in current if a.until <= today + _LONGEST_ATTESTATION), None)
    given = {verdict.status for verdict in verdicts}
    status: Status = next((each for each in _PRECEDENCE if each in given), "unknown")
    deciding = [verdict for verdict in verdicts if verdict.status == status]
    reasons = list(dict.fromkeys(verdict.reason for verdict in deciding))
    more = [f"And {len(reasons) - 3} more."] if len(reasons) > 3 else []
    reason = " ".join(reasons[:3] + more) or "There is no evidence either way."
    waiver = next((w for w in config.waivers if w.gate == gate.id and w.until >= today), None)
    against = any(v.status in ("fail", "warn") and not v.only_absence for v in verdicts)
    if attestation and status in ("fail", "unknown") and not against:
        status, reason = "attested", f"Attested until {attestation.until}: {attestation.reason}"
    elif waiver and status in ("fail", "warn", "unknown"):
        status, reason = "waived", f"{reason} Waived until {waiver.until}: {waiver.reason}"
    elif attestation and against:
        reason += " An attestation cannot override this evidence."
    to_settle = advice_from(gate.settled_by, evidence)
    if current and not attestation and status in ("fail", "unknown"):
        reason += f" The gate's attestation until {current[0].until} does not count."
        to_settle = (
            "An attestation can run for a year at most. Check that it is still true, and give it a "
            "nearer date."
        )
    blocks = status == "fail" or (strict and status in ("warn", "unknown"))
    return GateResult(gate, status, reason, deciding, verdicts, blocks, to_settle)
