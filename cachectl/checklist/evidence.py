"""Everything that the gates may look at, and what they say about it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from cachectl.audit.judge import Audit
from cachectl.audit.snapshot import Snapshot
from cachectl.config import Config
from cachectl.findings import causes, fix_lines
from cachectl.findings.assessment import Assessment
from cachectl.protocol.settings import Settings
from cachectl.stale.document import advice_for, fix_for, summary
from cachectl.traffic.result import LEAST_OBSERVED_S, Signs
from cachectl.units import plural

if TYPE_CHECKING:
    from cachectl.discover.result import Mapped
    from cachectl.follow.status import Status as FollowerStatus
    from cachectl.stale.inspection import Staleness
    from cachectl.stampede.http.saved import SavedStampede
    from cachectl.stampede.result import Run

Status = Literal["pass", "warn", "fail", "unknown", "attested", "waived", "not-applicable"]
Source = Literal[
    "keyspace",
    "server",
    "clients",
    "app",
    "traffic",
    "postgres",
    "exporter",
    "config",
    "stale",
    "discover",
    "edge",
    "stampede",
]

_ENOUGH_SIGHTINGS = 5


@dataclass(frozen=True)
class Verdict:
    """What one piece of evidence says of a gate."""

    status: Status
    source: Source
    reason: str
    advice: str = ""
    fix: Sequence[str] = ()
    only_absence: bool = False  # a failure that another system, attested to, could explain


@dataclass(frozen=True)
class Evidence:
    audit: Audit
    config: Config
    everything: bool = False  # whether the report names every family
    prefix: str = ""  # of the keys of the application that is judged
    app: Settings | None = None
    probes: Mapping[str, "Run"] = field(default_factory=dict)  # of the app, by scenario
    follower: "FollowerStatus | None" = None
    # By table: a template, and whether it names keys that are known to be cache.
    suggested_templates: Mapping[str, tuple[str, bool]] = field(default_factory=dict)
    # The families that a discovery mapped to each critical table. None if it was not run.
    caching: Mapping[str, Sequence["Mapped"]] | None = None
    discovery_problem: str | None = None
    exporter_problem: str | None = None  # with the config's metrics_url
    exported_setup_fault: bool = False
    app_setup_fault: str | None = None
    stale: Sequence["Staleness"] = ()
    stale_problem: str | None = None  # why the config's checks were not run
    edge: Assessment | None = None  # of the config's edge_urls
    service_runs: Sequence["SavedStampede"] = ()

    @property
    def snapshot(self) -> Snapshot:
        return self.audit.snapshot

    def of_one_application(self, prefix: str) -> "Evidence":
        """Without the reports of the others on this Redis."""
        own = tuple(each for each in self.snapshot.reports if each.settings.prefix == prefix)
        audit = replace(self.audit, snapshot=replace(self.snapshot, reports=own))
        return replace(self, audit=audit, prefix=prefix)

    def findings(self, source: Source, *rules: str, status: Status = "fail") -> Iterator[Verdict]:
        """The audit's findings and doubts. It yields nothing if those rules are content."""
        most_named = None if self.everything else causes.MOST_NAMED
        for finding in self.audit.findings:
            if finding.rule in rules:
                reason = " ".join(causes.statements(finding, most_named))
                yield Verdict(status, source, reason, finding.advice, finding.fix)
        for use in self.audit.waivers:
            if use.status == "used" and use.waiver.rule in rules:
                reason = f"{use.findings[0].message} Waived until {use.waiver.until}"
                yield Verdict("waived", "config", f"{reason}: {use.waiver.reason}")
        for doubt in self.audit.unchecked:
            if doubt.rule in rules and status == "fail" and source != "traffic":
                yield Verdict("unknown", source, f"Not checked: {doubt.reason}.")

    def settings(
        self,
        holds: Callable[[Settings], object],
        good: str,
        bad: str,
        fix: str,
        status: Status = "fail",
    ) -> Iterator[Verdict]:
        """Judges the library's settings in the app and in the running processes.

        `good` and `bad` follow a subject such as "In the app's cache". An empty `good` is silent.
        """
        running = [report.settings for report in self.snapshot.reports]
        groups: list[tuple[Source, list[Settings]]] = [("clients", running)]
        for source, group in [("app", [self.app]), *groups] if self.app else groups:
            failing = sum(not holds(each) for each in group)
            count = plural(failing or len(group), "running client")
            where = "In the app's cache" if source == "app" else f"In {count}"
            if failing:
                advice = "Change the cache's settings:"
                steps = fix_lines.code(f"Cache(url, {fix})")
                yield Verdict(status, source, f"{where}, {bad}.", advice, steps)
            elif group and good:
                yield Verdict("pass", source, f"{where}, {good}.")

    def seen_in_traffic(self, sign: Callable[[Signs], int], good: str) -> Iterator[Verdict]:
        """A pass, if the defence was seen at work. That nothing went wrong is no evidence."""
        count = sum(sign(signs) for _, signs in self.snapshot.signs())
        observed = self.snapshot.observed
        if not observed or observed.mostly_unseen:
            return
        if count >= _ENOUGH_SIGHTINGS and observed.seconds >= LEAST_OBSERVED_S:
            yield Verdict("pass", "traffic", f"In observed traffic, {count:,} {good}.")

    def staleness(self) -> Iterator[Verdict]:
        """What the config's stale_checks found."""
        if self.stale_problem:
            yield Verdict(
                "unknown", "stale", f"The stale checks were not run: {self.stale_problem}."
            )
        for each in self.stale:
            reason = f"{each.template}: {summary(each)}"
            if each.stale:
                fix = fix_for(each, self.snapshot.paste)
                yield Verdict("fail", "stale", reason, advice_for(each), fix)
            elif each.judged < _ENOUGH_SIGHTINGS or each.mostly_unknown or each.failure:
                advice = "Too few entries were compared to tell. cachectl stale says why."
                yield Verdict("unknown", "stale", reason, advice)
            elif each.unseen_fields:
                advice = (
                    "Make the query return the field in the format that the cache uses, or list it "
                    "in ignore_fields."
                )
                yield Verdict("unknown", "stale", reason, advice)
            else:
                yield Verdict("pass", "stale", reason)
