"""Tests the library's strategies, or the application's own cache object."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from cachectl import units
from cachectl.cli import billing
from cachectl.cli.commands.stampede_test.load import Load, check_size, write_histograms
from cachectl.cli.invocation import Invocation
from cachectl.cli.postgres_options import dsn_of
from cachectl.errors import Exit, UsageError
from cachectl.protocol.address import parse_url
from cachectl.protocol.faults import ConnectionFault
from cachectl.report.model import Block, Code, Document, Paragraph
from cachectl.report.progress import ProgressLine
from cachectl.sandbox import Sandbox
from cachectl.servers.topology import Deployment, connect
from cachectl.stampede import document
from cachectl.stampede.runner import Rig, run_all
from cachectl.stampede.scenarios import APP, SCENARIOS, STRATEGIES, Scenario, Strategy


def drive_library(
    run: Invocation, load: Load, app: str | None, query: str | None, sandbox: bool
) -> Exit:
    pairs = _pairs(load, app)
    if run.options.dsn and not query:
        raise UsageError("--dsn needs --query", "As in --query 'SELECT * FROM users WHERE id = $1'")
    if query and load["origin_latency"]:
        raise UsageError("--origin-latency is for the simulated origin, not for --query")
    pool, timeout_s = load["origin_pool"], load["origin_timeout"]
    rig = Rig(load["processes"], load["concurrency"], load["seed"], pool, timeout_s, app or "")
    if not _agreed(run, rig, pairs, query, sandbox):
        return Exit.DONE
    with (
        _redis(run, sandbox) as deployment,
        _with_origin(run, rig, query) as rig,
        ProgressLine("Testing", "runs") as progress,
    ):
        runs = run_all(deployment, rig, pairs, progress).runs
    failed = document.breaches(runs, load["max_origin_calls"], load["max_p99"])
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
    write_histograms(load, runs)
    return Exit.GATE_FAILED if failed else Exit.DONE


def _pairs(load: Load, app: str | None) -> list[tuple[Scenario, Strategy]]:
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
        check_size(load, scenario)
        chosen = [
            STRATEGIES[each] for each in dict.fromkeys(load["strategies"] or scenario.strategies)
        ]
        for strategy in [APP] if app else chosen:
            if load["beta"] and "beta" not in strategy.settings:
                strategy = replace(strategy, settings=strategy.settings | {"beta": load["beta"]})
            pairs.append((scenario, strategy))
    return pairs


def _setup(rig: Rig, pairs: list[tuple[Scenario, Strategy]], *, real: bool) -> str:
    latencies = dict.fromkeys(units.format_duration(each.latency_s) for each, _ in pairs)
    origin = "Postgres" if real else f"simulated, takes {' or '.join(latencies)},"
    processes = units.plural(rig.processes, "process", "processes")
    return f"{processes}. The origin is {origin} and has {units.plural(rig.pool, 'connection')}."


def _agreed(
    run: Invocation,
    rig: Rig,
    pairs: list[tuple[Scenario, Strategy]],
    query: str | None,
    sandbox: bool,
) -> bool:
    provider = None if sandbox else run.provider
    if not (query or run.options.dry_run or billing.bills(provider)):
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
    question = "Put this load on the database?" if query else "Go ahead?"
    cost = billing.cost(provider, billing.FOR_A_REQUEST * most)
    return run.consent(question, data, Document("Plan", blocks), cost)


@contextmanager
def _redis(run: Invocation, sandbox: bool) -> Iterator[Deployment]:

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
def _with_origin(run: Invocation, rig: Rig, query: str | None) -> Iterator[Rig]:
    if not query:
        yield rig
        return
    from cachectl.stampede.database import database

    with database(dsn_of(run), query, rig.pool, rig.timeout_s) as real:
        yield replace(rig, query=real)
