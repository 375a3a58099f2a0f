"""Why a family misses, and what would help."""

from collections.abc import Iterator, Sequence

from cachectl.protocol.reasons import EXPLANATIONS
from cachectl.report.model import Block, Facts, Heading, Paragraph, Table
from cachectl.traffic.departures import CAUSES
from cachectl.traffic.result import FamilyTraffic, Signs, Traffic
from cachectl.units import format_percent, plural

_LEAST_MISSES, _HEALTHY_HIT_RATE = 20, 0.95
_LEAST_SHARE = 0.25  # of the misses, for a cause to be worth acting on
_LEAST_EXPLAINED = 0.1  # lower, since the reports cover another span of time
_MOST_REASONS = 12
_HELP = {
    "expired": "{} of misses were on keys that had expired: give them a longer TTL.",
    "evicted": (
        "{} of misses were on keys evicted to make room: add memory. 'cachectl size --observe' "
        "says how much."
    ),
    "invalidated": (
        "{} of misses were on keys that had been deleted: delete a key only when a cached field "
        "changes."
    ),
    "unfilled": (
        "{} of misses were on keys that were never stored afterwards: cache 'not found', or use a "
        "Bloom filter."
    ),
    "first": (
        "{} of misses were on keys that were new, or already gone before the watch began: a longer "
        "--duration tells which."
    ),
}


def what_would_help(each: FamilyTraffic) -> list[str]:
    """The largest cause first. State, and a family that seldom misses, need no help."""
    healthy = each.misses < _LEAST_MISSES or (each.hit_rate or 0) >= _HEALTHY_HIT_RATE
    if healthy or each.family.role.marked:
        return []
    advice = []
    for cause, share in leading_causes(each).items():
        if cause == "not_stored":
            advice.append(
                f"{format_percent(share)} of misses loaded a value that was not stored. "
                f"{library_advice(each)}"
            )
        else:
            advice.append(_HELP[cause].format(format_percent(share)))
    return advice


def library_advice(each: FamilyTraffic) -> str | None:
    """If the library's own reasons explain enough of the misses: what it says of the commonest."""
    known = [reason for reason in each.not_stored if reason in EXPLANATIONS]
    if not known or sum(each.not_stored.values()) < _LEAST_EXPLAINED * each.misses:
        return None
    return f"{EXPLANATIONS[known[0]].what} {EXPLANATIONS[known[0]].change}"


def leading_causes(each: FamilyTraffic) -> dict[str, float]:
    """Those worth acting on, with their shares of the misses. Empty if none was measured."""
    if not each.misses:
        return {}
    if not each.miss_causes:
        share = min(sum(each.not_stored.values()) / each.misses, 1)
        return {"not_stored": share} if library_advice(each) else {}
    counts: dict[str, int] = {cause: each.miss_causes[cause] for cause in CAUSES}
    never_seen, signs = counts.pop("never_seen"), each.signs or Signs()
    # A fill answers the other causes first. The window's last misses may be filled yet.
    filled = signs.fills + signs.shared_misses - sum(counts.values())
    counts["first"] = min(max(filled, 0), never_seen)
    counts["not_stored" if library_advice(each) else "unfilled"] = never_seen - counts["first"]
    ranked = sorted(counts.items(), key=lambda pair: -pair[1])
    least = min(_LEAST_SHARE * each.misses, ranked[0][1])
    return {cause: count / each.misses for cause, count in ranked if count >= least}


def not_stored_blocks(traffic: Traffic) -> Iterator[Block]:
    """A reason that a healthy application also meets is shown only where the family suffers."""
    suffering = [each.not_stored for each in traffic.families if what_would_help(each)]
    found = [
        (count, pattern, reason, EXPLANATIONS[reason])
        for pattern, counts in traffic.not_stored.items()
        for reason, count in counts.items()
        if reason in EXPLANATIONS
        and (not EXPLANATIONS[reason].is_usual or any(reason in each for each in suffering))
    ]
    if found:
        found.sort(key=lambda row: -row[0])
        yield Heading("What cachectl.client did not cache")
        yield Facts(
            [
                (pattern, f"{plural(count, 'time')} ({reason}). {said.what} {said.change}")
                for count, pattern, reason, said in found[:_MOST_REASONS]
            ]
        )


def cause_blocks(traffic: Traffic, families: Sequence[FamilyTraffic]) -> Iterator[Block]:
    missing = [each for each in families if each.misses]
    rows = [
        (each.family.pattern, *(f"{each.miss_causes[cause]:,}" for cause in CAUSES))
        for each in missing
        if each.miss_causes
    ]
    if rows:
        yield Heading("Why they miss")
        yield Table(("Family", "Expired", "Evicted", "Invalidated", "Never seen"), rows)
        if advice := [(e.family.pattern, text) for e in missing for text in what_would_help(e)]:
            yield Facts(advice)
    elif missing and traffic.method in ("exact", "estimated"):
        text = (
            "The cause of the misses is unknown. Finding it needs the server's notifications of "
            "expired and evicted keys."
        )
        yield Paragraph(text, "quiet")
