"""click's classes, with options in sections and help that ends in examples."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import click

from cachectl.errors import UsageError, did_you_mean

Examples = Sequence[tuple[str, str]]  # what it does, and the command line


@dataclass(slots=True)
class SharedOptions:
    """The options of many commands. One that a command does not take keeps its default."""

    url: str | None = field(default=None, repr=False)
    host: str | None = None
    port: int | None = None
    socket: str | None = None
    db: int | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    password_command: str | None = field(default=None, repr=False)
    provider: str | None = None
    tunnels: tuple[str, ...] = ()
    tls: bool = False
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None
    sni: str | None = None
    insecure: bool = False
    timeout: float | None = None
    dsn: str | None = field(default=None, repr=False)
    max_load: float = 1
    give_up_after: float = 0
    reveal_keys: bool = False
    yes: bool = False
    dry_run: bool = False
    format: str = "text"
    output: str | None = None
    config: str | None = None


class SharedOption(click.Option):
    """An option of many commands. Its value reaches them through `Invocation`."""

    def __init__(self, *names: Any, section: str = "Options", **settings: Any) -> None:
        super().__init__(*names, expose_value=False, callback=self._store, **settings)
        self.section = section

    def _store(self, ctx: click.Context, _: click.Parameter, value: object) -> None:
        if value is not None:
            setattr(ctx.ensure_object(SharedOptions), self.name or "", value)


class Command(click.Command):
    def __init__(self, *names: Any, examples: Examples = (), **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.examples = examples

    def option_sections(self, ctx: click.Context) -> dict[str, list[tuple[str, str]]]:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                sections.setdefault(getattr(param, "section", "Options"), []).append(record)
        return sections

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, records in self.option_sections(ctx).items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for purpose, line in self.examples:
                formatter.write(f"  {purpose}:\n    {line}\n")


class Group(Command, click.Group):
    command_class = Command

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        super().format_options(ctx, formatter)

    def get_help_option_names(self, ctx: click.Context) -> list[str]:
        return ["-h", "--help"]  # on a command, -h is the host, as in redis-cli

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        if args[0] not in names and not args[0].startswith("-") and not ctx.resilient_parsing:
            raise UsageError(f"there is no command '{args[0]}'", did_you_mean(args[0], names))
        return super().resolve_command(ctx, args)
