from cachectl.audit import fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Verdicts


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    for health in snapshot.filters:
        if health.keeper != "nobody":
            continue
        table = health.filter.origin.table if health.filter else None
        if health.followed:
            problem, advice = "has lost its follower", "Keep this running, as a service:"
            fix = [snapshot.paste.cachectl("follow", "run")]
        elif health.state == "ready" and table:
            problem, advice = "is not kept current", "Follow its table, then run the follower:"
            install = ("install", "--table", table, "--bloom", health.name)
            fix = [snapshot.paste.cachectl("follow", *words) for words in (install, ("run",))]
        elif health.state == "ready":
            problem, advice = (
                "is not kept current",
                "Add each new id to the filter, and tell BloomGuard that you do:",
            )
            fix = fix_lines.code(f"BloomGuard({health.name!r}, adds_every_id=True)")
        else:
            problem, advice = f"is {health.state}", "Build it again:"
            fix = [fixes.rebuild(snapshot, health)]
        yield Finding(
            "warning",
            f"The filter '{health.name}' {problem}, so BloomGuard lets every id through.",
            {"filter": health.name, "state": health.state, "followed": health.followed},
            advice,
            fix,
        )


RULE = Rule(
    id="bloom-not-current",
    severity="warning",
    what="A Bloom filter is missing, or nothing adds new rows to it.",
    why="BloomGuard turns ids away only while it knows that the filter is current. Either "
    "'cachectl follow run' must keep the filter current, or the application must declare that it "
    "adds every id. Otherwise the filter takes memory and protects nothing.",
    fix="Run cachectl follow on its table, or drop the filter.",
    check=check,
    parts=("filters",),
)
