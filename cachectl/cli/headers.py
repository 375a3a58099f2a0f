"""Keeps a header that the shell split into words out of click's errors."""

import click

from cachectl.cli.command import Command
from cachectl.errors import UsageError


class CommandWithHeaders(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        has_header = any(word.startswith(("-H", "--header")) for word in args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            # Its other errors are about a known option. The plain kind is for extra arguments.
            if not has_header or type(error) not in (click.UsageError, click.NoSuchOption):
                raise
            from cachectl.servers.http import QUOTE_IT

            near = getattr(error, "possibilities", None)
            raise UsageError(
                "an argument is not understood, and is not shown since it may be part of a header",
                f"Did you mean {near[0]}? {QUOTE_IT}" if near else QUOTE_IT,
            ) from None
