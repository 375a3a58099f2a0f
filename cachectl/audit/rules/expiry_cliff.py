import datetime
import math
from dataclasses import replace

import numpy as np

from cachectl import units
from cachectl.audit import fixes, phrases
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Threshold, Unchecked, Verdicts
from cachectl.keyspace.forecast import Cliff, ExpiryCounter, Forecast
from cachectl.keyspace.summary import SAME_MOMENT_MS, FamilySummary, InnerExpiry, Keyspace
from cachectl.units import format_duration, plural


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    keyspace = snapshot.keyspace
    by_family = _by_deadlines(keyspace, limits)
    for place, stats in enumerate(keyspace.families):
        if stats.values_problem:
            yield Unchecked(f"values that may hold an expiry were not read: {stats.values_problem}")
        if not ((inner := stats.inner_expiry) and inner.lags):
            continue
        forecast = _by_values(stats, inner, keyspace)
        if cliffs := forecast.cliffs(limits["keys_per_second"], limits["ratio"]):
            by_family[place] = cliffs
        elif np.ptp(inner.lags_ms) <= SAME_MOMENT_MS:  # as with Rails' race_condition_ttl
            lag_s = int(np.median(inner.lags_ms) / 1000)
            by_family[place] = [
                replace(cliff, start_s=cliff.start_s - lag_s, end_s=cliff.end_s - lag_s)
                for cliff in by_family.get(place, ())
                if cliff.start_s > lag_s
            ]
        elif forecast.least_seen_per_s > limits["keys_per_second"]:
            yield Unchecked(
                f"the values of {stats.pattern} hold their own expiry, earlier than their TTLs; "
                f"only {inner.sampled} values were read, too few to show a cliff under "
                f"{forecast.least_seen_per_s:,.0f} keys a second"
            )
    found = [(place, cliffs) for place, cliffs in by_family.items() if cliffs]
    for place, cliffs in sorted(found, key=lambda f: -max(c.keys for c in f[1])):
        yield _finding(keyspace.families[place], cliffs, snapshot, limits)
    if keyspace.gaps:
        yield from phrases.unseen(keyspace)


def _by_deadlines(keyspace: Keyspace, limits: Limits) -> dict[int, list[Cliff]]:
    """By the family's place."""
    least, by_family = limits["keys_per_second"], dict[int, list[Cliff]]()
    for cliff in keyspace.forecast.cliffs(least, limits["ratio"]):
        # State that expires together, such as a rate limiter's window, loads no database.
        shares = {
            place: share
            for place, share in keyspace.expiry_sample.shares(cliff).items()
            if keyspace.families[place].family.may_be_cache
        }
        if sum(shares.values()) * cliff.peak_per_s < least:
            continue
        for place, share in shares.items():
            if share >= min(0.1, max(shares.values())) or share * cliff.peak_per_s >= least:
                keys, peak = round(cliff.keys * share), round(cliff.peak_per_s * share)
                part = Cliff(cliff.start_s, cliff.end_s, keys, peak)
                by_family.setdefault(place, []).append(part)
    return by_family


def _by_values(stats: FamilySummary, inner: InnerExpiry, keyspace: Keyspace) -> Forecast:
    counter = ExpiryCounter(keyspace.forecast.origin_s * 1000)
    counter.add(np.minimum(inner.deadlines_ms, inner.inner_ms))
    return counter.forecast((stats.keys - stats.without_ttl) / inner.sampled)


def _remedy(stats: FamilySummary, window: str, snapshot: Snapshot) -> tuple[str, list[str]]:
    advice = (
        "Reads of those keys will then all reach the database at once. Spread out the expiries, "
        "and add random time (jitter) to new TTLs."
    )
    options: tuple[str, ...] = ("--window", window)
    if inner := stats.inner_expiry:
        advice += (
            f" Each value ({inner.format}) also holds its own expiry, so the keys can only be made "
            "to expire earlier."
        )
        options += ("--direction", "earlier")
    if not (fix := fixes.rejitter(snapshot, stats, *options)):
        where = "No pattern picks out these keys, so add jitter in the code that writes them."
        return advice, fix_lines.comment(where)
    if inner and stats.family.kind != "cache":
        return advice, fix_lines.undecided(
            f"May these keys expire up to {window} early? If so:", fix
        )
    return advice, fix


def _finding(
    stats: FamilySummary, cliffs: list[Cliff], snapshot: Snapshot, limits: Limits
) -> Finding:
    keyspace = snapshot.keyspace
    worst = max(cliffs, key=lambda cliff: cliff.peak_per_s)
    at = datetime.datetime.fromtimestamp(keyspace.forecast.origin_s + worst.start_s, datetime.UTC)
    clock = f"{at:%H:%M:%S} UTC" if worst.start_s < 43_200 else f"{at:%Y-%m-%d %H:%M:%S} UTC"
    length_s = worst.end_s - worst.start_s + 1
    within = "in the same second" if length_s == 1 else f"within {length_s} seconds"
    more = (
        f" The family has {plural(len(cliffs) - 1, 'more cliff')} like this."
        if len(cliffs) > 1
        else ""
    )
    # Wide enough to end well under the threshold, up to what the forecast looks across.
    window_s = min(max(2 * worst.keys / limits["keys_per_second"], 0.15 * worst.start_s), 1800)
    window = f"{math.ceil(window_s / 60)}m" if window_s > 60 else f"{max(math.ceil(window_s), 20)}s"
    inner, keys = stats.inner_expiry, phrases.about(worst.keys, keyspace)
    if inner and inner.lags:
        keys = f"about {worst.keys:,}"
        more += " That expiry time is stored in their values; their Redis TTLs end later."
    finding = Finding(
        "critical" if worst.peak_per_s >= limits["critical_keys_per_second"] else "warning",
        f"{phrases.label(stats.pattern)}: {keys} keys expire "
        f"{within}, in {format_duration(worst.start_s)} ({clock}).{more}",
        {
            "keys": worst.keys,
            "margin": keyspace.margin(worst.keys),
            "peak_per_second": worst.peak_per_s,
            "in_seconds": worst.start_s,
            "at": at.isoformat(),
            "duration_seconds": length_s,
            "cliffs": len(cliffs),
            "inner_expiry": inner and inner.format,
        },
        *_remedy(stats, window, snapshot),
        stats.pattern,
    )
    if stats.family.role.marked:
        advice = (
            "These keys look like state, such as sessions, but only from a word in their name. If "
            "they are really cache, their reads will all reach the database at once."
        )
        return replace(finding, severity="info", advice=advice, fix=[], asks=[stats])
    return finding


RULE = Rule(
    id="expiry-cliff",
    severity="critical",
    what="Many keys that may be cache expire in the same few seconds.",
    why="Keys that were written together with one TTL expire together, and all their reads reach "
    "the database at once. They are then written together again, so the cliff returns. The rule "
    "reports a second in which far more keys expire than would if TTLs varied by 15%. The forecast "
    "runs from 5 seconds to 45 days ahead.",
    fix="Spread the keys that exist with cachectl rejitter, and add 10-20% of random time to each "
    "TTL where the keys are written. Rails, Keyv and Symfony also store the expiry inside the "
    "value, so their keys can only move earlier.",
    check=check,
    parts=("keys",),
    thresholds={
        "keys_per_second": Threshold("500", units.parse_count, "fewest expiries in a second"),
        "critical_keys_per_second": Threshold("5000", units.parse_count, "critical from here"),
        "ratio": Threshold("4", units.parse_number, "times the rate that jitter would leave"),
    },
)
