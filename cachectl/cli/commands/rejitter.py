from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cachectl import units
from cachectl.cli import billing, options
from cachectl.cli.command import Command
from cachectl.errors import CannotFinish, Exit, UsageError

if TYPE_CHECKING:
    from cachectl.cli.invocation import Invocation
    from cachectl.rejitter.apply import Result
    from cachectl.rejitter.request import RejitterRequest
    from cachectl.rejitter.spread import Direction, Spread


@click.command(
    "rejitter",
    cls=Command,
    short_help="Flatten an expiry cliff by spreading out keys' expiry times.",
    examples=[
        ("See the plan, then decide", "cachectl rejitter 'product:*'"),
        (
            "Keep expiries under a rate, from cron",
            "cachectl rejitter 'product:*' --max-rate 500/s -y",
        ),
        ("Give a TTL to cache that has none", "cachectl rejitter 'search:*' --set-missing 1h"),
        ("Put the deadlines back", "cachectl rejitter --undo rejitter.journal"),
    ],
)
@click.argument("patterns", metavar="PATTERN", nargs=-1)
@click.option(
    "--window",
    metavar="DURATION|N%",
    help="How far to spread, as a time or a share of each remaining TTL.  [default: 15%]",
)
@click.option(
    "--max-rate", type=options.RATE, help="Pick the window that stays under this, as in 500/s."
)
@click.option(
    "--direction",
    type=options.choice("later", "earlier", "both"),
    default="later",
    help="Which way expiry times move. Keys whose values hold their own expiry can only move "
    "earlier.  [default: later]",
)
@click.option(
    "--distribution",
    type=options.choice("uniform", "gaussian"),
    default="uniform",
    help="How expiry times are spread across the window.  [default: uniform]",
)
@click.option("--except", "excepted", metavar="PATTERN", multiple=True, help="Leave these alone.")
@click.option("--include-unknown", is_flag=True, help="Also change keys of unknown kind.")
@click.option(
    "--include-state",
    is_flag=True,
    help="Also change locks and other state, and keys of unknown kind.",
)
@click.option(
    "--set-missing",
    type=options.DURATION.at_most("3650d"),
    help="Give this TTL, jittered, to cache keys that have none. They are deleted when that TTL "
    "ends.",
)
@click.option("--missing-only", is_flag=True, help="With --set-missing: leave existing TTLs alone.")
@click.option(
    "--journal",
    type=options.FILE,
    help="Where to record the old expiry times, for --undo. Default: a new file in your state "
    "folder.",
)
@click.option("--undo", type=options.FILE, help="Restore the expiry times in this journal.")
@click.option(
    "--max-lag",
    type=options.DURATION,
    default="5s",
    show_default=True,
    help="Pause while a replica is this far behind.",
)
@options.max_load_option
@options.consent_options
@options.output_options()
@options.redis_options
def command(
    patterns: tuple[str, ...],
    window: str | None,
    max_rate: float | None,
    direction: "Direction",
    distribution: str,
    excepted: tuple[str, ...],
    include_state: bool,
    include_unknown: bool,
    set_missing: float | None,
    missing_only: bool,
    journal: str | None,
    undo: str | None,
    max_lag: float,
) -> Exit:
    """Spread out the expiry times of keys that match PATTERN, so that they do not expire together.

    It shows its plan and asks. It leaves alone keys without a TTL, keys that are not known to be
    cache, and any key that the application rewrites meanwhile. A second run changes nothing.
    """
    from cachectl.cli.invocation import Invocation
    from cachectl.rejitter.request import RejitterRequest

    run = Invocation()
    output, kept = run.options.output, journal or undo
    if output and kept and Path(output).resolve() == Path(kept).resolve():
        raise UsageError("--output would overwrite the journal")
    if undo is not None:
        choices = (window, max_rate, excepted, include_state, include_unknown, set_missing)
        if any((patterns, journal, missing_only, *choices)):
            raise UsageError("--undo takes no pattern, window or --journal")
        return _undo(run, Path(undo), max_lag)
    if not patterns:
        raise UsageError("give a pattern, or --undo FILE", "As in: cachectl rejitter 'product:*'")
    if len(patterns) > 1 or _is_file(patterns[0]):
        raise UsageError(
            f"the shell seems to have expanded the pattern to file names, such as '{patterns[0]}'",
            "Give one pattern, in quotes: 'product:*'",
        )
    if window and max_rate:
        raise UsageError("give --window or --max-rate, not both")
    if missing_only and not set_missing:
        raise UsageError("--missing-only needs --set-missing")
    if set_missing is not None and set_missing < 10:
        raise UsageError("--set-missing must be at least 10s")
    if max_rate and distribution == "gaussian":
        raise UsageError("--max-rate needs the uniform distribution, which has the lowest peak")
    request = RejitterRequest(
        patterns[0],
        replace(_spread(direction, window, max_rate), gaussian=distribution == "gaussian"),
        excepted,
        include_state,
        include_unknown or include_state,
        set_missing,
        missing_only,
        run.config.families,
        run.options.max_load,
    )
    return _rejitter(run, request, journal, max_lag)


def _spread(direction: "Direction", window: str | None, max_rate: float | None) -> "Spread":
    from cachectl.rejitter.spread import Spread

    spread = Spread(direction, max_rate=max_rate)
    if window is not None and window.strip().endswith("%"):
        spread = Spread(direction, share=units.parse_percent(window))
        if not 0 < spread.share <= 1:
            raise UsageError("--window must be more than zero, and at most 100%")
    elif window is not None:
        seconds = units.parse_duration(window)
        if not 1 <= seconds <= 365 * 86_400:
            raise UsageError("--window must be more than zero: from 1s to 365d")
        spread = Spread(direction, seconds=seconds)
    return spread


def _is_file(name: str) -> bool:
    return not set(name) & set("*?[") and any(entry.name == name for entry in Path().iterdir())


def _rejitter(
    run: "Invocation", request: "RejitterRequest", named: str | None, max_lag_s: float
) -> Exit:
    from cachectl.rejitter import document
    from cachectl.rejitter.apply import apply
    from cachectl.rejitter.journal import Journal, default_path
    from cachectl.rejitter.plan import make_plan
    from cachectl.report.progress import ProgressLine

    with run.connect() as deployment:
        with ProgressLine("Planning") as progress:
            plan = make_plan(deployment, request, progress)
        data = document.plan_data(plan)
        if not plan.matched:
            from cachectl.cli.collect import examine

            near = document.near_patterns(request.pattern, examine(run, deployment, 10_000))
            run.emit(
                data | {"near": near}, lambda: document.no_match_document(request.pattern, near)
            )
            return Exit.DONE
        if plan.idle:
            run.emit(data, lambda: document.plan_document(plan))
            return Exit.DONE
        cost = billing.cost(deployment.provider, billing.FOR_A_NEW_TTL * plan.matched)
        if not run.consent("Change these keys?", data, document.plan_document(plan), cost):
            return Exit.DONE
        path = Path(named).absolute() if named else default_path()
        with (
            Journal.open(path, deployment, create=True) as journal,
            ProgressLine("Changing") as bar,
        ):
            result = apply(deployment, plan, journal, max_lag_s, bar)
    if not journal.keys and not named:  # or a cron job would leave one for each run
        path.unlink()
    return _finish(run, data, result, path if journal.keys else None)


def _undo(run: "Invocation", path: Path, max_lag_s: float) -> Exit:
    from cachectl.rejitter.apply import Result
    from cachectl.rejitter.deadlines import Deadlines
    from cachectl.rejitter.document import result_data
    from cachectl.rejitter.journal import Journal
    from cachectl.rejitter.undo import count_keys, undo
    from cachectl.report.model import Document, Paragraph
    from cachectl.report.progress import ProgressLine

    with run.connect() as deployment, Journal.open(path, deployment, create=False) as journal:
        deployment.require_writable()
        load, clustered = run.options.max_load, deployment.mode == "cluster"
        nodes = [Deadlines(node, load, clustered=clustered) for node in deployment.nodes]
        for node in nodes:
            node.require("PERSIST")
        keys = count_keys(journal)
        intent = Paragraph(
            f"Up to {units.plural(keys, 'key')} will get back the expiry time recorded in {path}. "
            "A key is skipped if its TTL was changed after rejitter ran, or if the old time would "
            "expire it at once."
        )
        plan = Document(f"Plan to undo on {deployment.address}", [intent])
        cost = billing.cost(deployment.provider, billing.FOR_A_NEW_TTL * keys)
        if not run.consent("Restore them?", result_data(Result(keys), path), plan, cost):
            return Exit.DONE
        with ProgressLine("Restoring") as progress:
            result = undo(deployment, nodes, journal, keys, max_lag_s, progress)
    return _finish(run, {}, result, path)


def _finish(
    run: "Invocation", data: dict[str, object], result: "Result", journal: Path | None
) -> Exit:
    from cachectl.rejitter.document import how_far, result_data, result_document

    run.emit(
        data | result_data(result, journal), lambda: result_document(result, journal, run.pasteable)
    )
    if result.failure:
        raise CannotFinish(result.failure, f"{how_far(result)} Running the command again is safe.")
    if result.interrupted:
        return Exit.INTERRUPTED
    if result.unreached > result.matched / 2:
        raise CannotFinish("most keys could not be reached: the ACL denies them, or they moved")
    return Exit.DONE
