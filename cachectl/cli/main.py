"""The entry point, and the one place that turns an outcome into an exit code."""

import importlib
import os
import re
import sys
from typing import NoReturn

import click

from cachectl import __version__
from cachectl.cli.command import Group
from cachectl.errors import CachectlError, Exit, NotReady, UsageError
from cachectl.text import printable

_SECTIONS = {
    "Find what hurts": (
        "audit",
        "explain",
        "hitrate",
        "top",
        "cold-start",
        "size",
        "discover",
        "stale",
        "edge",
    ),
    "Fix it": ("rejitter", "warm", "bloom", "follow"),
    "Prove it, and keep it fixed": ("stampede-test", "checklist"),
    "Get started": ("demo", "init", "completion", "man"),
}
_PASSWORD = re.compile(r"(?<=://)\S*@|(?<=password=)[^\s&)']+")


class _LazyGroup(Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _SECTIONS.values() for name in names]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for title, names in _SECTIONS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:{width}}", c.short_help or "") for c in commands])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"cachectl.cli.commands.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command


@click.group(
    "cachectl",
    cls=_LazyGroup,
    examples=[
        ("See it work on a private server", "cachectl demo"),
        ("Diagnose your cache; this changes nothing", "cachectl audit -u redis://cache:6379/0"),
    ],
)
@click.version_option(__version__, message="cachectl %(version)s")
def cli() -> None:
    """Find, fix and prevent the ways a Redis cache hurts its Postgres."""


def run(arguments: list[str]) -> int:
    stdout = sys.stdout
    try:
        code = cli.main(arguments, prog_name="cachectl", standalone_mode=False)
        sys.stdout.flush()
        return int(code or Exit.DONE)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return Exit.USAGE
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "cachectl"
        return _fail(Exit.USAGE, error.format_message(), f"Try '{path} --help'.")
    except CachectlError as error:
        code = Exit.USAGE if isinstance(error, UsageError) else Exit.UNFINISHED
        return _fail(
            code, str(error), error.hint, *(error.steps if isinstance(error, NotReady) else ())
        )
    except (click.Abort, KeyboardInterrupt):
        return _fail(Exit.INTERRUPTED, "interrupted")
    except (SystemExit, BrokenPipeError) as error:
        # On a broken pipe click wraps stdout, and it and rich exit with 1, a failed gate's code.
        broken = any(isinstance(each, BrokenPipeError) for each in (error, error.__context__))
        if not broken and sys.stdout is stdout:
            raise
        _abandon_stdout()
        return Exit.READER_LEFT
    except OSError as error:  # the machine's doing, such as a full disk or too long a name
        _abandon_stdout()
        what = f"cannot use {str(error.filename)[:200]}" if error.filename else "cannot write"
        return _fail(Exit.UNFINISHED, f"{what}: {error.strerror or error}")
    except Exception as error:  # a crash must not look like a failed gate
        if os.environ.get("CACHECTL_TRACEBACK"):
            raise
        return _fail(
            Exit.UNFINISHED,
            f"unexpected {type(error).__name__}: {error}",
            "This is a bug in cachectl. Set CACHECTL_TRACEBACK=1 for the details.",
        )


def _abandon_stdout() -> None:
    """Or the interpreter would fail again, flushing at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(code: Exit, message: str, *hints: str) -> Exit:
    # click quotes a misplaced argument, which may be a URL.
    message = _PASSWORD.sub("***", " ".join(message.split()))
    click.echo(f"cachectl: {printable(message)}", err=True)
    for hint in filter(None, hints):
        click.echo(printable(hint), err=True)
    return code


def main() -> NoReturn:
    # numpy would start a thread for each core, for linear algebra that nothing here does.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if sys.stdout is None:
        sys.exit(_fail(Exit.UNFINISHED, "cannot write: standard output is closed"))
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))
