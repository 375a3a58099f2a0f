"""Runs the rules over a snapshot, then applies the waivers."""

import datetime
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from cachectl.audit.questions import question
from cachectl.audit.rule import Rule, all_rules, rules_for
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.config import Config
from cachectl.findings import fix_lines
from cachectl.findings.assessment import Assessment, apply_waivers
from cachectl.findings.causes import by_cause
from cachectl.findings.rule import SEVERITIES, Finding, Limits, Unchecked, Verdicts
from cachectl.keyspace.summary import FamilySummary
from cachectl.servers.info import NotShown
from cachectl.traffic.document import load_data

# Among findings of one severity these come first: nothing else would have warned of them.
_LEADING = ("expiry-cliff", "lock-without-ttl", "evictable-state", "missing-ttl")


@dataclass(frozen=True)
class Audit(Assessment):
    snapshot: Snapshot

    @property
    def asked(self) -> list[FamilySummary]:
        """The families whose kinds some fix waits for."""
        return list({s.pattern: s for finding in self.findings for s in finding.asks}.values())

    @property
    def mostly_unchecked(self) -> bool:
        return len({each.rule for each in self.unchecked}) > len(rules_for(self.snapshot)) / 2

    def no_all_clear(self, *, is_gate: bool) -> str | None:
        """Why finding nothing would prove nothing.

        Some services never show their figures, and nor does a dump. A report of all their keys is
        still the whole of what can be had, so only a gate on a live server must not pass.
        """
        snapshot = self.snapshot
        if not snapshot.keyspace.keys and snapshot.other_databases():
            return f"database {snapshot.db} is empty, and others hold keys (-n chooses one)"
        if is_gate and self.mostly_unchecked and not snapshot.dump:
            return "most rules could not be checked"
        return None


def judge(snapshot: Snapshot, config: Config, today: datetime.date) -> Audit:
    nodes = (replace(node, declared_ram_bytes=config.machine_memory) for node in snapshot.nodes)
    snapshot = replace(snapshot, nodes=tuple(nodes))
    rules = rules_for(snapshot)
    verdicts = [
        replace(verdict, rule=rule.id)
        for rule in rules
        for verdict in _run(rule, snapshot, rule.limits(config.thresholds.get(rule.id, {})))
    ]
    findings = [_placed(verdict) for verdict in verdicts if isinstance(verdict, Finding)]
    unchecked = tuple(dict.fromkeys(v for v in verdicts if isinstance(v, Unchecked)))
    ran = {rule.id for rule in rules}
    doubted = {each.rule for each in unchecked} | (all_rules().keys() - ran)
    waivers = [waiver for waiver in config.waivers if waiver.rule in all_rules()]
    standing, uses = apply_waivers(findings, waivers, doubted, today)
    costed = sorted((_with_cost(each, snapshot) for each in standing), key=_cost, reverse=True)
    ranked = tuple(sorted(by_cause(costed), key=_rank))
    return _with_question(Audit(ranked, unchecked, uses, snapshot))


def _with_question(audit: Audit) -> Audit:
    """It is asked once, under missing-ttl if that waits for it, or else in the worst finding."""
    findings = list(audit.findings)
    asking = [place for place, finding in enumerate(findings) if finding.asks]
    if asking:
        place = max(asking, key=lambda place: (findings[place].rule == "missing-ttl", -place))
        fix = [*findings[place].fix, *question(audit.asked, audit.snapshot)]
        findings[place] = replace(findings[place], fix=fix)
    return replace(audit, findings=tuple(findings))


def _placed(finding: Finding) -> Finding:
    if not any(isinstance(step, fix_lines.Setting) for step in finding.fix):
        return finding
    where = (
        "(CONFIG SET is not allowed here: use redis.conf, or your provider's settings. Add "
        "--provider to see what your provider calls them.)"
    )
    return replace(finding, advice=f"{finding.advice} {where}", fix=list(map(str, finding.fix)))


def _with_cost(finding: Finding, snapshot: Snapshot) -> Finding:
    for each in snapshot.observed.families if snapshot.observed else ():
        if each.load_time and each.family.pattern == finding.family:
            return replace(finding, evidence={**finding.evidence, **load_data(each)})
    return finding


def _cost(finding: Finding) -> float:
    """The loads that its families were seen to keep under way."""
    costs = (part.evidence.get("loads_in_flight") for part in finding.parts or [finding])
    return sum(cost for cost in costs if isinstance(cost, float))


def _rank(finding: Finding) -> tuple[int, float, int, str, bool]:
    lead = _LEADING.index(finding.rule) if finding.rule in _LEADING else len(_LEADING)
    return (
        -SEVERITIES.index(finding.severity),
        -_cost(finding),
        lead,
        finding.rule,
        bool(finding.asks),
    )


def _run(rule: Rule, snapshot: Snapshot, limits: Limits) -> Iterator[Finding | Unchecked]:
    lacks = [_lack(rule, node, snapshot) for node in snapshot.nodes]
    yield from (Unchecked(reason) for reason in lacks if reason)
    if rule.check and not any(lacks):
        yield from _as_far_as_shown(rule.check, snapshot, limits)
    if rule.check_node:
        alike: dict[object, list[tuple[NodeSnapshot, Finding]]] = {}
        for node, lack in zip(snapshot.nodes, lacks, strict=True):
            verdicts = _as_far_as_shown(rule.check_node, node, snapshot, limits)
            for verdict in [] if lack else verdicts:
                if isinstance(verdict, Unchecked):
                    yield verdict
                else:
                    sameness = verdict.severity, verdict.family, verdict.advice
                    alike.setdefault(sameness, []).append((node, verdict))
        yield from (_merged(found, snapshot) for found in alike.values())


def _as_far_as_shown(check: Callable[..., Verdicts], *arguments: object) -> Verdicts:
    try:
        yield from check(*arguments)
    except NotShown as error:
        yield Unchecked(str(error))


def _lack(rule: Rule, node: NodeSnapshot, snapshot: Snapshot) -> str | None:
    keyspace = snapshot.keyspace
    missing = node.missing | keyspace.missing
    if keyspace.gaps and not keyspace.examined:
        missing["keys"] = f"no key could be examined: {keyspace.gaps[0]}"
    if snapshot.observed and snapshot.observed.method not in ("exact", "estimated"):
        missing["signs"] = " ".join(snapshot.observed.notes[:1])
    elif snapshot.observed and snapshot.observed.mostly_unseen:
        missing["signs"] = snapshot.observed.mostly_unseen
    elif snapshot.observed and not any(snapshot.signs()):
        missing["signs"] = "no cache key was used while traffic was observed"
    if snapshot.filters_problem:
        missing["filters"] = snapshot.filters_problem
    for part in (*(["info"] if rule.fields else []), *rule.parts):
        if part in missing:
            return missing[part]
    if "maxmemory_policy" in rule.fields and node.policy and node.reach is None:
        return f"what the policy '{node.policy}' evicts is not known"
    return node.info.lacks(*rule.fields)


def _merged(found: list[tuple[NodeSnapshot, Finding]], snapshot: Snapshot) -> Finding:
    node, first = found[0]
    if snapshot.mode != "cluster":
        return first
    others = f" and {len(found) - 1} more" if len(found) > 1 else ""
    return replace(
        first,
        message=f"{node.endpoint}{others}: {first.message}",
        evidence={**first.evidence, "nodes": [str(each.endpoint) for each, _ in found]},
        fix=fix_lines.merged(finding.fix for _, finding in found),
        limit_bytes=max((f.limit_bytes or 0 for _, f in found), default=0) or None,
    )
