import click

from cachectl import units
from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.errors import UsageError

_GROWTH = options.Quantity("factor", units.parse_growth, "1000x")


@click.command(
    "size",
    cls=Command,
    short_help="Plan maxmemory, RAM and shards.",
    examples=[
        ("From numbers", "cachectl size --keys 5M --key-bytes 44 --value-bytes 512"),
        ("From a live server that will double", "cachectl size --growth 2x"),
    ],
)
@click.option("--keys", type=options.COUNT, help="How many keys.")
@click.option("--key-bytes", type=options.SIZE, help="The mean length of a name.")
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
@options.max_load_option
@options.output_options("markdown")
@options.redis_options
def command(
    keys: int | None,
    key_bytes: int | None,
    value_bytes: int | None,
    growth: float | None,
    headroom: float | None,
    shard_size: int,
) -> None:
    """Recommend maxmemory, the machine's RAM and the number of shards, and show the arithmetic.

    With --keys, --key-bytes and --value-bytes it needs no server. Without them it measures a live
    one, which is more exact, and never advises less than is in use.
    """
    import datetime

    from cachectl.audit.eviction import HEADROOM
    from cachectl.audit.judge import judge
    from cachectl.cli.collect import take_whole_snapshot
    from cachectl.cli.invocation import Invocation
    from cachectl.sizing import plan as sizing

    run = Invocation()
    if headroom and headroom < 1:
        raise UsageError("--headroom must be at least 1")
    if keys and key_bytes and value_bytes:
        demand = sizing.from_numbers(keys, key_bytes, value_bytes)
    elif keys or key_bytes or value_bytes:
        raise UsageError("give all of --keys, --key-bytes and --value-bytes, or none to measure")
    else:
        with run.connect() as deployment:
            snapshot = take_whole_snapshot(run, deployment)
        demand = sizing.from_server(judge(snapshot, run.config, datetime.date.today()))
    plan = sizing.Sizing(demand, growth, headroom or HEADROOM, shard_size)
    run.emit(sizing.sizing_data(plan), lambda: sizing.sizing_document(plan))
