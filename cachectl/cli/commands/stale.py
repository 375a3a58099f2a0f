from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import click

from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.cli.postgres_options import dsn_of, postgres_options
from cachectl.errors import CannotFinish, Exit, UsageError

if TYPE_CHECKING:
    from cachectl.cli.invocation import Invocation
    from cachectl.config import StaleCheck
    from cachectl.discover.whole_cache import WholeCache
    from cachectl.stale.inspection import Inspection, Staleness
    from cachectl.stale.runner import Runner

_EVERY_S = 300


@click.command(
    "stale",
    cls=Command,
    short_help="Measure how much of the cache is wrong.",
    examples=[
        ("The whole cache, as far as it can be mapped", "cachectl stale"),
        (
            "Against the rows",
            "cachectl stale --key 'user:{id}' --query 'SELECT * FROM users WHERE id = $1'",
        ),
        ("Against a cached function", "cachectl stale --app shop.users:get_user"),
        ("Export the config's checks to Prometheus", "cachectl stale --serve 9475 --yes"),
    ],
)
@click.option("--key", "template", metavar="TEMPLATE", help="The keys, such as 'user:{id}'.")
@click.option(
    "--query", metavar="SQL", help="The query for a key's row. $1 is the template's first field."
)
@click.option("--app", metavar="MODULE:FUNCTION", help="A function with @cache.cached, instead.")
@click.option(
    "--ignore-field", "ignored", metavar="NAME", multiple=True, help="Do not compare this field."
)
@click.option("--full", is_flag=True, help="Compare every key, not a sample.")
@click.option("--sample", type=options.COUNT, help="Keys to compare.  [default: 10,000]")
@click.option(
    "--settle",
    type=options.DURATION.at_most("1h"),
    help="How long a difference must last to count as stale.  [default: 2s]",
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

    A difference counts only if the same wrong value is still there a moment later. An entry that
    cannot be decoded counts as unknown, never as fresh. If most entries are unknown, it exits 3.
    With neither --key nor --app it runs the config's stale_checks, and without those it checks
    every family that cachectl discover maps.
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
        raise UsageError("--serve cannot be used with --evict or --show-values")
    checks = run.config.stale_checks
    if (template, query, app) != (None, None, None):
        checks = (StaleCheck(template, query, app),)
    if not all(each.is_whole for each in checks):
        raise UsageError(
            "give --key and --query, or --app",
            "With none of these options, stale finds what to check by itself.",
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
        if not checks:
            runner.options = replace(chosen, settle_s=settle or chosen.settle_s)
            return _whole_cache(run, runner, ignored, evict, strict, serve, every or _EVERY_S)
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
    from cachectl.stale.document import stale_data, stale_document, unseen

    with run.connect() as deployment:
        if evict:
            deployment.require_writable()
        checks = []
        for each in wanted:
            with ProgressLine("Comparing") as progress:
                checks.append(runner.run(deployment, each, progress))
            if checks[-1].outcome.interrupted:
                break
        if evict:
            _evict(run, checks)
    outcomes = [check.outcome for check in checks]
    shown = outcomes, run.show_key, run.pasteable
    run.emit(stale_data(*shown), lambda: stale_document(*shown))
    return _exit(outcomes, unseen(outcomes), strict)


def _whole_cache(
    run: "Invocation",
    runner: "Runner",
    ignored: Sequence[str],
    evict: bool,
    strict: bool,
    serve: tuple[str, int] | None,
    every_s: float,
) -> Exit:
    from cachectl.cli import billing
    from cachectl.cli.discovering import cost_of, discover_with, options_of
    from cachectl.discover.document import plan_document
    from cachectl.discover.whole_cache import WholeCache, check_all
    from cachectl.discover.whole_document import whole_data, whole_document
    from cachectl.report.progress import ProgressLine
    from cachectl.servers import postgres
    from cachectl.stale.document import limits_of

    chosen = options_of(run, timeout_s=runner.timeout_s, ignored=ignored)
    then = (
        "Compare each family that was mapped to a table. "
        f"{limits_of(runner.options, runner.timeout_s)}."
    )
    data = {"command": "stale", "checks": [], "discover": True}
    cost = cost_of(run, chosen, billing.FOR_A_COMPARISON)
    if runner.options.sample is None:
        cost = billing.cost(run.provider, f"{billing.FOR_A_COMPARISON} for each key")
    if not run.consent("Go ahead?", data, plan_document(chosen, ("Then", then)), cost):
        return Exit.DONE

    def look() -> WholeCache:
        with run.connect() as deployment, postgres.connect(runner.dsn) as db:
            if evict:
                deployment.require_writable()
            found = discover_with(deployment, db, chosen)
            with ProgressLine("Comparing") as progress:
                whole = check_all(runner, deployment, db, found, run.pasteable, ignored, progress)
            if evict:
                _evict(run, whole.evictable)
        return whole

    if serve:
        _serve_whole_cache(run, look, serve, every_s)
    whole = look()
    shown = whole, run.show_key, run.pasteable
    run.emit(whole_data(*shown), lambda: whole_document(*shown, everything=run.writes_a_file))
    return _exit(whole.outcomes, whole.unseen, strict, has_gaps=whole.unchecked_keys > 0)


def _evict(run: "Invocation", checks: Sequence["Inspection"]) -> None:
    from cachectl.stale.document import eviction_plan

    outcomes = [check.outcome for check in checks]
    if any(each.interrupted for each in outcomes) or not any(each.stale for each in outcomes):
        return
    if run.options.yes or run.offer("Evict them?", eviction_plan(outcomes, run.show_key)):
        for check in checks:
            check.evict()


def _exit(
    outcomes: Sequence["Staleness"], unseen: str | None, strict: bool, *, has_gaps: bool = False
) -> Exit:
    if any(each.interrupted for each in outcomes):
        return Exit.INTERRUPTED
    stale = any(each.stale for each in outcomes)
    if not stale and (failure := next(filter(None, (each.failure for each in outcomes)), None)):
        raise CannotFinish(f"the report is partial: {failure}")
    doubtful = any(each.unknown or each.uncompared or not each.sampled for each in outcomes)
    if stale or (strict and (doubtful or has_gaps)):
        return Exit.GATE_FAILED
    if unseen:
        raise CannotFinish(f"this is no all-clear: {unseen}")
    return Exit.DONE


def _serve_whole_cache(
    run: "Invocation", check: Callable[[], "WholeCache"], where: tuple[str, int], every_s: float
) -> None:
    from cachectl.cli.serving import serve_forever
    from cachectl.errors import CachectlError
    from cachectl.stale.metrics import StaleMetrics

    def look() -> None:
        """It discovers anew each time, since families come and go."""
        try:
            whole = check()
        except CachectlError:
            metrics.latest = dict.fromkeys(metrics.latest or ["discover"])
            metrics.checked_share = None
            raise
        if any(each.interrupted for each in whole.outcomes):
            raise KeyboardInterrupt
        metrics.latest = {each.template: each for each in whole.outcomes}
        metrics.checked_share = whole.checked_share

    metrics = StaleMetrics([])
    serve_forever(run, where, [metrics], every_s, look, lambda: None)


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
