from cachectl import units
from cachectl.audit import fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.units import plural


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    for each, signs in snapshot.signs():
        repeated = signs.repeated_fills
        if repeated >= max(limits["fills"], limits["share"] * signs.fills, 1):
            yield Finding(
                "warning",
                f"{each.family.pattern}: {repeated:,} of {plural(signs.fills, 'load')} were for a "
                "key that another caller was already loading.",
                {"repeated_fills": repeated, "fills": signs.fills},
                "Let one caller load while the others wait:",
                fixes.in_application(snapshot, each.family.pattern, "share"),
                each.family.pattern,
            )


RULE = Rule(
    id="stampede",
    severity="warning",
    what="Several callers load the same key after it goes missing. Needs --observe.",
    why="When a hot key expires, every reader that arrives before the new value is stored queries "
    "the database. The slower the database gets, the more readers pile in.",
    fix="Share one load within each process, take a lock across processes, and refresh hot keys "
    "shortly before they expire.",
    check=check,
    parts=("signs",),
    thresholds={
        "fills": Threshold("5", units.parse_count, "fewest repeated fills"),
        "share": Threshold(
            "2%", units.parse_percent, "smallest share of all fills that is reported"
        ),
    },
)
