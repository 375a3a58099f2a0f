"""A plan or a result, as a document and as JSON data."""

from collections import Counter
from collections.abc import Container, Iterator
from difflib import get_close_matches
from pathlib import Path

from cachectl.keyspace import given_ttls
from cachectl.keyspace.chart import compared
from cachectl.keyspace.summary import Keyspace
from cachectl.rejitter.apply import Result
from cachectl.rejitter.deadlines import Outcome
from cachectl.rejitter.plan import FamilyPlan, RejitterPlan
from cachectl.report.model import Block, Code, Document, Facts, Paragraph, Table
from cachectl.servers.pasteable import Pasteable
from cachectl.units import format_duration, plural

_MOST_FAMILIES = 12
_WHY = {
    Outcome.VANISHED: "deleted or expired meanwhile",
    Outcome.REWRITTEN: "given another TTL meanwhile",
    Outcome.EXPIRING: "too close to expiry",
    Outcome.LEASE: "being loaded by cachectl.client",
    Outcome.STATE: "locks, logins, jobs or other state (see --include-state)",
    Outcome.UNKNOWN: "not known to be cache (cachectl init asks, or see --include-unknown)",
    Outcome.FIELDS_EXPIRE: "hashes whose fields may expire by themselves",
    Outcome.UNCHANGED: "already have their old expiry time",
    Outcome.NO_TTL: "no TTL (see --set-missing)",
    Outcome.HAS_TTL: "the TTL can stay as it is",
    Outcome.ALREADY_SPREAD: "already spread out",
    Outcome.INDEX: "indexes for invalidation",
    Outcome.CACHECTL: "cachectl's own keys",
    Outcome.EXCEPTED: "matched by --except",
    Outcome.DENIED: "denied by the ACL (grant ~*)",
    Outcome.MOVED: "moved to another shard; run rejitter again",
}


def _skipped(outcomes: Counter[Outcome]) -> dict[str, int]:
    return {outcome.reason: count for outcome, count in outcomes.most_common() if outcome and count}


def _skip_facts(outcomes: Counter[Outcome], estimated: Container[Outcome] = ()) -> Iterator[Facts]:
    skips = [(outcome, count) for outcome, count in outcomes.most_common() if outcome and count]
    if skips:
        yield Facts(
            [(f"{'~' if why in estimated else ''}{n:,} skipped", _WHY[why]) for why, n in skips]
        )


def plan_data(plan: RejitterPlan) -> dict[str, object]:
    spread = plan.request.spread
    return {
        "command": "rejitter",
        "pattern": plan.request.pattern,
        "direction": spread.direction,
        "distribution": "gaussian" if spread.gaussian else "uniform",
        "window_seconds": spread.seconds,
        "window_share": None if spread.seconds else spread.share,
        "matched": plan.matched,
        "changed": 0,
        "planned": plan.expected[Outcome.CHANGED],
        "skipped": _skipped(plan.expected),
        "journal": None,
        "sampled": plan.sampled,
        "peak_per_second": {"before": plan.before.peak_per_s, "after": plan.after.peak_per_s},
        "families": [
            {
                "pattern": each.stats.pattern,
                "kind": each.stats.family.kind,
                "kind_evidence": each.stats.family.evidence,
                "inner_expiry": each.stats.inner_expiry and each.stats.inner_expiry.format,
                "values_unread": each.stats.values_problem,
                "keys": each.stats.keys,
                "planned": each.changing,
                "getting_ttl": each.getting_ttl,
            }
            for each in plan.families
        ],
    }


def plan_document(plan: RejitterPlan) -> Document:
    request, planned = plan.request, plan.expected[Outcome.CHANGED]
    actions = [] if request.missing_only else [f"Each key's expiry moves {request.spread}."]
    about = "About " if plan.sampled else ""
    summary = f"{about}{planned:,} of {plural(plan.matched, 'key')} will change."
    most = max(_MOST_FAMILIES, sum(bool(each.getting_ttl) for each in plan.families))
    blocks: list[Block] = [
        Paragraph(_nothing_to_change(plan) if plan.idle else " ".join([summary, *actions])),
        *_deletions(plan),
        Table(
            ("Family", "Kind", "Keys", "To change"),
            [_family_row(each, plan.sampled) for each in plan.families[:most]],
            text_columns=2,
        ),
    ]
    if more := len(plan.families[most:]):
        blocks.append(Paragraph(f"And {more} more families; --format json lists them.", "quiet"))
    estimated = set(plan.expected - plan.left_alone) if plan.sampled else ()
    blocks += _skip_facts(plan.expected, estimated)
    if not plan.idle:
        blocks += compared(plan.before, plan.after, "Expected after")
        blocks += _left_out(plan.left_alone.total())
        blocks += _about_values(plan)
        if plan.sampled:
            note = (
                "TTLs were sampled: ~ marks an estimate. Sampling makes a low peak look higher "
                "than it is."
            )
            blocks.append(Paragraph(note, "quiet"))
        if not all(node.keeps_usage for node in plan.nodes):
            note = (
                "Without CLIENT NO-TOUCH (Redis 7.2), each changed key will look recently used, "
                "which affects what is evicted."
            )
            blocks.append(Paragraph(note, "warning"))
    return Document(f"Plan for {request.pattern} on {plan.nodes[0].node.address}", blocks)


def _nothing_to_change(plan: RejitterPlan) -> str:
    if (unknown := plan.left_alone[Outcome.UNKNOWN]) > plan.matched / 2:
        keys = plural(plan.matched, "key")
        return f"Nothing will change: {unknown:,} of {keys} are not known to be cache."
    return "Nothing to change."


def _left_out(keys: int) -> Iterator[Paragraph]:
    if keys:
        note = (
            f"These expiry figures leave out {plural(keys, 'skipped key')}, which may still expire "
            "together."
        )
        yield Paragraph(note, "warning")


def _about_values(plan: RejitterPlan) -> Iterator[Paragraph]:
    if plan.reads_values:
        yield Paragraph(
            "Some values hold an expiry that comes before their TTL ends. So rejitter reads every "
            "value, and moves each key's expiry from the earlier of those two times.",
            "quiet",
        )
    unread = [each.stats for each in plan.families if each.changing and each.stats.values_problem]
    if unread:
        yield Paragraph(
            f"The values of {unread[0].pattern} were not read: {unread[0].values_problem}. If they "
            "hold their own expiry, as Rails' and Keyv's do, a longer TTL has no effect.",
            "warning",
        )


def _deletions(plan: RejitterPlan) -> Iterator[Paragraph]:
    keys = sum(each.getting_ttl for each in plan.families)
    if plan.request.set_missing_s and not plan.idle and (keys or plan.sampled):
        soonest, latest = map(format_duration, plan.given_for_s)
        count = f"{'About ' if plan.sampled else ''}{plural(keys, 'key')}" if keys else "Any key"
        yield Paragraph(
            f"{count} with no TTL will get one, and so be deleted in {soonest} to {latest}. Undo "
            "cannot bring back a key that has expired.",
            "warning",
        )
    if plan.given_ttls:
        note = (
            f"Until then, the key {given_ttls.KEY.decode()} records that rejitter set these TTLs, "
            "not the application."
        )
        yield Paragraph(note, "quiet")


def _family_row(plan: FamilyPlan, sampled: bool) -> tuple[str, ...]:
    changing = f"{'~' if sampled and plan.changing > 0 else ''}{plan.changing:,}"
    return plan.stats.pattern, plan.stats.family.shown_kind, f"{plan.stats.keys:,}", changing


def near_patterns(pattern: str, keyspace: Keyspace) -> list[str]:
    patterns = [stats.pattern for stats in keyspace.families]
    by_lower = {each.lower(): each for each in patterns}
    near = get_close_matches(pattern.lower(), by_lower, n=5, cutoff=0.5)
    return [by_lower[each] for each in near] or patterns[:5]


def no_match_document(pattern: str, near: list[str]) -> Document:
    blocks: list[Block] = [Paragraph(f"No key matches {pattern}.", "warning")]
    if near:
        blocks += [Paragraph("These families exist:"), Code(near)]
    else:
        blocks.append(Paragraph("This database is empty; -n chooses another."))
    return Document("", blocks)


def result_data(result: Result, journal: Path | None) -> dict[str, object]:
    data: dict[str, object] = {
        "command": "rejitter",
        "matched": result.matched,
        "changed": result.outcomes[Outcome.CHANGED],
        "skipped": _skipped(result.outcomes),
        "journal": journal and str(journal),
        "unconfirmed": result.unconfirmed,
        "complete": not (result.interrupted or result.failure),
    }
    if result.before and result.after:
        peaks = {"before": result.before.peak_per_s, "after": result.after.peak_per_s}
        data |= {"peak_per_second": peaks, "sampled": False}
    return data


def result_document(result: Result, journal: Path | None, paste: Pasteable) -> Document:
    """Of an undo if the result has no forecast."""
    verb = ("Changed" if result.after else "Restored") + (" at least" if result.unconfirmed else "")
    done = f"{verb} {result.outcomes[Outcome.CHANGED]:,} of {plural(result.matched, 'key')}."
    stopped = result.interrupted or result.failure
    if result.unreached:
        done += f" {result.unreached:,} could not be reached."
    blocks: list[Block] = [Paragraph(done, "warning" if stopped or result.unreached else "good")]
    if stopped:
        blocks.append(Paragraph(f"{how_far(result)} Running the command again is safe."))
    blocks += _skip_facts(result.outcomes)
    if result.before and result.after and journal:
        blocks += compared(result.before, result.after, "After, as measured")[1:]
        blocks += _left_out(result.unmeasured)
        blocks += [
            Paragraph("To undo:"),
            Code([paste.cachectl("rejitter", "--undo", str(journal))]),
        ]
    return Document("", blocks)


def how_far(result: Result) -> str:
    doubt = (
        " The server did not confirm the next batch, so those keys may have changed too."
        if result.unconfirmed
        else ""
    )
    return (
        f"The run stopped after {result.outcomes.total():,} of "
        f"{plural(result.matched, 'key')}.{doubt}"
    )
