from typing import TYPE_CHECKING

import click

from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.errors import CannotFinish, Exit, UsageError

if TYPE_CHECKING:
    from cachectl.cli.collect import Observing
    from cachectl.cli.invocation import Invocation
    from cachectl.traffic.measure import Wanted


@click.command(
    "hitrate",
    cls=Command,
    short_help="Measure hit rates by key family, and say why they miss.",
    examples=[
        ("Exact rates over ten seconds", "cachectl hitrate --yes"),
        ("A live table", "cachectl hitrate --watch"),
        ("Export to Prometheus, sampling 5% of the time", "cachectl hitrate --serve 9473 --yes"),
    ],
)
@click.option(
    "--duration",
    type=options.DURATION.at_most("1d"),
    help="How long to observe.  [default: 10s; 3s with --watch or --serve]",
)
@click.option(
    "--method",
    type=options.choice("best", "exact", "estimated", "counters"),
    default="best",
    help="Insist on one method.  [default: best]",
)
@click.option("--watch", is_flag=True, help="Measure again and again, in a live table.")
@options.serve_options("9473", "20 durations")
@options.reveal_keys_option
@options.max_load_option
@options.consent_options
@options.output_options("markdown", "prometheus")
@options.redis_options
def command(
    duration: float | None,
    method: "Wanted",
    watch: bool,
    serve: tuple[str, int] | None,
    every: float | None,
) -> Exit:
    """Measure the hit rate of each key family, with no change to the application.

    It watches commands with MONITOR, under a watchdog that protects the server. Exact rates and the
    causes of misses also need keyspace notifications. If you agree, it turns those on while it
    runs. Otherwise it estimates. Where MONITOR is not allowed it reads what cachectl.client
    publishes.
    """
    from cachectl.cli import billing, serving
    from cachectl.cli.collect import Observing
    from cachectl.cli.invocation import Invocation

    run = Invocation()
    serving.check_options(run, serve, every)
    if watch and (serve or run.writes_a_file):
        raise UsageError("--watch cannot be used with --serve, --format or --output")
    duration = duration or (3 if watch or serve else 10)
    observing = Observing(run, duration, method)
    if run.options.dry_run:
        return observing.show_plan()
    if serve:
        usual_s = billing.OBSERVE_EVERY_S if billing.bills(run.provider) else 20 * duration
        _serve(run, observing, serve, every or usual_s)
    return _watch(run, observing) if watch else _report(run, observing)


def _watch(run: "Invocation", observing: "Observing") -> Exit:
    from functools import partial

    from cachectl.cli.live import DocumentView, show_live
    from cachectl.traffic.document import traffic_document

    document = partial(traffic_document, where=str(run.address), show_key=run.show_key)
    view = DocumentView(document)
    return show_live(
        run, observing, lambda deployment, observe: observe(deployment), view, document
    )


def _report(run: "Invocation", observing: "Observing") -> Exit:
    from cachectl.report.exporter import metrics_text
    from cachectl.traffic.document import traffic_data, traffic_document
    from cachectl.traffic.metrics import HitRateMetrics

    with run.connect() as deployment:
        traffic = observing(deployment)
    (metrics := HitRateMetrics()).add(traffic)
    run.emit(
        {"command": "hitrate", **traffic_data(traffic, run.show_key)},
        lambda: traffic_document(traffic, str(run.address), run.show_key),
        prometheus=lambda: metrics_text(metrics),
    )
    if deployment.unreachable:
        raise CannotFinish(f"the report is partial: {next(iter(deployment.unreachable.values()))}")
    if not traffic.interrupted and (why := traffic.mostly_unseen):
        raise CannotFinish(f"the report is partial: {why}")
    return Exit.INTERRUPTED if traffic.interrupted else Exit.DONE


def _serve(
    run: "Invocation", observing: "Observing", where: tuple[str, int], every_s: float
) -> None:
    from cachectl.cli.serving import serve_forever
    from cachectl.traffic.metrics import HitRateMetrics

    def sample() -> str:
        with run.connect() as deployment:
            traffic = observing(deployment)
        if traffic.interrupted:
            raise KeyboardInterrupt
        metrics.add(traffic)
        return " ".join([f"Method: {traffic.method}.", *traffic.notes])

    metrics = HitRateMetrics()
    serve_forever(run, where, [metrics], every_s, sample, lambda: metrics.add(None))
