import math

from cachectl import units
from cachectl.audit.fixes import in_application
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Threshold, Unchecked, Verdicts
from cachectl.traffic.miss_advice import leading_causes, what_would_help
from cachectl.traffic.result import FamilyTraffic
from cachectl.units import format_percent, plural


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    for each in snapshot.family_traffic():
        _, highest = each.interval or (0, 1)
        if each.reads >= limits["family_reads"] and highest < limits["hit_rate"]:
            yield Finding(
                "warning",
                f"{each.family.pattern}: only {format_percent(each.hit_rate or 0)} of "
                f"{plural(each.reads, 'read')} were hits.",
                {"hit_rate": each.hit_rate, "hits": each.hits, "misses": each.misses},
                *_remedy(each, snapshot),
                each.family.pattern,
            )
    hits = sum(node.hits for node in snapshot.nodes)
    misses = sum(node.misses for node in snapshot.nodes)
    if hits + misses < max(limits["lookups"], 1):
        yield Unchecked(f"the server has had only {plural(hits + misses, 'lookup')}")
    elif (rate := hits / (hits + misses)) < limits["hit_rate"]:
        yield Finding(
            "warning",
            f"Only {format_percent(rate)} of {plural(hits + misses, 'lookup')} found their key, "
            "since the server's counters were last reset.",
            {"hit_rate": round(rate, 4), "hits": int(hits), "misses": int(misses)},
            *_which_families(snapshot),
        )


def _remedy(each: FamilyTraffic, snapshot: Snapshot) -> tuple[str, list[str]]:
    """A longer TTL is advised only where keys were seen to expire."""
    paste = snapshot.paste
    if not (causes := leading_causes(each)):
        return "The cause of the misses was not measured. To measure it:", [
            paste.cachectl("hitrate", "--method", "exact")
        ]
    fixes = {
        "expired": fix_lines.comment("Raise the TTL where these keys are written."),
        "evicted": [paste.cachectl("size", "--observe", "10m")],
        "invalidated": fix_lines.comment(
            "Delete a key only when one of its cached fields changes."
        ),
        "unfilled": in_application(snapshot, each.family.pattern, "not-found"),
        "not_stored": fix_lines.comment("The application's log names the function and the cause."),
        "first": [paste.cachectl("hitrate", "--duration", _longer(snapshot))],
    }
    advice = " ".join(what_would_help(each))
    return advice, fix_lines.merged(fixes[cause] for cause in causes)


def _longer(snapshot: Snapshot) -> str:
    observed_s = snapshot.observed.seconds if snapshot.observed else 0
    return f"{min(max(math.ceil(observed_s / 6), 5), 1440)}m"


def _which_families(snapshot: Snapshot) -> tuple[str, list[str]]:
    if snapshot.observed and snapshot.observed.families:
        where = "The table of hit rates shows which families miss now."
        return "The server's counters may include traffic from long ago.", fix_lines.comment(where)
    return "See which families miss:", [snapshot.paste.cachectl("hitrate")]


RULE = Rule(
    id="low-hit-rate",
    severity="warning",
    what="Too many lookups miss.",
    why="A hit rate that falls from 95% to 80% quadruples the database's reads. The rate leaves "
    "out the lookups of this audit and of cachectl's earlier scans. Each key family is judged too, "
    "if you give --observe or the application uses cachectl.client.",
    fix="Find the families that miss with cachectl hitrate. It says whether their keys had "
    "expired, been evicted or deleted, or never been stored, and what helps with each.",
    check=check,
    fields=("keyspace_hits", "keyspace_misses"),
    thresholds={
        "hit_rate": Threshold("80%", units.parse_percent, "reported below this"),
        "family_reads": Threshold("100", units.parse_count, "fewest reads to judge a family by"),
        "lookups": Threshold("1000", units.parse_count, "fewest lookups to judge by"),
    },
)
