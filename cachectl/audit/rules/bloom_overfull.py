from cachectl import units
from cachectl.audit import fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.units import format_percent


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    for health in snapshot.filters:
        if health.filter and health.state == "ready" and health.fill > limits["fill"]:
            rate = health.present_error_rate
            yield Finding(
                "warning",
                f"The filter '{health.name}' is {format_percent(health.fill)} full, and lets "
                f"{format_percent(rate)} of absent ids through.",
                {"filter": health.name, "fill": health.fill, "error_rate": rate},
                "Build it again, which sizes it for today's rows:",
                [fixes.rebuild(snapshot, health)],
            )


RULE = Rule(
    id="bloom-overfull",
    severity="warning",
    what="A Bloom filter holds more ids than it was sized for.",
    why="Its answers stay safe, but it turns away fewer and fewer of the ids that do not exist.",
    fix="Build the filter again. 'cachectl follow run' does that by itself for the filters it "
    "keeps.",
    check=check,
    parts=("filters",),
    thresholds={"fill": Threshold("100%", units.parse_percent, "of its capacity")},
)
