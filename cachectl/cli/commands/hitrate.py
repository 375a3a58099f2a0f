import sys
import time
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
    short_help="Measure hit rates by key family, for any application.",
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
@click.option(
    "--serve",
    type=options.LISTEN,
    is_flag=False,
    flag_value="9473",
    help="Serve Prometheus metrics.  [default: 127.0.0.1:9473]",
)
@click.option(
    "--every",
    type=options.DURATION,
    help="With --serve, the time between samples.  [default: 20 durations]",
)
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

    It watches commands with MONITOR, under a watchdog that protects the server. Exact rates also
    need keymiss notifications, which it turns on for the time being if you agree; otherwise it
    estimates. Where MONITOR is not allowed it reads what cachectl.client publishes.
    """
    from cachectl.cli.collect import Observing
    from cachectl.cli.invocation import Invocation

    run = Invocation()
    if (watch or serve) and (run.format != "text" or run.options.output or (watch and serve)):
        raise UsageError("--watch and --serve go with neither each other, --format nor --output")
    if every and not serve:
        raise UsageError("--every needs --serve")
    duration = duration or (3 if watch or serve else 10)
    observing = Observing(run, duration, method)
    if run.options.dry_run:
        return _show_plan(run, changing=method in ("best", "exact"))
    if serve:
        return _serve(run, observing, serve, max((every or 20 * duration) - duration, 0))
    while (code := _report(run, observing, clear=watch)) == Exit.DONE and watch:
        pass
    return code


def _show_plan(run: "Invocation", *, changing: bool) -> Exit:
    from cachectl.traffic.document import consent_plan
    from cachectl.traffic.measure import flag_changes

    with run.connect() as deployment:
        changes = flag_changes(deployment) if changing else {}
    data = {"command": "hitrate", "dry_run": True, "nodes_to_change": list(changes)}
    run.emit(data, lambda: consent_plan(changes, run.pasteable))
    return Exit.DONE


def _report(run: "Invocation", observing: "Observing", *, clear: bool) -> Exit:
    from cachectl.traffic.document import traffic_data, traffic_document

    def prometheus() -> str:
        from cachectl.traffic.metrics import HitRateMetrics

        metrics = HitRateMetrics()
        metrics.add(traffic)
        return metrics.text()

    with run.connect() as deployment:
        traffic = observing(deployment)
    if clear:
        click.clear() if sys.stdout.isatty() else click.echo()
    run.emit(
        {"command": "hitrate", **traffic_data(traffic, run.show_key)},
        lambda: traffic_document(traffic, str(run.address), run.show_key),
        prometheus=prometheus,
    )
    if deployment.unreachable and not clear:
        raise CannotFinish(f"the report is partial: {next(iter(deployment.unreachable.values()))}")
    return Exit.INTERRUPTED if traffic.interrupted else Exit.DONE


def _serve(
    run: "Invocation", observing: "Observing", where: tuple[str, int], rest_s: float
) -> Exit:
    import signal

    from cachectl.report.exporter import serve_metrics
    from cachectl.text import printable
    from cachectl.traffic.metrics import HitRateMetrics

    metrics, worked = HitRateMetrics(), False
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(Exit.DONE))
    click.echo(f"Serving {serve_metrics(metrics.registry, *where)}", err=True)
    while True:
        try:
            with run.connect() as deployment:
                traffic = observing(deployment)
        except CannotFinish as error:
            if not worked:
                raise
            metrics.add(None)
            click.echo(f"cachectl: {printable(str(error))}", err=True)
        else:
            if traffic.interrupted:
                return Exit.INTERRUPTED
            if not worked:
                click.echo(" ".join([f"Method: {traffic.method}.", *traffic.notes]), err=True)
            metrics.add(traffic)
            worked = True
        time.sleep(rest_s)
