from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import click

from cachectl import units
from cachectl.cli import options
from cachectl.cli.commands.stampede_test.load import Load
from cachectl.cli.headers import CommandWithHeaders
from cachectl.cli.postgres_options import postgres_options
from cachectl.errors import Exit, UsageError
from cachectl.stampede.scenarios import SCENARIOS, STRATEGIES

_FOR_HTTP = "evict headers present_id ok_statuses http_timeout http_cacert pause"
_FOR_THE_LIBRARY = "strategies app sandbox beta query origin_latency origin_pool origin_timeout"
_TIME = options.DURATION.at_most("10m")


@click.command(
    "stampede-test",
    cls=CommandWithHeaders,
    short_help="Show what reaches the database when the cache fails.",
    examples=[
        ("Every scenario, on a private server", "cachectl stampede-test --sandbox"),
        (
            "Gate your own cache object in CI",
            "cachectl stampede-test --app shop:cache --scenario cold --max-origin-calls 1",
        ),
        (
            "A service in any language",
            "cachectl stampede-test --http 'http://localhost:8000/users/{id}' --evict user:1",
        ),
        ("Use a real query", "cachectl stampede-test --query 'SELECT * FROM users WHERE id = $1'"),
    ],
)
@click.option(
    "--scenario",
    "scenarios",
    type=options.choice(*SCENARIOS),
    multiple=True,
    metavar="NAME",
    help=f"Repeatable: {', '.join(SCENARIOS)}.  [default: all; with --http, outage runs only if "
    "you name it]",
)
@click.option(
    "--strategy",
    "strategies",
    type=options.choice(*STRATEGIES),
    multiple=True,
    metavar="NAME",
    help=f"Repeatable: {', '.join(STRATEGIES)}.  [default: those relevant to the scenario]",
)
@click.option("--app", metavar="MODULE:ATTR", help="Probe your own Cache or AsyncCache.")
@click.option("--http", metavar="URL", help="Send the load to your own service, as GET requests.")
@click.option("--sandbox", is_flag=True, help="Use a private Redis.")
@click.option(
    "--processes",
    type=options.COUNT.at_most("64"),
    default="4",
    show_default=True,
    help="Worker processes.",
)
@click.option(
    "--concurrency",
    type=options.COUNT.at_most("5000"),
    default="50",
    show_default=True,
    help="Callers in each process in the cold scenario; also threads for a blocking --app.",
)
@click.option("--rate", type=options.RATE.at_most("1M"), help="Requests a second, in all.")
@click.option("--duration", type=_TIME, help="Of each run.")
@click.option("--ttl", type=_TIME, help="Of the keys.")
@click.option("--beta", type=options.NUMBER.at_most("100"), help="XFetch's β.  [default: 1]")
@click.option("--seed", type=int, default=1, show_default=True, help="Of the schedule.")
@click.option(
    "--origin-latency", type=options.DURATION.at_most("1m"), help="Of the simulated origin."
)
@click.option(
    "--origin-pool",
    type=options.COUNT.at_most("1000"),
    default="20",
    show_default=True,
    help="The origin's connections.",
)
@click.option(
    "--origin-timeout",
    type=options.DURATION.at_most("1m"),
    default="2s",
    show_default=True,
    help="Longest wait for a connection, and for a real query.",
)
@click.option("--query", metavar="SQL", help="Run this on Postgres as the origin; $1 is the id.")
@click.option(
    "--max-origin-calls",
    type=options.Quantity("count", units.parse_count, zero=True),
    help="Exit 1 if a run makes more origin calls than this.",
)
@click.option(
    "--max-p99", type=options.DURATION, help="Exit 1 if a run's p99 latency is longer than this."
)
@click.option("--hdr", type=options.FILE, help="Write an HdrHistogram log.")
@click.option(
    "--evict",
    metavar="KEY",
    multiple=True,
    help="With --http, delete this key before the cold scenario.",
)
@click.option(
    "--pause",
    type=options.DURATION.at_most("10s"),
    help="With --http, how long the outage scenario freezes Redis.  [default: 3s]",
)
@options.header_option("With --http, send this header; repeatable.")
@click.option(
    "--id",
    "present_id",
    default="1",
    show_default=True,
    help="With --http, the {id} of a row that exists.",
)
@click.option(
    "--ok-status",
    "ok_statuses",
    type=click.IntRange(300, 599),
    metavar="CODE",
    multiple=True,
    help="With --http, an HTTP status to count as success.",
)
@click.option(
    "--http-timeout",
    type=options.DURATION.at_most("5m"),
    default="10s",
    show_default=True,
    help="Longest time for one request.",
)
@click.option("--http-cacert", type=options.FILE, help="Authority for the service's certificate.")
@options.consent_options
@options.output_options("markdown", "html")
@postgres_options
@options.redis_options
def command(
    app: str | None,
    sandbox: bool,
    query: str | None,
    http: str | None,
    evict: tuple[str, ...],
    pause: float | None,
    headers: tuple[str, ...],
    present_id: str,
    ok_statuses: tuple[int, ...],
    http_timeout: float,
    http_cacert: str | None,
    **load: Unpack[Load],
) -> Exit:
    """Put the client library through the loads that break caches, with and without each
    protection, and count the calls that reach the origin.

    It uses a real Redis, in which it writes only expiring keys under cachectl:, and removes them.
    The origin is simulated unless you give --query. Each scenario has its own default rate,
    duration, TTL and latency, so that all of them take under 30 seconds.

    With --http it runs the cold, expiry and penetration scenarios against your own service instead,
    after you agree. It then counts what reaches Postgres (--dsn) and what is stored in Redis (-u).
    It pauses that Redis, for a few seconds, only if you ask for the outage scenario.
    """
    from cachectl.cli.invocation import Invocation, require_writable

    run = Invocation()
    _refuse((_FOR_HTTP if http is None else _FOR_THE_LIBRARY).split(), with_http=http is not None)
    if load["hdr"]:
        require_writable("--hdr", Path(load["hdr"]))
    if http is None:
        from cachectl.cli.commands.stampede_test.library import drive_library

        return drive_library(run, load, app, query, sandbox)
    from cachectl.cli.commands.stampede_test.service import drive_service
    from cachectl.servers.http import HttpOptions, read_headers
    from cachectl.stampede.http.plan import HttpService

    how = HttpOptions(read_headers(headers), http_timeout, http_cacert)
    service = HttpService(http.strip(), how, present_id, ok_statuses)
    return drive_service(run, load, service, evict, pause)


def _refuse(names: Sequence[str], *, with_http: bool) -> None:
    ctx = click.get_current_context()
    for param in ctx.command.params:
        source = ctx.get_parameter_source(param.name or "")
        if param.name in names and source is click.core.ParameterSource.COMMANDLINE:
            raise UsageError(
                f"{param.opts[-1]} {'does not go with' if with_http else 'needs'} --http"
            )
