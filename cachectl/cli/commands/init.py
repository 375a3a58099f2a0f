import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.errors import CannotFinish, UsageError

if TYPE_CHECKING:
    from cachectl.audit.judge import Audit
    from cachectl.keynames.kinds import Kind

_ANSWERS: dict[str, "Kind"] = {"c": "cache", "s": "state", "i": "index"}


@click.command(
    "init",
    cls=Command,
    short_help="Ask what the unknown keys are, and write cachectl.toml.",
    examples=[("Start a config file here", "cachectl init -u redis://cache:6379/0")],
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
@options.format_option()
@options.redis_options
def command(name: str) -> None:
    """Write a commented config file that lists the server's key families.

    On a terminal it asks about each family whose kind is in doubt, and writes the answers. If
    there is a config already it only adds answers to it, and never overwrites or hides it.
    """
    import datetime

    from cachectl.audit.judge import judge
    from cachectl.audit.starter import answer_lines, starter_config
    from cachectl.cli.collect import take_whole_snapshot
    from cachectl.cli.invocation import Invocation, require_writable
    from cachectl.config.file import FILE_NAME, add_families, find_config
    from cachectl.report.model import Document, Paragraph
    from cachectl.units import plural

    path, today, asking = Path(name), datetime.date.today(), sys.stdin.isatty()
    existing = find_config() if name == FILE_NAME else None
    require_writable("--output", existing if existing and asking else path)
    if (existing and not asking) or (path.exists() and not existing):
        raise UsageError(
            f"there is a config already, in {existing or path}", "-o writes a new one beside it."
        )
    run = Invocation()
    with run.connect() as deployment:
        snapshot = take_whole_snapshot(run, deployment)
    if unseen := snapshot.keyspace.mostly_unseen:
        raise CannotFinish(unseen, "Nothing was written.")
    answers = _ask(judge(snapshot, run.config, today)) if asking else {}
    families = len(snapshot.keyspace.families)
    try:
        if existing:
            add_families(existing, lambda table: answer_lines(answers, snapshot, table))
            done = f"Added {plural(len(answers), 'answer')} to {existing}."
        else:
            with path.open("x", encoding="utf-8") as file:
                file.write(starter_config(snapshot, answers, str(run.address), today))
            answered = f" and {plural(len(answers), 'answer')}" * bool(answers)
            done = f"Wrote {path}, with {plural(families, 'family', 'families')}{answered}."
    except OSError as error:
        raise CannotFinish(f"cannot write {existing or path}: {error.strerror}") from error
    data = {"command": "init", "path": existing or name, "families": families, "answers": answers}
    run.emit(data, lambda: Document("", [Paragraph(done)]))


def _ask(audit: "Audit") -> dict[str, "Kind"]:
    from cachectl.audit import fixes
    from cachectl.audit.starter import summary
    from cachectl.keynames.masking import mask

    unknown = [each.stats for each in audit.snapshot.residents() if each.family.kind == "unknown"]
    doubtful = {s.pattern: s for s in (*unknown, *audit.asked) if not s.family.declared}
    asked = [stats for stats in doubtful.values() if fixes.selectors(stats)]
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
        question = f"  {number} of {len(asked)} [c/s/i]"
        answer = click.prompt(
            question, "", type=choices, show_choices=False, show_default=False, err=True
        )
        if answer:
            answers |= dict.fromkeys(fixes.selectors(stats), _ANSWERS[answer[0]])
    return answers
