"""The shared options of one run, turned into a config, a connection and an output."""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cachectl.checklist.names import GATE_IDS
from cachectl.cli.command import SharedOptions
from cachectl.config.file import FILE_NAME, Vocabulary, find_config, load_config
from cachectl.errors import CachectlError, CannotFinish, UsageError
from cachectl.keynames.masking import mask, reveal
from cachectl.protocol.address import (
    DEFAULT_URL,
    Endpoint,
    RedisAddress,
    Tls,
    parse_tunnels,
    parse_url,
)
from cachectl.protocol.providers import Provider, recognise
from cachectl.protocol.tokens import Password, PasswordCommand
from cachectl.report.formats import FORMATS, Output
from cachectl.report.model import Document, Paragraph
from cachectl.servers.pasteable import Pasteable
from cachectl.servers.topology import Deployment, connect

if TYPE_CHECKING:
    from cachectl.report.ci import Suite

_TLS_OPTIONS = ("cacert", "cert", "key", "sni", "insecure")
_GLANCE_S = 2


def require_writable(option: str, path: Path) -> None:
    try:
        path.stat()
    except FileNotFoundError:
        writable = os.access(path.parent, os.W_OK)
    except OSError as error:
        raise UsageError(f"{option}: cannot write to {_short(path)}: {error.strerror}") from error
    else:
        writable = os.access(path, os.W_OK)
    if not writable:
        raise UsageError(f"{option}: cannot write to {_short(path)}")


def _short(path: Path) -> str:
    return f"{str(path)[:100]}..." if len(str(path)) > 200 else str(path)


def _thresholds() -> dict[str, dict[str, Callable[[str], float]]]:
    from cachectl.cli.rules import every_rule

    return {id_: {n: t.parse for n, t in r.thresholds.items()} for id_, r in every_rule().items()}


def _url_rules() -> list[str]:
    from cachectl.edge.rule import edge_rules

    return list(edge_rules())


VOCABULARY = Vocabulary(_thresholds, GATE_IDS, _url_rules)


class Invocation:
    """Made first thing, so that a bad config or output path stops the run before any work."""

    def __init__(self) -> None:
        self.options = click.get_current_context().ensure_object(SharedOptions)
        self.config = load_config(self.options.config, VOCABULARY)
        self.format = self.options.format
        output = self.options.output
        self._output = Path(output) if output and output != "-" else None
        if self._output:
            require_writable("--output", self._output)

    @property
    def writes_a_file(self) -> bool:
        """A file cannot be run again with --all, so it holds everything."""
        return bool(self._output) or self.format != "text"

    @property
    def config_name(self) -> str:
        return os.path.relpath(self.options.config or find_config() or FILE_NAME)

    @cached_property
    def address(self) -> RedisAddress:
        given = self.options
        host, port, socket = given.host, given.port, given.socket
        # A server named here must not be sent the password of the one in the environment.
        default = None if host or port or socket else os.environ.get("REDIS_URL") or self.config.url
        if given.url == "":
            raise UsageError("-u is empty", "Is the variable that should hold the URL set?")
        address = parse_url(given.url or default or DEFAULT_URL)
        first = address.endpoints[0]
        if socket:
            address = replace(address, endpoints=(Endpoint(str(Path(socket).absolute())),))
        elif host or port:
            first = first if first.port else Endpoint("127.0.0.1", 6379)
            address = replace(
                address, endpoints=(Endpoint(host or first.host, port or first.port),)
            )
        tls = {name: value for name in _TLS_OPTIONS if (value := getattr(given, name))}
        return replace(
            address,
            db=address.db if given.db is None else given.db,
            username=given.user or address.username,
            password=self._password(address),
            provider_id=given.provider or address.provider_id,
            tunnels=parse_tunnels(",".join(given.tunnels)) if given.tunnels else address.tunnels,
            tls=replace(address.tls or Tls(), **tls) if tls or given.tls else address.tls,
        )

    def _password(self, address: RedisAddress) -> Password | None:
        """An option, then the URL, then the environment. A config file can name no command."""
        given = self.options
        if given.password_command is not None:
            if given.password:
                raise UsageError("give --pass or --password-command, not both")
            return PasswordCommand.parse(given.password_command)
        if password := given.password or address.password:
            return password
        if command := os.environ.get("CACHECTL_PASSWORD_COMMAND"):
            return PasswordCommand.parse(command)
        return os.environ.get("REDISCLI_AUTH")

    @property
    def typed_a_server(self) -> bool:
        given = self.options
        named = (given.url, given.host, given.port, given.socket, given.user, given.tls)
        return given.db is not None or any((*named, *(getattr(given, n) for n in _TLS_OPTIONS)))

    @property
    def names_a_server(self) -> bool:
        return self.typed_a_server or bool(os.environ.get("REDIS_URL") or self.config.url)

    @cached_property
    def pasteable(self) -> Pasteable:
        typed = self.typed_a_server or (
            not self.names_a_server and str(self.address) != DEFAULT_URL
        )
        if dsn := self.options.dsn:
            from cachectl.servers.postgres import without_password

            dsn = without_password(dsn)
        reach_typed = bool(self.options.provider or self.options.tunnels)
        return Pasteable(self.address, typed, self.options.config, dsn, reach_typed)

    def connect(self) -> Deployment:
        return connect(self.address, self.options.timeout)

    @cached_property
    def provider(self) -> Provider | None:
        """For a plan that is made before the work connects."""
        known = self.address.provider or recognise(self.address.name, {})
        if known or not self.names_a_server:
            return known
        # If it cannot connect, the work itself will say why.
        with contextlib.suppress(CachectlError), connect(self.address, _GLANCE_S) as deployment:
            return deployment.provider
        return None

    def consent(
        self, question: str, data: Mapping[str, object], plan: Document, cost: str | None = None
    ) -> bool:
        """Show the plan and ask. False for a dry run; a refusal ends the command."""
        if cost:
            data = {**data, "cost": cost}
            plan = replace(plan, blocks=[*plan.blocks, Paragraph(cost, "warning")])
        agreed, dry_run = self.options.yes, self.options.dry_run
        if dry_run or not (agreed or sys.stdin.isatty()):
            self.emit({**data, "dry_run": True}, lambda: plan)
            if dry_run:
                return False
            raise UsageError("nothing was changed", "There is no terminal to ask at: add --yes.")
        on_stdout = self.format == "text" and not self._output
        if on_stdout or not agreed:
            from cachectl.report import terminal

            stream = sys.stdout if on_stdout and (agreed or sys.stdout.isatty()) else sys.stderr
            terminal.render(plan, stream)
            click.echo(file=stream)
        if not (agreed or click.confirm(question, err=True)):
            raise UsageError("nothing was changed")
        return True

    def offer(self, question: str, plan: Document) -> bool:
        """For a change that the command can do without. Where nobody can be asked, it is no."""
        if not sys.stdin.isatty():
            return False
        from cachectl.report import terminal

        terminal.render(plan, sys.stderr)
        return click.confirm(question, err=True)

    def show_key(self, name: bytes, pattern: str) -> str:
        return (reveal if self.options.reveal_keys else mask)(name, pattern)

    def emit(
        self,
        data: Mapping[str, object],
        document: Callable[[], Document],
        suite: Callable[[], "Suite"] | None = None,
        **own_formats: Callable[[], str],
    ) -> None:
        """Write the result. `own_formats` are texts that only this command has."""
        stream = io.StringIO() if self._output else sys.stdout
        if self.format in own_formats:
            stream.write(own_formats[self.format]())
        else:
            FORMATS[self.format](Output(data, document, suite), stream)
        stream.flush()
        if self._output and isinstance(stream, io.StringIO):
            try:
                self._output.write_text(stream.getvalue(), encoding="utf-8")
            except OSError as error:
                raise CannotFinish(f"cannot write the result: {error.strerror}") from error
