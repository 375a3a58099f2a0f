import click

from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.cli.postgres_options import dsn_of, postgres_options
from cachectl.errors import CannotFinish, Exit


@click.command(
    "discover",
    cls=Command,
    short_help="Find which keys cache which rows.",
    examples=[
        ("See the plan, then decide", "cachectl discover --dsn postgresql://app@db/shop"),
        ("For a script", "cachectl discover --yes --format json"),
    ],
)
@click.option("--sample", type=options.COUNT, help="Key names to scan.  [default: 250,000]")
@click.option(
    "--query-timeout",
    type=options.DURATION.at_most("1h"),
    help="Longest time for one query.  [default: 2s]",
)
@options.max_load_option
@options.consent_options
@options.output_options("markdown", "html")
@postgres_options
@options.redis_options
def command(sample: int | None, query_timeout: float | None) -> Exit:
    """Find each family's key template, its table, and the columns that it holds.

    It takes the ids from a few keys' names, looks them up in Postgres's unique indexes, and
    compares the rows with the cached values. It only reads, and shows no value. For a family that
    is a plain copy of its rows, it prints the command that keeps the keys fresh. For a family that
    may be state, it prints a question for you.
    """
    from cachectl.cli.discovering import cost_of, discover_with, options_of
    from cachectl.cli.invocation import Invocation
    from cachectl.discover import document
    from cachectl.servers import postgres

    run = Invocation()
    chosen, dsn = options_of(run, sample=sample, timeout_s=query_timeout), dsn_of(run)
    plan = {"command": "discover", "plan": dict(document.plan_rows(chosen))}
    if not run.consent("Go ahead?", plan, document.plan_document(chosen), cost_of(run, chosen)):
        return Exit.DONE
    with run.connect() as deployment, postgres.connect(dsn) as db:
        found = discover_with(deployment, db, chosen)
    run.emit(
        document.discovery_data(found, run.pasteable),
        lambda: document.discovery_document(found, run.pasteable, everything=run.writes_a_file),
    )
    if found.unseen:
        raise CannotFinish(found.unseen)
    return Exit.DONE
