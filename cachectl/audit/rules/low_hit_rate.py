from cachectl import units
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Unchecked, Verdicts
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
                "Lengthen the TTL, or stop caching what is read once. To see the keys that miss:",
                [snapshot.paste.cachectl("hitrate")],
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
            "See which families miss:",
            [snapshot.paste.cachectl("hitrate")],
        )


RULE = Rule(
    id="low-hit-rate",
    severity="warning",
    what="Too many lookups miss.",
    why="Going from 95% to 80% quadruples the database's reads. The counters are read before the "
    "audit's own probes, and those of earlier scans are subtracted. Families are judged too, with "
    "--observe or from the counters of cachectl.client.",
    fix="Find the families that miss with cachectl hitrate. Lengthen their TTLs, cache their "
    "not-found answers, or stop caching what is never read twice.",
    check=check,
    fields=("keyspace_hits", "keyspace_misses"),
    thresholds={
        "hit_rate": Threshold("80%", units.parse_percent, "reported below this"),
        "family_reads": Threshold("100", units.parse_count, "fewest reads to judge a family by"),
        "lookups": Threshold("1000", units.parse_count, "fewest lookups to judge by"),
    },
)
