"""What saved runs of `stampede-test --http` say of a service, whatever its language."""

import datetime
from collections.abc import Callable, Iterator

from cachectl.checklist.evidence import Evidence, Status, Verdict
from cachectl.stampede.http.saved import SavedRun, SavedStampede
from cachectl.stampede.schedule import REPEATED_ABSENT
from cachectl.units import format_duration, plural

_RECENT = datetime.timedelta(7)
_CLOCK_ERROR = datetime.timedelta(hours=1)
_ENOUGH_REQUESTS = 10
_FEW = 0.1  # of the callers: about one load for each process
_SHORTEST_LOAD_S = 0.005  # for callers to meet
_MOST_REPEATS = 0.25  # that may miss together, before the first has stored its answer
_LONGEST_WAIT_MS = 500  # a read and a store, at the 250 ms that bounded-connections allows

Judged = tuple[Status, str, str]  # with its reason and its advice


def _verdicts(
    evidence: Evidence, scenario: str, judge: Callable[[SavedRun, SavedStampede], Judged]
) -> Iterator[Verdict]:
    now = datetime.datetime.now(datetime.UTC)
    for saved in evidence.service_runs:
        for run in (each for each in saved.runs if each.scenario == scenario):
            if not -_CLOCK_ERROR <= now - saved.finished_at <= _RECENT:
                judged = _unknown(f"the run is not from the last {_RECENT.days} days")
            elif why := run.proves_nothing:
                judged = _unknown(why.rstrip("?"))
            elif run.requests < _ENOUGH_REQUESTS:
                judged = _unknown(f"it made only {plural(run.requests, 'request')}")
            elif scenario != "outage" and (run.errors or run.unfinished or run.stopped):
                judged = _unknown("some of its requests failed")
            else:
                judged = judge(run, saved)
            status, reason, advice = judged
            where = f"At {saved.url} on {saved.finished_at.date()}"
            yield Verdict(status, "stampede", f"{where}, {reason}.", advice)


def _unknown(why: str, advice: str = "Run stampede-test --http again.") -> Judged:
    return "unknown", f"nothing was proved: {why}", advice


_UNCOUNTED = _unknown("its loads could not be counted", "Run it again with --dsn, and --evict.")


def cold(evidence: Evidence) -> Iterator[Verdict]:
    return _verdicts(evidence, "cold", _cold)


def _cold(run: SavedRun, saved: SavedStampede) -> Judged:
    # A load can take several queries, and a page several keys.
    loads = -(-run.fills // max(saved.evicted_keys, 1)) if run.fills else run.origin_calls
    if not loads:
        return _UNCOUNTED
    reason = f"{run.requests:,} callers of a missing key caused {plural(loads, 'load')}"
    advice = "Let one caller take a short lock in Redis and load, while the others wait for it."
    if loads > 1:
        return "warn" if loads <= _FEW * run.requests else "fail", reason, advice
    if (run.origin_calls or 0) >= run.requests / 2:
        why = f"one value was stored, but Postgres counted {run.origin_calls:,} calls"
        return _unknown(why, "Run it on a page that makes no query once it is cached.")
    if run.load_seconds and run.load_seconds < _SHORTEST_LOAD_S and not run.shared_misses:
        why = (
            f"a load of {format_duration(run.load_seconds)} may have ended before the other "
            "callers arrived"
        )
        return _unknown(why, "Run it on a page whose load is slower.")
    return "pass", reason, ""


def penetration(evidence: Evidence) -> Iterator[Verdict]:
    return _verdicts(evidence, "penetration", _penetration)


def _penetration(run: SavedRun, _: SavedStampede) -> Judged:
    repeats = run.requests - run.distinct_ids
    if repeats < 2 * REPEATED_ABSENT:
        return _unknown("too few of its ids were asked for twice")
    # The ids that repeat may be cached from an earlier run.
    stores_each = run.fills and run.fills >= run.distinct_ids - REPEATED_ABSENT
    loads = run.fills if stores_each else run.origin_calls
    if loads is None:
        return _UNCOUNTED
    ids = plural(run.distinct_ids, "absent id")
    reason = f"{run.requests:,} requests for {ids} caused {plural(loads, 'load')}"
    if loads <= run.distinct_ids + _MOST_REPEATS * repeats:
        return "pass", reason, ""
    return "fail", reason, "Store a 'not found' value, with a short TTL, when there is no row."


def outage(evidence: Evidence) -> Iterator[Verdict]:
    return _verdicts(evidence, "outage", _outage)


def _outage(run: SavedRun, _: SavedStampede) -> Judged:
    if not run.pause or run.pause.p50_ms is None:
        return _unknown("no request began during the pause")
    pause, frozen = run.pause, f"with Redis frozen for {format_duration(run.pause.seconds)}"
    wait = "Give the Redis client timeouts of 250 ms or less, and no retries."
    if lost := run.errors + run.unfinished:
        advice = "Treat a Redis error as a miss, and load from the database."
        return "fail", f"{frozen}, {lost:,} of {plural(run.requests, 'request')} failed", advice
    if pause.held or run.stopped:
        return (
            "fail",
            f"{frozen}, {plural(pause.held, 'request')} waited until Redis was back",
            wait,
        )
    slower_ms = max(run.pause.p50_ms - pause.p50_before_ms, 0)
    reason = (
        f"{frozen}, all {pause.requests:,} requests were answered, "
        f"{slower_ms:,.0f} ms later than usual"
    )
    if slower_ms > _LONGEST_WAIT_MS:
        return "warn", reason, f"{wait} After Redis fails, skip it for a while."
    return "pass", reason, ""
