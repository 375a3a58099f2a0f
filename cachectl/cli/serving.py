"""Takes a sample on a schedule, and serves its metrics: `--serve`."""

import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

import click

from cachectl.cli.invocation import Invocation
from cachectl.errors import CachectlError, Exit, UsageError
from cachectl.servers.patience import Patience
from cachectl.text import printable

if TYPE_CHECKING:
    from prometheus_client.registry import Collector


def check_options(run: Invocation, serve: object, every: float | None) -> None:
    if every and not serve:
        raise UsageError("--every needs --serve")
    if serve and (run.format != "text" or run.options.output):
        raise UsageError("--serve cannot be used with --format or --output")


def serve_forever(
    run: Invocation,
    where: tuple[str, int],
    collectors: Sequence["Collector"],
    every_s: float,
    sample: Callable[[], str | None],
    failed: Callable[[], None],
) -> NoReturn:
    """A first sample that fails ends it, as the address is likely wrong. It may say something."""
    from cachectl.report.exporter import registry_of, serve_metrics  # slow to load

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(Exit.DONE))
    click.echo(f"Serving {serve_metrics(registry_of(*collectors), *where)}", err=True)
    worked, patience = False, Patience(run.options.give_up_after)
    while True:
        began = time.monotonic()
        try:
            said = sample()
        except CachectlError as error:
            if not worked:
                raise
            failed()
            patience.failed(error)
            click.echo(f"cachectl: {printable(str(error))}", err=True)
        else:
            if said and not worked:
                click.echo(printable(said), err=True)
            worked = True
            patience.progressed()
        time.sleep(max(began + every_s - time.monotonic(), 0))
