import datetime
import math
from dataclasses import replace

from cachectl import units
from cachectl.audit import fixes, phrases
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.keynames.kinds import Family, Role
from cachectl.keyspace.forecast import Cliff
from cachectl.keyspace.summary import FamilySummary
from cachectl.units import format_duration, plural


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    keyspace, least = snapshot.keyspace, limits["keys_per_second"]
    by_family: dict[int, list[Cliff]] = {}
    for cliff in keyspace.forecast.cliffs(least, limits["ratio"]):
        # State that expires together, such as a rate limiter's window, loads no database.
        shares = {
            place: share
            for place, share in keyspace.expiry_sample.shares(cliff).items()
            if _may_be_cache(keyspace.families[place].family)
        }
        if sum(shares.values()) * cliff.peak_per_s < least:
            continue
        for place, share in shares.items():
            if share >= min(0.1, max(shares.values())) or share * cliff.peak_per_s >= least:
                keys, peak = round(cliff.keys * share), round(cliff.peak_per_s * share)
                part = Cliff(cliff.start_s, cliff.end_s, keys, peak)
                by_family.setdefault(place, []).append(part)
    for place, cliffs in sorted(by_family.items(), key=lambda f: -max(c.keys for c in f[1])):
        yield _finding(keyspace.families[place], cliffs, snapshot, limits)
    if keyspace.gaps:
        yield from phrases.unseen(keyspace)


def _may_be_cache(family: Family) -> bool:
    """`conference:sessions:7` holds no login. Locks and limits are seldom named so by chance."""
    by_chance = not family.certain and family.role not in (Role.LOCK, Role.LIMIT)
    return by_chance or not family.role.marked


def _finding(
    stats: FamilySummary, cliffs: list[Cliff], snapshot: Snapshot, limits: Limits
) -> Finding:
    keyspace = snapshot.keyspace
    worst = max(cliffs, key=lambda cliff: cliff.peak_per_s)
    at = datetime.datetime.fromtimestamp(keyspace.forecast.origin_s + worst.start_s, datetime.UTC)
    clock = f"{at:%H:%M:%S} UTC" if worst.start_s < 43_200 else f"{at:%Y-%m-%d %H:%M:%S} UTC"
    length_s = worst.end_s - worst.start_s + 1
    within = "in the same second" if length_s == 1 else f"within {length_s} seconds"
    more = f" It has {plural(len(cliffs) - 1, 'more cliff')}." if len(cliffs) > 1 else ""
    # Wide enough to end well under the threshold, up to what the forecast looks across.
    window_s = min(max(2 * worst.keys / limits["keys_per_second"], 0.15 * worst.start_s), 1800)
    window = f"{math.ceil(window_s / 60)}m" if window_s > 60 else f"{max(math.ceil(window_s), 20)}s"
    finding = Finding(
        "critical" if worst.peak_per_s >= limits["critical_keys_per_second"] else "warning",
        f"{phrases.label(stats.pattern)}: {phrases.about(worst.keys, keyspace)} keys expire "
        f"{within}, in {format_duration(worst.start_s)} ({clock}).{more}",
        {
            "keys": worst.keys,
            "margin": keyspace.margin(worst.keys),
            "peak_per_second": worst.peak_per_s,
            "in_seconds": worst.start_s,
            "at": at.isoformat(),
            "duration_seconds": length_s,
            "cliffs": len(cliffs),
        },
        "Their reads then reach the database together. Spread them, and jitter new TTLs.",
        fixes.rejitter(snapshot, stats, "--window", window)
        or fix_lines.comment(
            "No pattern picks out these keys, so jitter them where they are written."
        ),
        stats.pattern,
    )
    if stats.family.role.marked:
        advice = "Only a word in the name marks them as state. If they are cache, this is a cliff."
        return replace(finding, severity="info", advice=advice, fix=[], asks=[stats])
    return finding


RULE = Rule(
    id="expiry-cliff",
    severity="critical",
    what="Many keys that may be cache expire in the same few seconds.",
    why="Keys that were written together with one TTL expire together, and all their reads reach "
    "the database at once. They are then written together again, so the cliff returns. A second "
    "counts as a cliff when it holds far more expiries than 15% jitter would leave in it. The "
    "forecast runs from 5 seconds to 45 days ahead.",
    fix="Spread the keys that exist with cachectl rejitter, and add 10-20% of random time to each "
    "TTL where the keys are written. Rails also stores the expiry inside the value, so there "
    "only --direction earlier has an effect.",
    check=check,
    parts=("keys",),
    thresholds={
        "keys_per_second": Threshold("500", units.parse_count, "fewest expiries in a second"),
        "critical_keys_per_second": Threshold("5000", units.parse_count, "critical from here"),
        "ratio": Threshold("4", units.parse_number, "times the rate that jitter would leave"),
    },
)
