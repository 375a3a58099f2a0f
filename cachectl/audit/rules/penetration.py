from cachectl import units
from cachectl.audit import fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Threshold, Unchecked, Verdicts
from cachectl.traffic.miss_advice import library_advice
from cachectl.traffic.result import LEAST_OBSERVED_S
from cachectl.units import plural


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    if snapshot.observed and snapshot.observed.seconds < LEAST_OBSERVED_S:
        yield Unchecked(
            "the observation was too short to see whether misses get filled; observe at least "
            f"{LEAST_OBSERVED_S + 1}s"
        )
    # A miss that a Bloom guard turned away is never filled, and reaches no database.
    guarded = [
        pattern
        for report in snapshot.reports
        for pattern, stats in report.stats.families.items()
        if stats.turned_away
    ]
    for each, signs in snapshot.signs(("cache", "unknown")):
        unfilled = signs.unfilled_misses
        least = max(limits["misses"], limits["share"] * each.misses, 1)
        if unfilled < least or each.family.pattern in guarded:
            continue
        if advice := library_advice(each):
            yield Finding(
                "warning",
                f"{each.family.pattern}: cachectl.client did not store {plural(unfilled, 'load')}.",
                {"unfilled_misses": unfilled, "misses": each.misses},
                advice,
                fix_lines.comment("The application's log names the function and the cause."),
                each.family.pattern,
            )
        elif each.family.kind == "unknown":
            yield Unchecked(
                f"{each.family.pattern} has misses after which nothing is stored, but may not be "
                "cache"
            )
        else:
            yield Finding(
                "warning",
                f"{each.family.pattern}: {unfilled:,} of {plural(each.misses, 'miss', 'misses')} "
                "were never followed by a write of the key.",
                {"unfilled_misses": unfilled, "misses": each.misses},
                "Ids that do not exist reach the database every time. Cache 'not found' too:",
                fixes.in_application(snapshot, each.family.pattern, "not-found"),
                each.family.pattern,
            )


RULE = Rule(
    id="penetration",
    severity="warning",
    what="Keys miss, and no value is stored afterwards. Needs --observe.",
    why="A row that does not exist is never cached, so a crawler, a bug or an attacker can send "
    "every request to the database. Only cache families are judged: an empty "
    "cart or an unset flag misses too, and loads nothing.",
    fix="Store a short-lived 'not found' entry. If the ids never repeat, put a Bloom filter in "
    "front with cachectl bloom build.",
    check=check,
    parts=("signs",),
    thresholds={
        "misses": Threshold("20", units.parse_count, "fewest unfilled misses"),
        "share": Threshold(
            "20%", units.parse_percent, "smallest share of all misses that is reported"
        ),
    },
)
