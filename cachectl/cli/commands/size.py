import click

from cachectl import units
from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.errors import Exit, UsageError

_GROWTH = options.Quantity("factor", units.parse_growth, "1000x")


@click.command(
    "size",
    cls=Command,
    short_help="Plan memory, and predict the hit rate of other sizes.",
    examples=[
        ("From numbers", "cachectl size --keys 5M --key-bytes 44 --value-bytes 512"),
        ("What more or less memory would buy", "cachectl size --observe 10m --yes"),
        ("From a live server that will double", "cachectl size --growth 2x"),
    ],
)
@click.option("--keys", type=options.COUNT, help="How many keys.")
@click.option("--key-bytes", type=options.SIZE, help="The mean length of a key's name.")
@click.option("--value-bytes", type=options.SIZE, help="The mean size of a value.")
@click.option("--growth", type=_GROWTH, help="Plan for this much more data, as in 2x or +50%.")
@click.option(
    "--headroom",
    type=_GROWTH,
    help="RAM for each byte of maxmemory; up to 2 with heavy writes.  [default: 1.35]",
)
@click.option(
    "--shard-size",
    type=options.SIZE,
    default="25g",
    show_default=True,
    help="The most that one shard should hold.",
)
@options.observe_options("Watch for this long, and draw the hit rate against memory.")
@options.max_load_option
@options.output_options("markdown", "html")
@options.redis_options
def command(
    keys: int | None,
    key_bytes: int | None,
    value_bytes: int | None,
    growth: float | None,
    headroom: float | None,
    shard_size: int,
    observe: float | None,
) -> Exit:
    """Recommend maxmemory, the machine's RAM and the number of shards, and show the arithmetic.

    With --keys, --key-bytes and --value-bytes it needs no server. Without them it measures a live
    one, which is more exact, and never advises less than is in use. --observe also predicts the
    hit rate with more or less memory; it uses no MONITOR, so it can run for hours.
    """
    import datetime

    from cachectl.audit.eviction import HEADROOM
    from cachectl.audit.judge import judge
    from cachectl.cli.collect import Observing, take_whole_snapshot
    from cachectl.cli.invocation import Invocation
    from cachectl.sizing import plan as sizing

    run = Invocation()
    if headroom and headroom < 1:
        raise UsageError("--headroom must be at least 1")
    if observe and (keys or key_bytes or value_bytes):
        raise UsageError(
            "--observe measures a live server, so it cannot be used with --keys, --key-bytes or "
            "--value-bytes"
        )
    curve = None
    if keys and key_bytes and value_bytes:
        demand = sizing.from_numbers(keys, key_bytes, value_bytes)
    elif keys or key_bytes or value_bytes:
        raise UsageError(
            "give all of --keys, --key-bytes and --value-bytes, or none of them to measure a live "
            "server"
        )
    else:
        with run.connect() as deployment:
            curve = Observing(run, observe).curve(deployment) if observe else None
            snapshot = take_whole_snapshot(run, deployment, curve=curve)
        demand = sizing.from_server(judge(snapshot, run.config, datetime.date.today()))
    plan = sizing.Sizing(demand, growth, headroom or HEADROOM, shard_size, curve)
    run.emit(sizing.sizing_data(plan), lambda: sizing.sizing_document(plan))
    return Exit.INTERRUPTED if curve and curve.interrupted else Exit.DONE
