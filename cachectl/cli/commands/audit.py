from pathlib import Path
from typing import TYPE_CHECKING

import click

from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.errors import Exit
from cachectl.report.formats import FORMATS

if TYPE_CHECKING:
    from cachectl.audit.rule import Severity


@click.command(
    "audit",
    cls=Command,
    short_help="Diagnose a live Redis; changes nothing.",
    examples=[
        ("Diagnose from a sample, in seconds", "cachectl audit -u redis://cache:6379/0"),
        ("Examine every key, gently", "cachectl audit --full --max-load 10"),
        ("Find a leak, from yesterday's JSON", "cachectl audit --compare yesterday.json"),
        ("Fail a job on a critical finding", "cachectl audit --fail-on critical --format json"),
    ],
)
@click.option("--full", is_flag=True, help="Examine every key, not a sample.")
@click.option(
    "--sample", type=options.COUNT, default="250,000", show_default=True, help="Keys to examine."
)
@click.option(
    "--fail-on",
    type=options.choice("info", "warning", "critical"),
    help="Exit 1 on a finding this severe or worse.",
)
@click.option(
    "--all", "everything", is_flag=True, help="List every finding and family, as a file does."
)
@click.option(
    "--compare", "saved", type=options.FILE, help="Show what changed since this JSON audit."
)
@options.observe_options
@options.reveal_keys_option
@options.max_load_option
@options.output_options(*FORMATS)
@options.redis_options
def command(
    full: bool,
    sample: int,
    fail_on: "Severity | None",
    everything: bool,
    observe: float | None,
    saved: str | None,
) -> Exit:
    """Find what will hurt in a live Redis, and print how to fix it.

    Groups the keys into families, forecasts their expiries, and checks the eviction policy,
    memory and server health against what is really stored. It writes nothing, and every line
    of its fixes is safe to paste. Ctrl-C prints what it has so far.
    """
    import datetime

    from cachectl.audit import compare
    from cachectl.audit.data import audit_data
    from cachectl.audit.document import audit_document
    from cachectl.audit.judge import judge
    from cachectl.audit.suite import audit_suite
    from cachectl.cli.collect import take_snapshot
    from cachectl.cli.invocation import Invocation
    from cachectl.errors import CannotFinish

    run = Invocation()
    old = compare.read_saved(Path(saved)) if saved else None
    with run.connect() as deployment:
        snapshot = take_snapshot(run, deployment, None if full else sample, observe)
    audit = judge(snapshot, run.config, datetime.date.today())
    data, changes = audit_data(audit, run.show_key), []
    if old:
        comparison = compare.compare(old, audit)
        data["comparison"] = compare.comparison_data(comparison)
        changes = list(compare.comparison_blocks(comparison))
    everything |= run.writes_a_file
    run.emit(
        data,
        lambda: audit_document(audit, run.show_key, changes, everything=everything),
        lambda: audit_suite(audit, fail_on or "warning", run.config_name),
    )
    if snapshot.keyspace.interrupted:
        return Exit.INTERRUPTED
    if snapshot.keyspace.failure:
        raise CannotFinish(f"the report is partial: {snapshot.keyspace.failure}")
    return Exit.GATE_FAILED if fail_on and audit.reaches(fail_on) else Exit.DONE
