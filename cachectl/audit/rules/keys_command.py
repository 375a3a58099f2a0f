from cachectl import units
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Threshold, Unchecked, Verdicts
from cachectl.servers.info import to_number
from cachectl.units import format_duration, plural


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    if not node.info.records("cmdstat_"):
        yield Unchecked("this server's INFO has no command statistics")
    calls = int(node.info.calls("keys"))
    if calls:
        each_s = to_number(node.info.record("cmdstat_keys").get("usec_per_call")) / 1e6
        yield Finding(
            "warning" if calls >= limits["calls"] or each_s >= limits["duration"] else "info",
            f"KEYS has run {plural(calls, 'time')}, and blocked the server for "
            f"{format_duration(each_s)} on average.",
            {"calls": calls, "seconds_per_call": each_s},
            "Replace KEYS with SCAN. Then deny KEYS to the application's Redis user, which is "
            "'default' unless the application logs in with a user name.",
            fix_lines.undecided(
                "Has everything stopped using KEYS? If so:",
                [snapshot.paste.redis_cli(node.endpoint, "ACL", "SETUSER", "default", "-keys")],
            ),
        )


RULE = Rule(
    id="keys-command",
    severity="warning",
    what="Something runs KEYS.",
    why="KEYS walks every key in one call, and nobody else is served meanwhile. Cache libraries "
    "use it to delete by pattern.",
    fix="Use SCAN, or put a version in the key names so that nothing must be deleted by pattern.",
    check_node=check_node,
    fields=("total_commands_processed",),
    thresholds={
        "calls": Threshold(
            "10", units.parse_count, "a warning from this many calls; fewer is a note"
        ),
        "duration": Threshold(
            "5ms", units.parse_duration, "also a warning if the mean call takes this long"
        ),
    },
)
