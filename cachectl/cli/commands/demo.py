import sys

import click

from cachectl.cli.command import Command


@click.command(
    "demo",
    cls=Command,
    short_help="See it work on a private server with planted faults.",
    examples=[
        ("Take the tour", "cachectl demo"),
        ("Keep the servers, to try commands on them", "cachectl demo --keep"),
    ],
)
@click.option("--keep", is_flag=True, help="Leave the servers up until Ctrl-C.")
@click.option("--pause", is_flag=True, help="Wait for Enter between the steps.")
def command(keep: bool, pause: bool) -> None:
    """Start a private Redis and Postgres with a small shop's faults, then find and fix them.

    It uses no server of yours, and leaves nothing running. A server that is not installed is
    downloaded from conda-forge into your cache folder.
    """
    from cachectl.demo.tour import run_tour

    run_tour(keep=keep, pause=pause and sys.stdin.isatty())
