from pathlib import Path
from typing import TYPE_CHECKING

import click

from cachectl.checklist.names import GATE_IDS
from cachectl.cli import billing, options
from cachectl.cli.command import Command
from cachectl.cli.postgres_options import dsn_of, postgres_options
from cachectl.errors import CannotFinish, Exit
from cachectl.report.formats import FORMATS

if TYPE_CHECKING:
    from cachectl.checklist.evidence import Evidence
    from cachectl.cli.invocation import Invocation
    from cachectl.servers.topology import Deployment


@click.command(
    "checklist",
    cls=Command,
    short_help="Check the twelve production gates against evidence.",
    examples=[
        ("See where you stand", "cachectl checklist"),
        ("Fail the build unless all twelve hold", "cachectl checklist --strict --app shop:cache"),
        ("For an application in another language", "cachectl checklist --observe 30s --yes"),
    ],
)
@click.option("--strict", is_flag=True, help="Also fail on warn, unknown and expired waivers.")
@click.option("--full", is_flag=True, help="Examine every key, as --strict does.")
@click.option("--app", metavar="MODULE:ATTR", help="Probe your own Cache or AsyncCache.")
@click.option(
    "--stampede",
    type=options.FILE,
    multiple=True,
    help="A JSON report of stampede-test --http from the last 7 days, as evidence; repeatable.",
)
@click.option(
    "--prefix",
    metavar="TEXT",
    help="Judge only cachectl.client processes that use this key prefix. Default: the prefix of "
    "--app.",
)
@click.option(
    "--gate",
    "only",
    type=options.choice(*GATE_IDS),
    metavar="GATE",
    multiple=True,
    help="Check only this gate; repeatable.",
)
@options.observe_options()
@options.max_load_option
@options.output_options(*FORMATS)
@postgres_options
@options.redis_options
def command(
    strict: bool,
    full: bool,
    app: str | None,
    stampede: tuple[str, ...],
    prefix: str | None,
    only: tuple[str, ...],
    observe: float | None,
) -> Exit:
    """Check each gate of the production checklist against evidence, and exit 1 if one fails.

    The evidence is an audit of the server, the settings that cachectl.client processes publish,
    probes of --app, saved runs of --stampede, traffic with --observe, the follower in Postgres, the
    families that cache its tables, and the config file's stale_checks, edge_urls and attestations.
    A gate with no evidence is unknown, never passed.
    """
    import datetime

    from cachectl.audit.judge import judge
    from cachectl.checklist import document, gather
    from cachectl.checklist.evidence import Evidence
    from cachectl.checklist.gate import all_gates, check
    from cachectl.cli.collect import Observing, take_whole_snapshot
    from cachectl.cli.invocation import Invocation
    from cachectl.report.progress import ProgressLine
    from cachectl.stampede.http.saved import read_stampede

    run, today = Invocation(), datetime.date.today()
    config, dsn = run.config, dsn_of(run)
    saved = [read_stampede(Path(each)) for each in stampede]
    with run.connect() as deployment:
        traffic = Observing(run, observe)(deployment) if observe else None
        snapshot = take_whole_snapshot(
            run, deployment, None if strict or full else "usual", traffic
        )
        evidence = Evidence(
            judge(snapshot, config, today), config, run.writes_a_file, service_runs=saved
        )
        wants_postgres = config.critical_tables or (dsn and config.critical_tables is None)
        gates = set(only or GATE_IDS)
        checks_stale = config.stale_checks and gates & {"evict-on-write", "outbox-invalidation"}
        if wants_postgres and (checks_stale or "outbox-invalidation" in gates):
            evidence = gather.with_follower(evidence, deployment, dsn)
        if evidence.follower and evidence.follower.tables and "outbox-invalidation" in gates:
            evidence = _with_discovery(run, evidence, deployment)
        if checks_stale:
            evidence = _with_stale_checks(run, evidence, deployment)
        if config.edge_urls and "tier-coherence" in gates:
            with ProgressLine("Asking", "URLs") as progress:
                evidence = gather.with_edge(evidence, today, progress)
        if config.metrics_url:
            evidence = gather.with_exporter(
                evidence, config.metrics_url, deployment.nodes[0].timeout_s
            )
        if app:
            with ProgressLine("Probing", "probes") as progress:
                evidence = gather.with_probes(evidence, deployment, app, all_gates(only), progress)
    if prefix is None and evidence.app:
        prefix = evidence.app.prefix
    if prefix is not None:
        evidence = evidence.of_one_application(prefix)
    checklist = check(evidence, today, strict=strict, only=only)
    run.emit(
        document.checklist_data(checklist),
        lambda: document.checklist_document(checklist, charts=run.format == "html"),
        lambda: document.checklist_suite(checklist, run.config_name),
    )
    if not checklist.passed:
        return Exit.GATE_FAILED
    if unseen := snapshot.keyspace.mostly_unseen:
        raise CannotFinish(unseen)
    return Exit.DONE


def _with_discovery(
    run: "Invocation", evidence: "Evidence", deployment: "Deployment"
) -> "Evidence":
    from cachectl.checklist import gather
    from cachectl.cli.discovering import options_of
    from cachectl.discover.document import plan_document
    from cachectl.report.progress import ProgressLine

    chosen = options_of(run)
    if not (run.options.yes or run.offer("Go ahead?", plan_document(chosen))):
        return evidence
    with ProgressLine("Discovering", "families") as progress:
        return gather.with_discovery(evidence, deployment, dsn_of(run), chosen, progress)


def _with_stale_checks(
    run: "Invocation", evidence: "Evidence", deployment: "Deployment"
) -> "Evidence":
    from dataclasses import replace

    from cachectl.checklist import gather
    from cachectl.report.progress import ProgressLine
    from cachectl.stale.document import plan_document
    from cachectl.stale.runner import DEFAULT_OPTIONS, DEFAULT_TIMEOUT_S

    sample = billing.SAMPLE if billing.bills(deployment.provider) else DEFAULT_OPTIONS.sample
    chosen = replace(DEFAULT_OPTIONS, sample=sample, max_load=run.options.max_load)
    limits = chosen, DEFAULT_TIMEOUT_S
    if not (
        run.options.yes or run.offer("Go ahead?", plan_document(run.config.stale_checks, *limits))
    ):
        return replace(evidence, stale_problem="they need your consent (--yes)")
    with ProgressLine("Comparing") as progress:
        return gather.with_stale_checks(evidence, deployment, dsn_of(run), chosen, progress)
