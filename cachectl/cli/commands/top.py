import click

from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.errors import CannotFinish, Exit

_FRAME_S, _REPORT_S = 2, 5


@click.command(
    "top",
    cls=Command,
    short_help="Show what is hot, and who is doing it.",
    examples=[
        ("A live screen, with exact hit rates", "cachectl top --yes"),
        ("One report of five seconds", "cachectl top --duration 5s --format json"),
    ],
)
@click.option(
    "--duration",
    type=options.DURATION.at_most("1h"),
    help="Observe for this long, print one report and end.  [default: a live screen]",
)
@options.reveal_keys_option
@options.max_load_option
@options.consent_options
@options.output_options("markdown")
@options.redis_options
def command(duration: float | None) -> Exit:
    """Show reads, writes, bytes and hit rates by family, key, client and command.

    It also shows memory, evictions, latency and new slow commands. It watches as hitrate does. On
    the screen, s sorts, p pauses, 1 to 5 show one list, and q quits.
    """
    from cachectl.cli.collect import Observing
    from cachectl.cli.invocation import Invocation
    from cachectl.cli.live import show_live
    from cachectl.traffic.top import TopReader
    from cachectl.traffic.top_document import TopScreen, top_data, top_document

    run = Invocation()
    live = not (duration or run.writes_a_file)
    observing = Observing(run, _FRAME_S if live else duration or _REPORT_S, by_client=True)
    if run.options.dry_run:
        return observing.show_plan()
    reader, where = TopReader(run.show_key), str(run.address)
    if live:
        return show_live(
            run, observing, reader.read, TopScreen(where), lambda top: top_document(top, where)
        )
    with run.connect() as deployment:
        top = reader.read(deployment, observing)
    run.emit(top_data(top), lambda: top_document(top, where))
    why = next(iter(deployment.unreachable.values()), top.traffic.mostly_unseen)
    if why and not top.traffic.interrupted:
        raise CannotFinish(f"the report is partial: {why}")
    return Exit.INTERRUPTED if top.traffic.interrupted else Exit.DONE
