"""The plan for warming, and its result, as documents and as JSON data."""

from collections import Counter
from collections.abc import Iterator

from cachectl.keynames.masking import ShowKey
from cachectl.report.model import Block, Document, Facts, Paragraph, Table
from cachectl.units import format_duration, format_number, plural
from cachectl.warm.plan import WarmingPlan
from cachectl.warm.runner import GONE, MOST_IN_A_ROW, NOT_STORED, Warming

_MOST_NAMED = 5
_UNFIT = "it fits no --app or --key"


def planned_s(plan: WarmingPlan, rate: float, concurrency: int) -> float:
    """Each load waits for the rate, or for a free caller."""
    loads_s = (each.key.load_seconds or 0 for each in plan.missing)
    return sum(max(1 / rate, load_s / concurrency) for load_s in loads_s)


def warming_data(plan: WarmingPlan, done: Warming, show_key: ShowKey) -> dict[str, object]:
    skipped = _skipped(plan, done)
    return {
        "command": "warm",
        "missing": len(plan.missing),
        "warmed": done.warmed,
        "already_cached": done.already_cached,
        "failed": done.failures.total(),
        "skipped": skipped.total(),
        "failures": [
            {"reason": why, "keys": count, "example": _example(done, why, show_key)}
            for why, count in done.failures.most_common()
        ],
        "skipped_because": dict(skipped),
        "stopped": done.stopped,
        "seconds": round(done.seconds, 3),
        "slowdown": round(done.slowdown, 2),
    }


def _skipped(plan: WarmingPlan, done: Warming) -> Counter[str]:
    return +Counter(
        {
            _UNFIT: plan.unfit.total(),
            "it is past --top": plan.past_top,
            GONE: done.gone,
            "it was not reached": done.not_reached,
        }
    )


def _example(done: Warming, why: str, show_key: ShowKey) -> str:
    return show_key(done.examples[why].name, done.examples[why].family)


def unfit_families(plan: WarmingPlan) -> str:
    names = [family for family, _ in plan.unfit.most_common(_MOST_NAMED)]
    return ", ".join(names) + (", ..." if len(plan.unfit) > _MOST_NAMED else "")


def plan_document(
    plan: WarmingPlan, where: str, age_s: float, rate: float, concurrency: int
) -> Document:
    counts = Counter(each.filler for each in plan.missing)
    facts = [
        ("Load", f"{plural(count, 'key')} of {filler.template}, through {filler.description}")
        for filler, count in counts.items()
    ]
    facts.append(("Already cached", plural(plan.already_cached, "key")))
    if plan.unfit:
        keys = plural(plan.unfit.total(), "key")
        facts.append(("Skip", f"{keys} that match no --app or --key: {unfit_families(plan)}"))
    if plan.past_top:
        facts.append(("Skip", f"{plural(plan.past_top, 'key')} past --top"))
    takes = format_duration(planned_s(plan, rate, concurrency))
    pace = f"At most {format_number(rate)} a second and {concurrency} at once: about {takes}"
    facts += [("Pace", pace), ("Saved", f"{format_duration(max(round(age_s), 0))} ago")]
    text = (
        "The application loads and stores each value, costliest first. Warming slows down if loads "
        f"get slower, and stops if {MOST_IN_A_ROW} keys in a row are not stored."
    )
    return Document(f"Plan for warming {where}", [Facts(facts), Paragraph(text)])


def warming_document(plan: WarmingPlan, done: Warming, where: str, show_key: ShowKey) -> Document:
    return Document(f"Warming {where}", list(_blocks(plan, done, show_key)))


def _blocks(plan: WarmingPlan, done: Warming, show_key: ShowKey) -> Iterator[Block]:
    failed, skipped = done.failures.total(), _skipped(plan, done)
    yield Paragraph(
        f"Warmed {plural(done.warmed, 'key')} in {format_duration(round(done.seconds, 1))}. "
        f"Already cached: {done.already_cached:,}. Failed: {failed:,}. "
        f"Skipped: {skipped.total():,}.",
        "warning" if failed or done.stopped else "good",
    )
    if done.stopped:
        yield Paragraph(
            f"Warming stopped early: {done.stopped}. Run it again to continue.", "warning"
        )
    if done.slowdown > 1:
        text = (
            f"Loads were slow or refused, so warming ran up to {done.slowdown:.1f} times slower "
            "than planned."
        )
        yield Paragraph(text, "quiet")
    rows = [
        (f"Failed: {why}", _example(done, why, show_key), f"{count:,}")
        for why, count in done.failures.most_common()
    ]
    rows += (
        (f"Skipped: {why}", unfit_families(plan) if why == _UNFIT else "", f"{count:,}")
        for why, count in skipped.items()
    )
    if rows:
        yield Table(("Why", "Such as", "Keys"), rows, text_columns=2)
    if NOT_STORED in done.failures:
        yield Paragraph(
            "Check that the application uses this Redis and database, that this is the page that "
            "loads the key, and that no proxy answers from its own cache."
        )
