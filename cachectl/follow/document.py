"""What the follow commands report, as JSON fields and as documents."""

from collections.abc import Sequence
from dataclasses import asdict

from psycopg import sql

from cachectl.bloom.document import Data, Paste, health_data
from cachectl.follow import keys
from cachectl.follow.install import InstallPlan
from cachectl.follow.state import Followed
from cachectl.follow.status import MOST_COUNTED, SlotStatus, Status
from cachectl.report.model import Block, Code, Document, Facts, Heading, Paragraph
from cachectl.servers.postgres_catalog import Relation
from cachectl.units import format_duration, format_percent, format_size, plural

_SOURCES = {"outbox": "triggers and an outbox", "wal": "the WAL"}
_COSTS = {
    "outbox": "Each change to the table will also write a row to cachectl.outbox, which grows "
    "while no follower runs.",
    "wal": "A replication slot will keep the WAL on disk until a follower has read it. The table "
    "must keep its replica identity, or Postgres refuses its UPDATE and DELETE.",
}
_MENDING = (
    "If a migration removes the triggers or the publication, the follower ('cachectl follow run') "
    "puts them back."
)
_WATCHING = (
    " An event trigger will also watch the database's ALTER commands, if this role may create one."
)
_UNWATCHED = (
    "There is no event trigger; installing one needs a superuser who owns the schema cachectl. The "
    "follower polls for schema changes instead. A schema change that is undone between two polls "
    "can leave keys stale"
)
_UNWATCHED_ENDS = {
    "outbox": ".",
    "wal": (
        ". If the table loses its primary key, updates fail for a moment, unless the table has "
        "REPLICA IDENTITY FULL."
    ),
}


def followed_data(followed: Followed) -> Data:
    filters = [{"name": each.name, "columns": each.columns} for each in followed.filters]
    what = {"filters": filters, "columns": followed.columns, "ignored_columns": followed.ignored}
    return {
        "table": followed.label,
        "source": followed.source,
        **_evictions_data(followed.evict),
        **what,
    }


def _evictions_data(templates: Sequence[str]) -> dict[str, list[str]]:
    return dict(zip(("evict", "evict_tags"), keys.by_kind(templates), strict=True))


def _evictions(templates: Sequence[str]) -> list[tuple[str, str]]:
    plain, tags = keys.by_kind(templates)
    return [*(("Evict", text) for text in plain), *(("Evict tag", text) for text in tags)]


def _duties(followed: Followed) -> list[tuple[str, str]]:
    filters = [("Filter", f"{each.name} ({', '.join(each.columns)})") for each in followed.filters]
    return [*_evictions(followed.evict), *filters, *(("Ignore", name) for name in followed.ignored)]


def _warnings(warnings: Sequence[str]) -> list[Paragraph]:
    return [Paragraph(f"Warning: {warning}.", "warning") for warning in warnings]


def _script(script: str | None) -> Block:
    return Code(script.splitlines()) if script else Paragraph("--sql shows the SQL.", "quiet")


def install_plan(
    plan: InstallPlan, script: str | None, lock_timeout_s: float, warnings: Sequence[str]
) -> Document:
    duties = _duties(plan.after)
    ended = [duty for duty in _duties(plan.before) if duty not in duties] if plan.before else []
    facts = [
        *duties,
        *(("No longer", f"{verb.lower()} {what}") for verb, what in ended),
        ("Recorded", ", ".join(plan.after.columns) or "that a row changed"),
        ("Source", _SOURCES[plan.after.source]),
    ]
    held = f"Installing may hold up the table's writers for {format_duration(lock_timeout_s)}."
    blocks: list[Block] = [
        _script(script),
        Facts(facts),
        Paragraph(f"{_COSTS[plan.after.source]} {held}"),
    ]
    blocks.append(Paragraph(_MENDING + (_WATCHING if plan.event_trigger else "")))
    if plan.sweep:
        why = "Changes to this table may have been missed, so all" if plan.in_doubt else "All"
        text = f"{why} of the table's keys will be evicted by the follower, at its --sweep-rate."
        blocks.append(Paragraph(text, "warning"))
    elif plan.older:
        blocks.append(Paragraph(f"{_older(plan)} --sweep would evict them.", "warning"))
    if any(keys.parse(template).needs_a_walk for template in plan.after.evict):
        text = (
            "A template with a * needs a scan of the whole keyspace, so its keys are evicted later "
            "than others. While rows keep changing, the scans take up to --max-load of Redis's "
            "time."
        )
        blocks.append(Paragraph(text, "warning"))
    return Document(f"Plan to follow {plan.after.label}", [*blocks, *_warnings(warnings)])


def _older(plan: InstallPlan) -> str:
    plain, tags = keys.by_kind(plan.older)
    named = ", ".join([*plain, *(f"the tag {tag}" for tag in tags)])
    return f"Keys that were cached before now ({named}) may be stale already."


def _ways_to_evict_older(plan: InstallPlan, paste: Paste) -> tuple[list[str], str]:
    """The commands for only the stale ones, and the command for all."""
    exact = [paste(*words) for text in plan.older if (words := _stale_words(text, plan.table))]
    kept = () if plan.event_trigger else ("--no-event-trigger",)
    return exact, paste("follow", "install", "--table", plan.after.label, "--sweep", *kept)


def older_keys_data(plan: InstallPlan, paste: Paste) -> Data:
    exact, whole = _ways_to_evict_older(plan, paste)
    older = {"templates": plan.older, "evict_stale": exact, "evict_all": whole}
    return {"sweep": plan.sweep, "older_keys": older if plan.older else None}


def _stale_words(text: str, table: Relation) -> list[str] | None:
    """The `stale` command for a template, if its keys stand for the rows that it names."""
    template = keys.parse(text)
    if template.is_tag or template.needs_a_walk or not template.columns:
        return None
    tests = (
        f"{sql.Identifier(name).as_string()} = ${place}"
        for place, name in enumerate(dict.fromkeys(template.columns), 1)
    )
    query = f"SELECT * FROM {table.label} WHERE {' AND '.join(tests)}"
    return ["stale", "--key", text, "--query", query, "--full", "--evict"]


def installed(plan: InstallPlan, running: bool, event_trigger: bool, paste: Paste) -> Document:
    followed = plan.after
    blocks: list[Block] = [Paragraph(f"{followed.label} is followed.", "good")]
    if running:
        blocks.append(Paragraph("The running follower will pick this table up."))
    else:
        builds = ", which also builds the filter" if followed.filters else ""
        blocks += [Paragraph(f"Now start the follower{builds}:"), Code([paste("follow", "run")])]
    if not event_trigger:
        blocks.append(Paragraph(_UNWATCHED + _UNWATCHED_ENDS[followed.source], "quiet"))
    if plan.older:
        exact, whole = _ways_to_evict_older(plan, paste)
        blocks.append(Paragraph(_older(plan), "warning"))
        if exact:
            text = (
                "To evict only the keys that differ from their rows (adjust the query to match "
                "what you cache):"
            )
            blocks += [Paragraph(text), Code(exact)]
        blocks += [Paragraph("To evict them all, at a steady pace:"), Code([whole])]
    return Document("", blocks)


def uninstall_plan(
    followed: Followed, script: str | None, last: bool, lock_timeout_s: float
) -> Document:
    rest = "the schema cachectl" if last else "its rows in the outbox"
    what = "the table's triggers"
    if followed.source == "wal":
        what = "the table from the publication, the replication slot if no other table needs it,"
    facts = [("No longer", f"{verb.lower()} {what}") for verb, what in _duties(followed)]
    effect = Paragraph(
        f"This removes {what} and {rest}. Changes that are still waiting are not "
        f"applied. It may hold up the table's users for {format_duration(lock_timeout_s)}."
    )
    blocks: list[Block] = [_script(script), Facts(facts), effect]
    return Document(f"Plan to stop following {followed.label}", blocks)


def uninstalled(followed: Followed, unreleased: str | None, drops: Sequence[str]) -> Document:
    blocks: list[Block] = [Paragraph(f"{followed.label} is no longer followed.", "good")]
    if unreleased:
        text = (
            f"Redis was not told ({unreleased}). Applications will stop trusting the table's Bloom "
            "filters when the follower's lease runs out."
        )
        blocks.append(Paragraph(text, "warning"))
    if drops:
        blocks += [
            Paragraph(
                "The table's Bloom filters stay in Redis, but nothing keeps them current. To "
                "remove them:"
            ),
            Code(drops),
        ]
    return Document("", blocks)


def status_data(status: Status) -> Data:
    tables = [
        {
            "table": each.table,
            "followed": each.followed,
            "source": each.source if each.followed else None,
            "triggers_healthy": each.followed and not each.source_problems,
            **_evictions_data(each.evict),
            "warnings": each.warnings,
            "unswept_since": each.unswept_since,
            "filters": [health_data(health) for health in each.filters],
        }
        for each in status.tables
    ]
    return {
        "healthy": status.healthy,
        "problems": status.problems,
        "running": status.running,
        "silent_s": status.silent_s,
        "backlog": status.backlog,
        "lag_s": status.lag_s,
        "sweeps": status.sweeps,
        "slot": status.slot and asdict(status.slot),
        "event_trigger": status.event_trigger,
        "tables": tables,
    }


def describe_slot(slot: SlotStatus) -> str:
    limit = f"of at most {format_size(slot.limit_bytes)}" if slot.limit_bytes else "with no limit"
    return f"{slot.name} keeps {format_size(slot.retained_bytes)} of WAL, {limit}"


def status_document(status: Status) -> Document:
    follower = "running" if status.running else "not running"
    if status.silent_s is not None:
        follower += f", last heard from {format_duration(round(max(status.silent_s, 0), 1))} ago"
    more = " or more" if status.backlog >= MOST_COUNTED else ""
    facts = [
        ("Follower", follower),
        ("Backlog", plural(status.backlog, "change") + more),
        ("Lag", format_duration(round(status.lag_s, 3))),
        *([("Sweeps", f"{status.sweeps:,} waiting")] if status.sweeps else []),
        *([("Slot", describe_slot(status.slot))] if status.slot else []),
        (
            "DDL",
            "detected by an event trigger"
            if status.event_trigger
            else "detected by polling the catalog",
        ),
    ]
    blocks: list[Block] = []
    for each in status.tables:
        if not each.followed:
            continue
        label = "Publication" if each.source == "wal" else "Triggers"
        rows = [(label, "broken" if each.source_problems else "healthy")]
        rows += _evictions(each.evict)
        for health in each.filters:
            left = format_duration(round(health.lease_left_s, 1))
            lease = f"lease for {left}" if health.lease_left_s else "no lease"
            fill = f", {format_percent(health.fill)} full" if health.filter else ""
            rows.append(("Filter", f"{health.name}: {health.state}, {lease}{fill}"))
        blocks += [Heading(each.table), Facts(rows), *_warnings(each.warnings)]
        if each.unswept_since:
            text = (
                f"Any keys that were cached before {each.unswept_since} may be stale. 'cachectl "
                "stale --evict' removes only the stale keys. 'cachectl follow install --sweep' "
                "removes all of them."
            )
            blocks.append(Paragraph(text, "quiet"))
    verdicts = [Paragraph(f"Unhealthy: {problem}.", "critical") for problem in status.problems]
    summary = [Facts(facts)] if blocks else []
    return Document("", [*(verdicts or [Paragraph("Healthy.", "good")]), *summary, *blocks])
