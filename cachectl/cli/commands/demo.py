import click

from cachectl.cli.command import Command


@click.command(
    "demo",
    cls=Command,
    short_help="See it work on a private server with planted faults.",
    examples=[
        ("Take the tour", "cachectl demo"),
        ("Keep the server, to try commands on it", "cachectl demo --keep"),
    ],
)
@click.option("--keep", is_flag=True, help="Leave the server up until Ctrl-C.")
def command(keep: bool) -> None:
    """Start a private Redis, fill it as a small shop with planted faults would, and audit it.

    It uses no server of yours, and leaves nothing running. If Redis is not installed, it is
    downloaded from conda-forge into your cache folder.
    """
    from cachectl.cli.tour import run_tour

    run_tour(keep=keep)
