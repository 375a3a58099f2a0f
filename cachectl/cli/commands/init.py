from pathlib import Path

import click

from cachectl.cli import options
from cachectl.cli.command import Command
from cachectl.errors import CannotFinish, UsageError


@click.command(
    "init",
    cls=Command,
    short_help="Write a commented cachectl.toml from the live keyspace.",
    examples=[("Start a config file here", "cachectl init -u redis://cache:6379/0")],
)
@click.option(
    "-o",
    "--output",
    "name",
    type=options.FILE,
    default="cachectl.toml",
    show_default=True,
    help="The file to create.",
)
@options.max_load_option
@options.format_option()
@options.redis_options
def command(name: str) -> None:
    """Write a commented config file that lists the server's key families.

    It never overwrites a config file, or hides one behind a new one.
    """
    import datetime

    from cachectl.checklist.starter import starter_config
    from cachectl.cli.config_file import FILE_NAME, find_config
    from cachectl.cli.invocation import Invocation
    from cachectl.cli.surveying import examine
    from cachectl.report.model import Document, Paragraph
    from cachectl.units import plural

    path = Path(name)
    existing = path if path.exists() else find_config() if name == FILE_NAME else None
    if existing:
        raise UsageError(
            f"there is a config already, in {existing}", "-o writes a new one beside it."
        )
    run = Invocation()
    with run.connect() as deployment:
        keyspace = examine(run, deployment)
    if keyspace.failure:
        raise CannotFinish(keyspace.failure)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(starter_config(keyspace, str(run.address), datetime.date.today()))
    except OSError as error:
        raise UsageError(f"cannot create {path}: {error.strerror}") from error
    families = len(keyspace.families)
    done = Paragraph(f"Wrote {path}, with {plural(families, 'family', 'families')} to review.")
    run.emit({"command": "init", "path": name, "families": families}, lambda: Document("", [done]))
