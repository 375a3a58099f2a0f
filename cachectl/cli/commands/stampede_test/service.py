"""Tests the user's own HTTP service."""

import contextlib
import datetime
from collections.abc import Sequence
from dataclasses import replace

from cachectl.cli.commands.stampede_test.load import Load, check_size, write_histograms
from cachectl.cli.invocation import Invocation
from cachectl.cli.postgres_options import dsn_of
from cachectl.errors import CannotFinish, Exit, UsageError
from cachectl.keynames.urls import shown_url
from cachectl.report.progress import ProgressLine
from cachectl.servers.postgres import without_password
from cachectl.stampede.http import document
from cachectl.stampede.http.plan import FIELD, PAUSE_S, HttpService, scenarios_for
from cachectl.stampede.http.runner import HttpRig, run_http
from cachectl.stampede.http.statistics import database_counter
from cachectl.text import unescape


def drive_service(
    run: Invocation, load: Load, service: HttpService, evict: Sequence[str], pause_s: float | None
) -> Exit:
    service.check()
    scenarios = scenarios_for(
        service, load["scenarios"], load["rate"], load["duration"], load["ttl"], pause_s or PAUSE_S
    )
    for scenario in scenarios:
        check_size(load, scenario)
    names = {scenario.name for scenario in scenarios}
    if evict and not names & {"cold", "outage"}:
        raise UsageError("--evict goes with the scenario cold, or with outage")
    if pause_s and ("outage" not in names or pause_s < 1):
        raise UsageError("--pause goes with --scenario outage, and is at least 1s")
    if "outage" in names and not run.names_a_server:
        raise UsageError("outage pauses a Redis, so name the staging server with -u")
    if any("*" in key for key in evict):
        raise UsageError("--evict takes a key's name, not a pattern", r"A real star is \x2a.")
    # A default server may have nothing to do with this service.
    dsn, uses_redis = dsn_of(run), bool(evict) or run.names_a_server
    if load["max_origin_calls"] is not None and not (dsn or uses_redis):
        raise UsageError(
            "--max-origin-calls needs --dsn to count queries in Postgres, or -u to count values "
            "stored in Redis"
        )
    keys = [unescape(key.replace(FIELD, service.present_id)) for key in evict]
    rig = HttpRig(
        service, load["processes"], load["concurrency"], load["seed"], keys, run.config.families
    )
    data = {"command": "stampede-test", "origin": "http", "url": shown_url(service.template)}
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(run.connect()) if uses_redis else None
        if redis and (keys or "outage" in names):
            redis.require_writable()
        servers = str(run.address) if redis else None, dsn and without_password(dsn)
        planned = sum(document.planned_requests(each, rig) for each in scenarios)
        if not run.consent(
            "Pause Redis under this load?"
            if "outage" in names
            else "Put this load on the service?",
            {**data, "runs": [], "planned_requests": planned},
            document.plan_document(rig, scenarios, *servers),
        ):
            return Exit.DONE
        counter = stack.enter_context(database_counter(dsn)) if dsn else None
        rig = replace(rig, redis=redis, database=counter, evict_templates=evict)
        with ProgressLine("Testing", "runs") as progress:
            runs = run_http(rig, scenarios, progress)
    failed = document.breaches(runs, load["max_origin_calls"], load["max_p99"])
    last = runs[-1]
    unfinished = last.stopped or (None if last.statuses else next(iter(last.run.errors), None))
    outcome: dict[str, object] = {
        "seed": rig.seed,
        "passed": not (failed or unfinished),
        "failures": failed,
    }
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    outcome |= {"finished_at": now, "evicted_keys": len(keys)}
    run.emit(
        {**data, **outcome, "runs": document.runs_data(runs)},
        lambda: document.runs_document(runs, rig, failed),
    )
    write_histograms(load, [each.run for each in runs])
    if unfinished and not failed:
        raise CannotFinish(f"{last.run.name} was stopped: {unfinished}")
    return Exit.GATE_FAILED if failed else Exit.DONE
