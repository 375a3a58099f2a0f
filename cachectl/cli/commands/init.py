import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.cli.postgres_options import dsn_of, postgres_options
from cachectl.errors import CannotFinish, UsageError

if TYPE_CHECKING:
    from cachectl.audit.judge import Audit
    from cachectl.cli.invocation import Invocation
    from cachectl.discover.result import Discovery
    from cachectl.keynames.kinds import Kind

_ANSWERS: dict[str, "Kind"] = {"c": "cache", "s": "state", "i": "index"}


@click.command(
    "init",
    cls=Command,
    short_help="Ask what the unknown keys are, and write cachectl.toml.",
    examples=[
        ("Start a config file here", "cachectl init -u redis://cache:6379/0"),
        ("Also find the families that cache rows", "cachectl init --dsn postgresql://app@db/shop"),
    ],
)
@click.option(
    "-o",
    "--output",
    "name",
    type=options.FILE,
    default="cachectl.toml",
    show_default=True,
    help="The file to create.",
)
@options.max_load_option
@options.yes_option
@options.format_option()
@postgres_options
@options.redis_options
def command(name: str) -> None:
    """Write a commented config file that lists the server's key families.

    On a terminal it asks about each family whose kind is in doubt, and writes the answers. If
    there is a config already it only adds answers to it, and never overwrites or hides it.

    With a Postgres address it first does what cachectl discover does. A family that holds nothing
    but its rows is written as cache, with a check for cachectl stale, and is not asked about.
    """
    import datetime
    from functools import partial

    from cachectl.audit.judge import judge
    from cachectl.audit.starter import answer_lines, check_lines, starter_config
    from cachectl.cli.collect import take_whole_snapshot
    from cachectl.cli.invocation import Invocation, require_writable
    from cachectl.config.file import FILE_NAME, add_entries, find_config
    from cachectl.discover.proposals import cache_patterns, new_checks
    from cachectl.report.model import Document, Paragraph
    from cachectl.units import plural

    path, today, asking = Path(name), datetime.date.today(), sys.stdin.isatty()
    existing = find_config() if name == FILE_NAME else None
    run = Invocation()
    adds = asking or bool(run.options.yes and dsn_of(run))
    require_writable("--output", existing if existing and adds else path)
    if (existing and not adds) or (path.exists() and not existing):
        raise UsageError(
            f"there is a config already, in {existing or path}", "-o writes a new one beside it."
        )
    found = _discovery(run)
    with run.connect() as deployment:
        snapshot = take_whole_snapshot(run, deployment)
    if unseen := snapshot.keyspace.mostly_unseen or (found and found.unseen):
        raise CannotFinish(unseen, "Nothing was written.")
    audit = judge(snapshot, run.config, today)
    audited = {each.stats.pattern for each in snapshot.residents()}
    copies = cache_patterns(found, run.config.families, audited) if found else []
    proposed: dict[str, Kind] = dict.fromkeys(copies, "cache")
    answers = _ask(audit, proposed, found) if asking else {}
    checks = new_checks(found, run.config.stale_checks if existing else ()) if found else []
    families, kinds = len(snapshot.keyspace.families), proposed | answers
    try:
        if existing:
            kind_lines = partial(answer_lines, kinds, snapshot)
            add_entries(existing, families=kind_lines, stale_checks=partial(check_lines, checks))
            done = f"Added {plural(len(answers), 'answer')} to {existing}."
        else:
            with path.open("x", encoding="utf-8") as file:
                file.write(starter_config(snapshot, kinds, checks, str(run.address), today))
            answered = f" and {plural(len(answers), 'answer')}" if answers else ""
            done = f"Wrote {path}, with {plural(families, 'family', 'families')}{answered}."
    except OSError as error:
        raise CannotFinish(f"cannot write {existing or path}: {error.strerror}") from error
    if found:
        cache, new = plural(len(proposed), "family", "families"), plural(len(checks), "check")
        done += (
            f" From the rows in Postgres, it marked {cache} as cache, and added {new} for cachectl "
            "stale."
        )
    elif dsn_of(run):
        done += " Postgres was not searched: that needs your consent (--yes)."
    data = {
        "command": "init",
        "path": existing or name,
        "families": families,
        "answers": answers,
        "proposed": proposed,
        "stale_checks": [each.key for each in checks],
    }
    run.emit(data, lambda: Document("", [Paragraph(done)]))


def _discovery(run: "Invocation") -> "Discovery | None":
    """An address that only the environment gives is an offer, and --dsn is a request."""
    if not (dsn := dsn_of(run)):
        return None
    from cachectl.cli.discovering import cost_of, discover_with, options_of
    from cachectl.discover.document import plan_document
    from cachectl.servers import postgres

    chosen = options_of(run)
    if run.options.dsn:
        run.consent("Go ahead?", {"command": "init"}, plan_document(chosen), cost_of(run, chosen))
    elif not (run.options.yes or run.offer("Go ahead?", plan_document(chosen))):
        return None
    with run.connect() as deployment, postgres.connect(dsn) as db:
        return discover_with(deployment, db, chosen)


def _ask(audit: "Audit", proposed: Collection[str], found: "Discovery | None") -> dict[str, "Kind"]:
    from cachectl.audit import fixes
    from cachectl.audit.starter import summary
    from cachectl.discover.proposals import families_in
    from cachectl.discover.result import IS_IT_CACHE
    from cachectl.keynames.masking import mask
    from cachectl.text import printable

    families = list(audit.snapshot.families())
    mapped = {s.pattern: families_in(found, s.pattern) for s in families} if found else {}
    settled = [p for p, each in mapped.items() if each and all(f.pattern in proposed for f in each)]
    remarks = {
        pattern: printable(f"The values look like rows of {family.table}. {doubt.reason}")
        for pattern, each in mapped.items()
        for family in each
        for doubt in family.doubts
        if doubt.question == IS_IT_CACHE
    }
    unknown = [each.stats for each in audit.snapshot.residents() if each.family.kind == "unknown"]
    like_rows = [stats for stats in families if stats.pattern in remarks]
    doubtful = {s.pattern: s for s in (*unknown, *audit.asked, *like_rows) if not s.family.declared}
    asked = [s for s in doubtful.values() if fixes.selectors(s) and s.pattern not in settled]
    if asked:
        click.echo(
            "Nothing shows what these families are. For each, answer:\n"
            "  c  cache: it can be loaded again, so fixes may expire or evict it\n"
            "  s  state: it must be kept\n"
            "  i  index: it tells which cache entries to invalidate\n"
            "Enter leaves one unanswered.",
            err=True,
        )
    answers: dict[str, Kind] = {}
    choices = options.choice(*_ANSWERS, *_ANSWERS.values(), "")
    for number, stats in enumerate(asked, 1):
        example = mask(stats.examples[0].name, stats.pattern)
        click.echo(f"\n{stats.pattern}\n  {summary(stats)}; such as {example}", err=True)
        if stats.pattern in remarks:
            click.echo(f"  {remarks[stats.pattern]}", err=True)
        question = f"  {number} of {len(asked)} [c/s/i]"
        answer = click.prompt(
            question, "", type=choices, show_choices=False, show_default=False, err=True
        )
        if answer:
            answers |= dict.fromkeys(fixes.selectors(stats), _ANSWERS[answer[0]])
    return answers
