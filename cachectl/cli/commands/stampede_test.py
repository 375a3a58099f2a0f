from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import click

from cachectl import units
from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.cli.postgres_options import dsn_of, postgres_options
from cachectl.errors import CannotFinish, Exit, UsageError
from cachectl.stampede.scenarios import APP, SCENARIOS, STRATEGIES, Scenario, Strategy

if TYPE_CHECKING:
    from cachectl.cli.invocation import Invocation
    from cachectl.servers.topology import Deployment
    from cachectl.stampede.runner import Rig

_MOST_REQUESTS = 3_000_000
_MOST_CALLERS = 20_000
_TIME = options.DURATION.at_most("10m")


class _Load(TypedDict):
    scenarios: tuple[str, ...]
    strategies: tuple[str, ...]
    processes: int
    concurrency: int
    rate: float | None
    duration: float | None
    ttl: float | None
    beta: float | None
    seed: int
    origin_latency: float | None
    origin_pool: int
    origin_timeout: float


@click.command(
    "stampede-test",
    cls=Command,
    short_help="Show what reaches the database when the cache fails.",
    examples=[
        ("Every scenario, on a private server", "cachectl stampede-test --sandbox"),
        (
            "Gate your own cache object in CI",
            "cachectl stampede-test --app shop:cache --scenario cold --max-origin-calls 1",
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
    help=f"Repeatable: {', '.join(SCENARIOS)}.  [default: all]",
)
@click.option(
    "--strategy",
    "strategies",
    type=options.choice(*STRATEGIES),
    multiple=True,
    metavar="NAME",
    help=f"Repeatable: {', '.join(STRATEGIES)}.  [default: those that bear on the scenario]",
)
@click.option("--app", metavar="MODULE:ATTR", help="Probe your own Cache or AsyncCache.")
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
    help="Callers in each process, for cold; threads, for a blocking --app.",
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
    help="Exit 1 if a run makes more.",
)
@click.option("--max-p99", type=options.DURATION, help="Exit 1 if a run's p99 is longer.")
@click.option("--hdr", type=options.FILE, help="Write an HdrHistogram log.")
@options.consent_options
@options.output_options("markdown", "html")
@postgres_options
@options.redis_options
def command(
    app: str | None,
    sandbox: bool,
    query: str | None,
    max_origin_calls: int | None,
    max_p99: float | None,
    hdr: str | None,
    **load: Unpack[_Load],
) -> Exit:
    """Put the client library through the loads that break caches, with and without each
    protection, and count the calls that reach the origin.

    It uses a real Redis, in which it writes only expiring keys under cachectl:, and removes them.
    The origin is simulated unless you give --query. Each scenario has its own default rate,
    duration, TTL and latency, so that all of them take under 30 seconds.
    """
    from cachectl.cli.invocation import Invocation, require_writable
    from cachectl.report.progress import ProgressLine
    from cachectl.stampede import document
    from cachectl.stampede.runner import Rig, run_all

    run, pairs = Invocation(), _pairs(load, app)
    if run.options.dsn and not query:
        raise UsageError("--dsn needs --query", "As in --query 'SELECT * FROM users WHERE id = $1'")
    if query and load["origin_latency"]:
        raise UsageError("--origin-latency is for the simulated origin, not for --query")
    if hdr:
        require_writable("--hdr", Path(hdr))
    pool, timeout_s = load["origin_pool"], load["origin_timeout"]
    rig = Rig(load["processes"], load["concurrency"], load["seed"], pool, timeout_s, app or "")
    if not _agreed(run, rig, pairs, query):
        return Exit.DONE
    with (
        _redis(run, sandbox) as deployment,
        _with_origin(run, rig, query) as rig,
        ProgressLine("Testing", "runs") as progress,
    ):
        runs = run_all(deployment, rig, pairs, progress).runs
    failed = document.breaches(runs, max_origin_calls, max_p99)
    data = {
        "command": "stampede-test",
        "origin": "postgres" if query else "simulated",
        "seed": rig.seed,
        "passed": not failed,
        "failures": failed,
        "runs": document.runs_data(runs),
    }
    where = "a private Redis" if sandbox else str(run.address)
    setup = _setup(rig, pairs, real=bool(query))
    run.emit(
        data,
        lambda: document.runs_document(runs, where, setup, failed),
    )
    try:
        if hdr:
            Path(hdr).write_text(document.hdr_log(runs), encoding="ascii")
    except OSError as error:
        raise CannotFinish(f"cannot write {hdr}: {error.strerror}") from error
    return Exit.GATE_FAILED if failed else Exit.DONE


def _pairs(load: _Load, app: str | None) -> list[tuple[Scenario, Strategy]]:
    if load["processes"] * load["concurrency"] > _MOST_CALLERS:
        raise UsageError(f"--processes times --concurrency can be at most {_MOST_CALLERS:,}")
    if app and load["strategies"]:
        raise UsageError("--app probes the application's own settings, so it takes no --strategy")
    given = {"rate": load["rate"], "duration_s": load["duration"], "ttl_s": load["ttl"]}
    given["latency_s"] = load["origin_latency"]
    pairs = []
    for name in dict.fromkeys(load["scenarios"] or SCENARIOS):
        # `cold` has no rate or duration: all its callers come at once.
        changes: dict[str, Any] = {
            k: v for k, v in given.items() if v and getattr(SCENARIOS[name], k)
        }
        scenario = replace(SCENARIOS[name], **changes)
        if load["ttl"] and not load["duration"] and name in ("expiry", "avalanche"):
            lives = SCENARIOS[name].duration_s / SCENARIOS[name].ttl_s
            scenario = replace(scenario, duration_s=lives * scenario.ttl_s)
        if scenario.rate * scenario.duration_s > _MOST_REQUESTS:
            raise UsageError(f"--rate times --duration can be at most {_MOST_REQUESTS:,} requests")
        chosen = [
            STRATEGIES[each] for each in dict.fromkeys(load["strategies"] or scenario.strategies)
        ]
        for strategy in [APP] if app else chosen:
            if load["beta"] and "beta" not in strategy.settings:
                strategy = replace(strategy, settings=strategy.settings | {"beta": load["beta"]})
            pairs.append((scenario, strategy))
    return pairs


def _setup(rig: "Rig", pairs: list[tuple[Scenario, Strategy]], *, real: bool) -> str:
    latencies = dict.fromkeys(units.format_duration(each.latency_s) for each, _ in pairs)
    origin = "Postgres" if real else f"simulated, takes {' or '.join(latencies)},"
    processes = units.plural(rig.processes, "process", "processes")
    return f"{processes}. The origin is {origin} and has {units.plural(rig.pool, 'connection')}."


def _agreed(
    run: "Invocation", rig: "Rig", pairs: list[tuple[Scenario, Strategy]], query: str | None
) -> bool:
    from cachectl.report.model import Block, Code, Document, Paragraph

    if not (query or run.options.dry_run):
        return True
    most = round(
        sum(each.rate * each.duration_s or rig.processes * rig.callers for each, _ in pairs)
    )
    blocks: list[Block] = [
        Paragraph(f"{units.plural(len(pairs), 'run')} of about {most:,} requests in all.")
    ]
    if query:
        from cachectl.servers.postgres import without_password
        from cachectl.stampede.database import checked_query

        where = without_password(dsn_of(run)) or "libpq's default server"
        intent = f"Each miss runs this read-only, on one of {rig.pool} connections to {where}:"
        blocks += [Paragraph(intent), Code(checked_query(dsn_of(run), query)[0].splitlines())]
    data = {"command": "stampede-test", "runs": [], "planned_requests": most}
    return run.consent("Put this load on the database?", data, Document("Plan", blocks))


@contextmanager
def _redis(run: "Invocation", sandbox: bool) -> Iterator["Deployment"]:
    from cachectl.protocol.address import parse_url
    from cachectl.protocol.faults import ConnectionFault
    from cachectl.sandbox import Sandbox
    from cachectl.servers.topology import connect

    if sandbox:
        with Sandbox() as box, connect(parse_url(box.redis().url)) as deployment:
            yield deployment
        return
    try:
        deployment = run.connect()
    except ConnectionFault as error:
        raise ConnectionFault(
            str(error), f"{error.hint} Or use a private one with --sandbox."
        ) from error
    with deployment:
        yield deployment


@contextmanager
def _with_origin(run: "Invocation", rig: "Rig", query: str | None) -> Iterator["Rig"]:
    if not query:
        yield rig
        return
    from cachectl.stampede.database import database

    with database(dsn_of(run), query, rig.pool, rig.timeout_s) as real:
        yield replace(rig, query=real)
