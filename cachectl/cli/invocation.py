"""The shared options of one run, turned into a config, a connection and an output."""

import io
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cachectl.cli.config_file import FILE_NAME, find_config, load_config
from cachectl.errors import CannotFinish, UsageError
from cachectl.keyspace.masking import mask, reveal
from cachectl.report.formats import FORMATS, Output
from cachectl.report.model import Document
from cachectl.servers.address import DEFAULT_URL, Endpoint, RedisAddress, Tls, parse_url
from cachectl.servers.pasteable import Pasteable
from cachectl.servers.topology import Deployment, connect

if TYPE_CHECKING:
    from cachectl.report.ci import Suite

_ADDRESS_OPTIONS = ("url", "host", "port", "socket", "db", "user", "tls")
_TLS_OPTIONS = ("cacert", "cert", "key", "sni", "insecure")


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


class Invocation:
    """Made first thing, so that a bad config or output path stops the run before any work."""

    def __init__(self) -> None:
        self._meta = click.get_current_context().meta
        self.config = load_config(self.option("config"))
        self.format: str = self.option("format")
        output = self.option("output")
        self._output = Path(output) if output and output != "-" else None
        if self._output:
            require_writable("--output", self._output)

    def option(self, name: str) -> Any:
        return self._meta.get(f"cachectl.{name}")

    @property
    def writes_a_file(self) -> bool:
        """A file cannot be run again with --all, so it holds everything."""
        return bool(self._output) or self.format != "text"

    @property
    def config_name(self) -> str:
        return os.path.relpath(self.option("config") or find_config() or FILE_NAME)

    @cached_property
    def address(self) -> RedisAddress:
        option = self.option
        host, port, socket = option("host"), option("port"), option("socket")
        # A server named here must not be sent the password of the one in the environment.
        default = None if host or port or socket else os.environ.get("REDIS_URL") or self.config.url
        if option("url") == "":
            raise UsageError("-u is empty", "Is the variable that should hold the URL set?")
        address = parse_url(option("url") or default or DEFAULT_URL)
        first = address.endpoints[0]
        if socket:
            address = replace(address, endpoints=(Endpoint(str(Path(socket).absolute())),))
        elif host or port:
            first = first if first.port else Endpoint("127.0.0.1", 6379)
            address = replace(
                address, endpoints=(Endpoint(host or first.host, port or first.port),)
            )
        tls = {name: option(name) for name in _TLS_OPTIONS if option(name)}
        return replace(
            address,
            db=address.db if option("db") is None else option("db"),
            username=option("user") or address.username,
            password=option("password") or address.password or os.environ.get("REDISCLI_AUTH"),
            tls=replace(address.tls or Tls(), **tls) if tls or option("tls") else address.tls,
        )

    @cached_property
    def pasteable(self) -> Pasteable:
        typed = any(
            self.option(name) not in (None, False) for name in _ADDRESS_OPTIONS + _TLS_OPTIONS
        )
        if dsn := self.option("dsn"):
            from cachectl.servers.postgres import without_password

            dsn = without_password(dsn)
        return Pasteable(self.address, typed or self.option("db") == 0, self.option("config"), dsn)

    def connect(self) -> Deployment:
        return connect(self.address, self.option("timeout"))

    def consent(self, question: str, data: Mapping[str, object], plan: Document) -> bool:
        """Show the plan and ask. False for a dry run; a refusal ends the command."""
        agreed, dry_run = self.option("yes"), self.option("dry_run")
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
        return (reveal if self.option("reveal_keys") else mask)(name, pattern)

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
