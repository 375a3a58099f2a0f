from pathlib import Path
from typing import TYPE_CHECKING

import click

from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.errors import CannotFinish, Exit, UsageError
from cachectl.report.formats import FORMATS

if TYPE_CHECKING:
    from cachectl.cli.collect import Observing
    from cachectl.cli.invocation import Invocation
    from cachectl.findings.rule import Severity

_LIGHT_SAMPLE, _EVERY_S = 20_000, 300


@click.command(
    "audit",
    cls=Command,
    short_help="Diagnose a live Redis; changes nothing.",
    examples=[
        ("Diagnose from a sample, in seconds", "cachectl audit -u redis://cache:6379/0"),
        ("Examine every key, gently", "cachectl audit --full --max-load 10"),
        ("Find a leak, from yesterday's JSON", "cachectl audit --compare yesterday.json"),
        ("Leave production alone", "cachectl audit --rdb dump.rdb"),
        ("Export to Prometheus", "cachectl audit --serve 9474"),
        ("Fail a job on a critical finding", "cachectl audit --fail-on critical --format json"),
    ],
)
@click.option("--full", is_flag=True, help="Examine every key, not a sample.")
@click.option(
    "--sample",
    type=options.COUNT,
    help="Keys to examine.  [default: 250,000; 20,000 with --serve; "
    "2,000 where commands are billed]",
)
@options.fail_on_option
@click.option(
    "--all", "everything", is_flag=True, help="List every finding and family, as -o FILE does."
)
@click.option(
    "--compare", "saved", type=options.FILE, help="Show what changed since this JSON audit."
)
@click.option(
    "--rdb", type=options.FILE, help="Audit this dump as it was saved, and contact no server."
)
@options.observe_options()
@options.serve_options("9474", "5m")
@options.reveal_keys_option
@options.max_load_option
@options.output_options(*FORMATS)
@options.redis_options
def command(
    full: bool,
    sample: int | None,
    fail_on: "Severity | None",
    everything: bool,
    observe: float | None,
    saved: str | None,
    rdb: str | None,
    serve: tuple[str, int] | None,
    every: float | None,
) -> Exit:
    """Find what will hurt in a live Redis, and print how to fix it.

    Groups the keys into families, forecasts their expiries, and checks the eviction policy,
    memory and server health against what is really stored. It writes nothing, and every line
    of its fixes is safe to paste. Ctrl-C prints what it has so far.
    """
    import datetime

    from cachectl.audit import compare
    from cachectl.audit.data import audit_data
    from cachectl.audit.document import audit_document
    from cachectl.audit.judge import judge
    from cachectl.audit.rule import rules_for
    from cachectl.audit.saved import read_saved
    from cachectl.cli import billing, serving
    from cachectl.cli.collect import Observing, take_dump_snapshot, take_snapshot
    from cachectl.cli.invocation import Invocation
    from cachectl.findings.suite import suite_of
    from cachectl.keyspace.survey import DEFAULT_SAMPLE

    run = Invocation()
    serving.check_options(run, serve, every)
    if rdb is not None and (observe or serve):
        raise UsageError("a dump has no traffic, so --rdb cannot be used with --observe or --serve")
    if rdb and run.options.output and Path(rdb).resolve() == Path(run.options.output).resolve():
        raise UsageError("--output would overwrite the dump")
    if serve and (saved or fail_on):
        raise UsageError("--serve cannot be used with --compare or --fail-on")
    observing = Observing(run, observe) if observe else None
    if serve:
        is_billed = billing.bills(run.provider)
        sample = None if full else sample or (billing.SAMPLE if is_billed else _LIGHT_SAMPLE)
        _serve(run, sample, observing, serve, every or (billing.EVERY_S if is_billed else _EVERY_S))
    old = read_saved(Path(saved)) if saved else None
    if rdb is not None:
        snapshot = take_dump_snapshot(run, Path(rdb), None if full else sample or DEFAULT_SAMPLE)
    else:
        with run.connect() as deployment:
            observed = observing.with_curve(deployment) if observing else (None, None)
            snapshot = take_snapshot(
                run, deployment, None if full else sample or "usual", *observed
            )
    audit = judge(snapshot, run.config, datetime.date.today())
    data, changes = audit_data(audit, run.show_key), []
    if old:
        comparison = compare.compare(old, audit)
        data["comparison"] = compare.comparison_data(comparison)
        changes = list(compare.comparison_blocks(comparison))
    everything |= run.writes_a_file
    run.emit(
        data,
        lambda: audit_document(audit, run.show_key, changes, everything=everything),
        lambda: suite_of(
            audit, rules_for(snapshot), "audit", fail_on or "warning", run.config_name
        ),
    )
    if snapshot.keyspace.interrupted:
        return Exit.INTERRUPTED
    if snapshot.keyspace.failure:
        raise CannotFinish(f"the report is partial: {snapshot.keyspace.failure}")
    if fail_on and audit.reaches(fail_on):
        return Exit.GATE_FAILED
    if unseen := snapshot.keyspace.mostly_unseen:
        raise CannotFinish(unseen)
    if why := audit.no_all_clear(is_gate=bool(fail_on)):
        raise CannotFinish(f"this is no all-clear: {why}")
    return Exit.DONE


def _serve(
    run: "Invocation",
    sample: int | None,
    observing: "Observing | None",
    where: tuple[str, int],
    every_s: float,
) -> None:
    import datetime

    from cachectl.audit.judge import judge
    from cachectl.audit.metrics import AuditMetrics
    from cachectl.cli.collect import take_whole_snapshot
    from cachectl.cli.serving import serve_forever
    from cachectl.traffic.metrics import HitRateMetrics

    def look() -> None:
        with run.connect() as deployment:
            traffic = observing(deployment) if observing else None
            snapshot = take_whole_snapshot(run, deployment, sample, traffic)
        rates.add(snapshot.observed)
        metrics.set(judge(snapshot, run.config, datetime.date.today()))

    def failed() -> None:
        metrics.set(None)
        rates.add(None)

    metrics, rates = AuditMetrics(), HitRateMetrics()
    serve_forever(run, where, [metrics, rates] if observing else [metrics], every_s, look, failed)
