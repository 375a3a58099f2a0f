from pathlib import Path
from typing import TYPE_CHECKING

import click

from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.cli.postgres_options import dsn_of, postgres_options
from cachectl.errors import CannotFinish, Exit, UsageError

if TYPE_CHECKING:
    from cachectl.cli.collect import Observing
    from cachectl.cli.invocation import Invocation
    from cachectl.coldstart.limit import LoadLimit
    from cachectl.coldstart.prediction import Assumptions, Prediction

# The last second must be whole, though the server's clock measures the window.
_MARGIN_S = 0.05


@click.command(
    "cold-start",
    cls=Command,
    short_help="Predict the load on Postgres if Redis restarts or is gone.",
    examples=[
        ("Would Postgres have the connections?", "cachectl cold-start --dsn postgresql://db/shop"),
        (
            "Fail a job if 40 connections would be too few",
            "cachectl cold-start --limit 40 --strict -y",
        ),
        ("Keep the keys for cachectl warm", "cachectl cold-start --save keys.json"),
    ],
)
@click.option(
    "--duration",
    type=options.DURATION.at_most("1h"),
    default="60s",
    show_default=True,
    help="How long to observe. The prediction covers this long after a flush.",
)
@click.option(
    "--limit",
    type=options.COUNT,
    help="Loads that the database can take at once.  [default: the free connections of --dsn]",
)
@click.option("--strict", is_flag=True, help="Exit 1 if the limit is exceeded.")
@click.option(
    "--save", type=options.FILE, help="Save the keys most worth warming, for cachectl warm."
)
@click.option(
    "--load-time",
    type=options.DURATION.at_most("10m"),
    help="The load time to assume for families whose loads could not be timed.",
)
@click.option(
    "--shared-loads/--no-shared-loads",
    "shared",
    default=None,
    help="Whether callers that miss the same key share one load.  [default: as the traffic shows]",
)
@options.max_load_option
@options.consent_options
@options.output_options("markdown", "html")
@postgres_options
@options.redis_options
def command(
    duration: float,
    limit: int | None,
    strict: bool,
    save: str | None,
    load_time: float | None,
    shared: bool | None,
) -> Exit:
    """Predict the loads in each second after a flush, and during an outage, without causing either.

    It watches the traffic as hitrate does, times each family's loads, and replays the reads against
    an empty cache. It compares the number of loads running at once with Postgres's free
    connections, or with --limit.
    """
    from cachectl.cli.collect import Observing
    from cachectl.cli.invocation import Invocation
    from cachectl.coldstart import document, key_file
    from cachectl.coldstart.limit import free_connections, given_limit
    from cachectl.coldstart.prediction import Assumptions

    run = Invocation()
    dsn = dsn_of(run)
    if duration < 1:
        raise UsageError("--duration must be at least 1s")
    if strict and not (limit or dsn):
        raise UsageError("--strict needs a limit: give --dsn or --limit")
    if save:
        key_file.require_replaceable(Path(save))
    observing = Observing(run, duration + _MARGIN_S, with_history=True)
    if run.options.dry_run:
        return observing.show_plan()
    room = given_limit(limit) if limit else free_connections(dsn) if dsn else None
    prediction = _observe(run, observing, duration, Assumptions(load_time, shared), room)
    keys = key_file.worth_having(prediction) if save else []
    if save and keys:
        key_file.write_keys(Path(save), keys)
    data = {**document.prediction_data(prediction), "saved_keys": len(keys) if save else None}
    advice, fix = _next_step(run, prediction, save, len(keys))
    run.emit(data, lambda: document.prediction_document(prediction, str(run.address), advice, fix))
    if prediction.traffic.interrupted:
        return Exit.INTERRUPTED
    if strict and prediction.over_limit:
        return Exit.GATE_FAILED
    if why := prediction.doubt if strict else prediction.traffic.mostly_unseen:
        raise CannotFinish(f"cannot tell whether the limit would hold: {why}")
    if save and not keys:
        raise CannotFinish(f"no key that was read is worth having, so {save} was not written")
    return Exit.DONE


def _observe(
    run: "Invocation",
    observing: "Observing",
    duration_s: float,
    given: "Assumptions",
    limit: "LoadLimit | None",
) -> "Prediction":
    import time
    from dataclasses import replace

    from cachectl.coldstart.prediction import predict
    from cachectl.report.progress import ProgressLine
    from cachectl.traffic.counters import counted, read_reports
    from cachectl.traffic.measure import Session

    def show_progress() -> bool:
        progress(int(time.monotonic() - began), int(duration_s))
        return False

    with run.connect() as deployment:
        observing.settle_consent(deployment)
        earlier, began = read_reports(deployment), time.monotonic()
        with ProgressLine("Observing", "seconds") as progress, Session(show_progress) as session:
            traffic = observing(deployment, session)
        reports = read_reports(deployment)
    if traffic.interrupted and traffic.seconds < 1:
        raise KeyboardInterrupt
    given = replace(
        given,
        published=counted(reports, (), ()),
        published_meanwhile=counted(reports, earlier, ()) or counted(reports, (), ()),
        library_locks=all(report.settings.lock for report in reports),
    )
    return predict(traffic, given, limit)


def _next_step(
    run: "Invocation", prediction: "Prediction", save: str | None, saved: int
) -> tuple[str, list[str]]:
    from cachectl.text import shell
    from cachectl.units import plural

    if save and saved:
        advice = (
            f"Saved {plural(saved, 'key')}. To fill them before the traffic comes, run one of "
            "these:"
        )
        ways = (["--app", "MODULE:FUNCTION"], ["--key", "TEMPLATE", "--http", "URL"])
        return advice, [
            shell("cachectl", "warm", save, *ways[0]),
            run.pasteable.cachectl("warm", *ways[1], operand=save),
        ]
    if any(map(prediction.is_over, prediction.after_flush)):
        advice = "Save the keys most worth having, so that cachectl warm can fill them first:"
        return advice, [run.pasteable.cachectl("cold-start", "--save", "keys.json")]
    return "", []
