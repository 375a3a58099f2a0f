from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.cli.postgres_options import dsn_of, postgres_options
from cachectl.errors import CannotFinish, Exit, UsageError

if TYPE_CHECKING:
    from cachectl.cli.invocation import Invocation
    from cachectl.config import StaleCheck
    from cachectl.stale.runner import Runner

_EVERY_S = 300


@click.command(
    "stale",
    cls=Command,
    short_help="Measure how much of the cache is wrong.",
    examples=[
        (
            "Against the rows",
            "cachectl stale --key 'user:{id}' --query 'SELECT * FROM users WHERE id = $1'",
        ),
        ("Against a cached function", "cachectl stale --app shop.users:get_user"),
        ("Export the config's checks to Prometheus", "cachectl stale --serve 9475 --yes"),
    ],
)
@click.option("--key", "template", metavar="TEMPLATE", help="The keys, such as 'user:{id}'.")
@click.option("--query", metavar="SQL", help="Their rows. $1 is the template's first field.")
@click.option("--app", metavar="MODULE:FUNCTION", help="A function with @cache.cached, instead.")
@click.option(
    "--ignore-field", "ignored", metavar="NAME", multiple=True, help="Do not compare this field."
)
@click.option("--full", is_flag=True, help="Compare every key, not a sample.")
@click.option("--sample", type=options.COUNT, help="Keys to compare.  [default: 10,000]")
@click.option(
    "--settle",
    type=options.DURATION.at_most("1h"),
    help="How long a difference must last.  [default: 2s]",
)
@click.option("--max-rate", type=options.RATE, help="Most queries a second.  [default: 10,000]")
@click.option(
    "--query-timeout",
    type=options.DURATION.at_most("1h"),
    help="Longest time for one query or call.  [default: 2s]",
)
@click.option(
    "--strict", is_flag=True, help="Also exit 1 if an entry or field is unknown, or no key fits."
)
@click.option("--show-values", is_flag=True, help="Print the values that differ.")
@click.option("--evict", is_flag=True, help="Remove the stale entries, unless they have changed.")
@options.serve_options("9475", "5m")
@options.reveal_keys_option
@options.max_load_option
@options.consent_options
@options.output_options("markdown", "html")
@postgres_options
@options.redis_options_but_key
def command(
    template: str | None,
    query: str | None,
    app: str | None,
    ignored: tuple[str, ...],
    full: bool,
    sample: int | None,
    settle: float | None,
    max_rate: float | None,
    query_timeout: float | None,
    strict: bool,
    show_values: bool,
    evict: bool,
    serve: tuple[str, int] | None,
    every: float | None,
) -> Exit:
    """Compare cached values with their rows, and exit 1 if any is stale.

    A difference counts only if the same wrong value is still there a moment later. What cannot be
    decoded is unknown, never fresh, and if that is most entries it exits 3. With neither --key nor
    --app it runs the config's stale_checks.
    """
    from dataclasses import asdict, replace

    from cachectl.cli import billing, serving
    from cachectl.cli.invocation import Invocation
    from cachectl.config import StaleCheck
    from cachectl.stale.document import plan_document
    from cachectl.stale.inspection import CheckOptions
    from cachectl.stale.runner import DEFAULT_OPTIONS, DEFAULT_TIMEOUT_S, Runner

    run = Invocation()
    serving.check_options(run, serve, every)
    if serve and (evict or show_values):
        raise UsageError("--serve goes with neither --evict nor --show-values")
    checks = run.config.stale_checks
    if (template, query, app) != (None, None, None):
        checks = (StaleCheck(template, query, app),)
    if not checks or not all(each.is_whole for each in checks):
        raise UsageError(
            "give --key and --query, or --app", "Or list [[stale_checks]] in the config."
        )
    checks = tuple(
        replace(each, ignore_fields=(*each.ignore_fields, *ignored), settle=settle or each.settle)
        for each in checks
    )
    if billing.bills(run.provider):
        sample, every = sample or billing.SAMPLE, every or billing.EVERY_S
    chosen = CheckOptions(
        None if full else sample or DEFAULT_OPTIONS.sample,
        DEFAULT_OPTIONS.settle_s,
        max_rate or DEFAULT_OPTIONS.max_rate,
        run.options.max_load,
        show_values,
    )
    with Runner(dsn_of(run), chosen, query_timeout or DEFAULT_TIMEOUT_S) as runner:
        data = {"command": "stale", "checks": list(map(asdict, checks))}
        plan, each = plan_document(checks, chosen, runner.timeout_s), billing.FOR_A_COMPARISON
        commands = each * chosen.sample * len(checks) if chosen.sample else f"{each} for each key"
        if not run.consent("Go ahead?", data, plan, billing.cost(run.provider, commands)):
            return Exit.DONE
        if app and not run.names_a_server:
            run.address = runner.function(checks[0]).address
        if serve:
            _serve(run, runner, checks, serve, every or _EVERY_S)
        return _report(run, runner, checks, evict, strict)


def _report(
    run: "Invocation", runner: "Runner", wanted: Sequence["StaleCheck"], evict: bool, strict: bool
) -> Exit:
    from cachectl.report.progress import ProgressLine
    from cachectl.stale.document import eviction_plan, stale_data, stale_document, unseen

    with run.connect() as deployment:
        if evict:
            deployment.require_writable()
        checks = []
        for each in wanted:
            with ProgressLine("Comparing") as progress:
                checks.append(runner.run(deployment, each, progress))
            if interrupted := checks[-1].outcome.interrupted:
                break
        outcomes = [check.outcome for check in checks]
        stale = any(each.stale for each in outcomes)
        if evict and stale and not interrupted:
            agreed = run.options.yes or run.offer(
                "Evict them?", eviction_plan(outcomes, run.show_key)
            )
            for check in checks if agreed else ():
                check.evict()
    shown = outcomes, run.show_key, run.pasteable
    run.emit(stale_data(*shown), lambda: stale_document(*shown))
    if interrupted:
        return Exit.INTERRUPTED
    if not stale and (failure := next(filter(None, (each.failure for each in outcomes)), None)):
        raise CannotFinish(f"the report is partial: {failure}")
    doubtful = any(each.unknown or each.uncompared or not each.sampled for each in outcomes)
    if stale or (strict and doubtful):
        return Exit.GATE_FAILED
    if why := unseen(outcomes):
        raise CannotFinish(f"this is no all-clear: {why}")
    return Exit.DONE


def _serve(
    run: "Invocation",
    runner: "Runner",
    checks: Sequence["StaleCheck"],
    where: tuple[str, int],
    every_s: float,
) -> None:
    from cachectl.cli.serving import serve_forever
    from cachectl.errors import CachectlError
    from cachectl.stale.metrics import StaleMetrics

    def look() -> None:
        """One check that fails does not stop the others."""
        errors = []
        for each in checks:
            try:
                with run.connect() as deployment:
                    outcome = runner.run(deployment, each, lambda *_: None).outcome
            except CachectlError as error:
                metrics.latest[each.name] = None
                errors.append(error)
                continue
            if outcome.interrupted:
                raise KeyboardInterrupt
            metrics.latest[each.name] = outcome
        if errors:
            raise errors[0]

    metrics = StaleMetrics([each.name for each in checks])
    serve_forever(run, where, [metrics], every_s, look, lambda: None)
