from pathlib import Path

import click

from cachectl.cli import options
from cachectl.cli.command import Command


def _rule_ids(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    """From the rules' file names, since importing the rules is too slow for a Tab."""
    files = Path(__file__).parents[2].glob("*/rules/[a-z]*.py")
    return sorted(id_ for file in files if (id_ := file.stem.replace("_", "-")).startswith(start))


@click.command(
    "explain",
    cls=Command,
    short_help="Say what a rule reports, why, and how to fix it.",
    examples=[
        ("List the rules", "cachectl explain"),
        ("Read about one", "cachectl explain expiry-cliff"),
    ],
)
@click.argument("rule", required=False, shell_complete=_rule_ids)
@options.output_options("markdown")
def command(rule: str | None) -> None:
    """Say what a rule of audit or edge reports, why, how to fix it, and its thresholds."""
    from cachectl.cli.invocation import Invocation
    from cachectl.cli.rules import every_rule
    from cachectl.errors import UsageError, did_you_mean
    from cachectl.findings.explanation import index_document, rule_blocks, rule_data
    from cachectl.report.model import Document

    run, rules = Invocation(), every_rule()
    if rule is None:
        run.emit(
            {"rules": [rule_data(each) for each in rules.values()]},
            lambda: index_document(rules.values()),
        )
        return
    found = rules.get(rule.lower().replace("_", "-"))
    if found is None:
        raise UsageError(f"there is no rule '{rule}'", did_you_mean(rule, rules))
    run.emit(rule_data(found), lambda: Document(found.id, rule_blocks(found)))
