from cachectl import units
from cachectl.audit import fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Unchecked, Verdicts
from cachectl.keyspace.classify import named_family
from cachectl.units import plural


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    for each, signs in snapshot.signs():
        writes = signs.overwrites + signs.fills
        if signs.overwrites < max(limits["writes"], limits["share"] * writes, 1):
            continue
        # A framework writes the keys that it names itself only to fill them, or to void others.
        if "framework" in (each.family.basis, named_family(each.family.pattern).basis):
            continue
        refilled_by = snapshot.refilled_by.get(each.family.pattern)
        if refilled_by == "time":
            yield Unchecked(
                f"readers rewrite {each.family.pattern} when an expiry inside its values passes, "
                "which cannot be told from an update"
            )
        elif refilled_by is None:
            yield Finding(
                "warning",
                f"{each.family.pattern}: {signs.overwrites:,} of {plural(writes, 'write')} were "
                "updates, with no miss before them.",
                {"overwrites": signs.overwrites, "fills": signs.fills},
                "If two updates race, the older value can stay cached. Delete the key after the "
                "database commit instead:",
                fixes.in_application(snapshot, each.family.pattern, "evict"),
                each.family.pattern,
            )


RULE = Rule(
    id="update-in-place",
    severity="warning",
    what="Cached values are overwritten where they should be evicted. Needs --observe.",
    why="Two writers can commit in one order and write the cache in the other, and the older value "
    "then stays until its TTL ends. A warm-up job looks the same; waive the rule for it. The rule "
    "skips keys that a framework names, and Rails entries that have a version, because their "
    "readers rewrite them.",
    fix="Delete the key after the database commit, and let the next read fill it.",
    check=check,
    parts=("signs",),
    thresholds={
        "writes": Threshold("10", units.parse_count, "fewest such writes"),
        "share": Threshold(
            "10%", units.parse_percent, "smallest share of all writes that is reported"
        ),
    },
)
