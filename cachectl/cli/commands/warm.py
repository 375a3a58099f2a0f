from pathlib import Path
from typing import TYPE_CHECKING

import click

from cachectl.cli import billing, options
from cachectl.cli.headers import CommandWithHeaders
from cachectl.errors import CannotFinish, Exit, UsageError

if TYPE_CHECKING:
    from cachectl.cli.invocation import Invocation
    from cachectl.warm.fillers import Filler

_AT_ONCE = 4


@click.command(
    "warm",
    cls=CommandWithHeaders,
    short_help="Fill a cold cache with the keys most worth having.",
    examples=[
        ("Through a cached function", "cachectl warm keys.json --app shop.users:get_user"),
        (
            "Through a service in any language",
            "cachectl warm keys.json --key 'user:{id}' --http 'http://localhost:3000/users/{id}'",
        ),
    ],
)
@click.argument("file", type=options.FILE)
@click.option(
    "--app",
    "apps",
    metavar="MODULE:FUNCTION",
    multiple=True,
    help="A @cache.cached function to call to fill its keys; repeatable.",
)
@click.option(
    "--key",
    "templates",
    metavar="TEMPLATE",
    multiple=True,
    help="Keys such as user:{id}; repeatable, each with its --http.",
)
@click.option(
    "--http",
    "urls",
    metavar="URL",
    multiple=True,
    help="The URL to GET to fill a key. It holds the key's fields, such as {id}.",
)
@click.option(
    "--rate",
    type=options.RATE.at_most("10k"),
    default="50/s",
    show_default=True,
    help="Most loads to begin.",
)
@click.option(
    "--concurrency",
    type=options.COUNT.at_most("200"),
    help=f"Most loads at once.  [default: {_AT_ONCE}; 1 for a function that is not async]",
)
@click.option("--top", type=options.COUNT, help="Only this many of the costliest keys.")
@click.option(
    "--load-timeout",
    type=options.DURATION.at_most("10m"),
    default="30s",
    show_default=True,
    help="Longest time for one call or request.",
)
@options.header_option("With --http, send this header; repeatable.")
@click.option("--http-cacert", type=options.FILE, help="Authority for the service's certificate.")
@options.reveal_keys_option
@options.max_load_option
@options.consent_options
@options.output_options("markdown")
@options.redis_options_but_key
def command(
    file: str,
    apps: tuple[str, ...],
    templates: tuple[str, ...],
    urls: tuple[str, ...],
    rate: float,
    concurrency: int | None,
    top: int | None,
    load_timeout: float,
    headers: tuple[str, ...],
    http_cacert: str | None,
) -> Exit:
    """Fill the keys of FILE that are missing, costliest first. cold-start --save writes FILE.

    Your application loads and stores each value, in a cached function or behind a URL; this command
    writes none. It shows its plan and asks, keeps to --rate, and slows down if loads get slower.
    """
    from cachectl.cli.invocation import Invocation
    from cachectl.servers.http import HttpOptions, read_headers
    from cachectl.warm.fillers import FunctionFiller, UrlFiller

    run = Invocation()
    if len(templates) != len(urls):
        raise UsageError("each --key needs one --http, and each --http one --key")
    if not (apps or urls):
        raise UsageError("say what fills the keys: --app, or --key with --http")
    if (headers or http_cacert) and not urls:
        raise UsageError("--header and --http-cacert need --http")
    how = HttpOptions(read_headers(headers), load_timeout, http_cacert)
    pages = [UrlFiller(template, url, how) for template, url in zip(templates, urls, strict=True)]
    functions = list(map(FunctionFiller, apps))
    if len({str(each.recipe.address) for each in functions}) > 1:
        raise UsageError("the functions of --app use different servers", "Warm one at a time.")
    if functions and not run.typed_a_server:
        run.address = functions[0].recipe.address  # where the function will store
    fillers: list[Filler] = [*functions, *pages]
    # A blocking function may share one connection or session among its calls.
    concurrency = concurrency or (1 if any(each.is_blocking for each in fillers) else _AT_ONCE)
    return _warm(run, Path(file), fillers, top, rate, concurrency, load_timeout)


def _warm(
    run: "Invocation",
    path: Path,
    fillers: list["Filler"],
    top: int | None,
    rate: float,
    concurrency: int,
    timeout_s: float,
) -> Exit:
    import sys
    import time
    from contextlib import closing, redirect_stdout

    from cachectl.coldstart.key_file import read_keys
    from cachectl.report.progress import ProgressLine
    from cachectl.servers.interrupts import deferred_interrupt
    from cachectl.warm import document
    from cachectl.warm.fillers import Callers
    from cachectl.warm.plan import errands_for, without_the_cached
    from cachectl.warm.runner import Warmer, Warming

    if billing.bills(run.provider):
        top = top or billing.SAMPLE
    saved, where = read_keys(path), str(run.address)
    plan = errands_for(saved.keys, fillers, top, run.show_key)
    if not plan.missing:
        raise UsageError(
            f"no key of {path} fits {' or '.join(each.template for each in fillers)}",
            f"It has {document.unfit_families(plan) or 'none'}.",
        )
    with run.connect() as deployment:
        plan = without_the_cached(plan, deployment, run.options.max_load)
    done = Warming(already_cached=plan.already_cached)
    if plan.missing or run.options.dry_run:
        age_s = time.time() - saved.saved_at.timestamp()
        data = document.warming_data(plan, done, run.show_key)
        data["planned_seconds"] = round(document.planned_s(plan, rate, concurrency), 1)
        shown = document.plan_document(plan, where, age_s, rate, concurrency)
        cost = billing.cost(run.provider, billing.FOR_A_WARMED_KEY * len(plan.missing))
        if not run.consent("Put this load on the database?", data, shown, cost):
            return Exit.DONE
        with (
            run.connect() as deployment,  # anew, since the question may have waited for long
            closing(Callers(concurrency, timeout_s)) as callers,
            deferred_interrupt() as interrupt,
            ProgressLine("Warming") as progress,
            redirect_stdout(sys.stderr),  # what the application prints is no part of the report
        ):
            done = Warmer(deployment, callers, rate).run(plan, interrupt.is_set, progress)
    run.emit(
        document.warming_data(plan, done, run.show_key),
        lambda: document.warming_document(plan, done, where, run.show_key),
    )
    if done.interrupted:
        return Exit.INTERRUPTED
    if done.stopped or done.failures:
        raise CannotFinish(done.stopped or "some keys could not be filled")
    if done.gone and not (done.warmed or done.already_cached):
        raise CannotFinish("the service has none of these pages", "Is --http the right URL?")
    return Exit.DONE
