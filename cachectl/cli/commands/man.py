import sys

import click

from cachectl.cli.command import Command
from cachectl.errors import UsageError, did_you_mean


@click.command(
    "man",
    cls=Command,
    short_help="Show a command's man page.",
    examples=[
        ("Read about a command", "cachectl man bloom build"),
        ("Read about the config file", "cachectl man config"),
        ("Install a page", "cachectl man audit > ~/.local/share/man/man1/cachectl-audit.1"),
    ],
)
@click.argument("words", metavar="[COMMAND]...", nargs=-1)
def command(words: tuple[str, ...]) -> None:
    """Print the man page of COMMAND, or with 'config' that of the config file.

    On a terminal it opens the page with man, if that is installed. Otherwise it prints the source.
    """
    import shutil
    import subprocess
    import tempfile

    from cachectl.cli.manual.pages import all_pages

    pages = {name[:-2].removeprefix("cachectl-"): text for name, text in all_pages().items()}
    pages["config"] = pages["cachectl.toml"]
    wanted = "-".join(words).lower().removeprefix("cachectl-") or "cachectl"
    if wanted not in pages:
        raise UsageError(f"there is no page for '{' '.join(words)}'", did_you_mean(wanted, pages))
    if not (sys.stdout.isatty() and shutil.which("man")):
        click.echo(pages[wanted], nl=False)
        return
    with tempfile.NamedTemporaryFile("w", suffix=".1") as file:
        file.write(pages[wanted])
        file.flush()
        subprocess.run(["man", file.name], check=False)
