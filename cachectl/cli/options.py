"""Options and value types that commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from cachectl import units
from cachectl.cli.command import SharedOption
from cachectl.errors import UsageError
from cachectl.protocol.providers import PROVIDERS

F = TypeVar("F", bound=Callable[..., Any])


class Quantity(click.ParamType):  # type: ignore[type-arg]
    """A number with a unit, at most `most`, and above zero unless `zero` is allowed."""

    def __init__(
        self, name: str, parse: Callable[[str], float], most: str = "", *, zero: bool = False
    ) -> None:
        self.name, self._parse, self._most, self._zero = name, parse, most, zero

    def at_most(self, most: str) -> "Quantity":
        return Quantity(self.name, self._parse, most)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            number = self._parse(value) if isinstance(value, str) else value
        except UsageError as error:
            self.fail(str(error), param, ctx)
        if number <= 0 and not self._zero:
            self.fail("it must be more than zero", param, ctx)
        if self._most and number > self._parse(self._most):
            self.fail(f"it can be at most {self._most}", param, ctx)
        return number


class Listen(click.ParamType):  # type: ignore[type-arg]
    """A host and port to listen on. The host is loopback unless it is given."""

    name = "[host:]port"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        host, _, port = str(value).rpartition(":")
        if not (port.isascii() and port.isdigit() and int(port) < 65_536):
            self.fail(
                f"'{value}' is not a port, or a host and port such as 0.0.0.0:9473", param, ctx
            )
        return host.strip("[]") or "127.0.0.1", int(port)


LISTEN = Listen()
DURATION = Quantity("duration", units.parse_duration)
SIZE = Quantity("size", units.parse_size)
COUNT = Quantity("count", units.parse_count)
NUMBER = Quantity("number", units.parse_number)
RATE = Quantity("rate", units.parse_rate)
PERCENT = Quantity("percent", units.parse_percent)
FILE = click.Path(dir_okay=False)


def choice(*names: str) -> "click.Choice[str]":
    return click.Choice(names, case_sensitive=False)


def combined(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def shared(*names: str, **settings: Any) -> Callable[[F], F]:
    return click.option(*names, cls=SharedOption, **settings)


def _redis(*names: str, **settings: Any) -> Callable[[F], F]:
    return shared(*names, section="Redis connection", **settings)


def redis_options(function: F) -> F:
    return _redis_options("--key", "--tls-key")(function)


def redis_options_but_key(function: F) -> F:
    """For a command that has a --key of its own."""
    return _redis_options("--tls-key")(function)


def _redis_options(*key_names: str) -> Callable[[F], F]:
    return combined(
        _redis(
            "-u",
            "--url",
            metavar="URL",
            help="redis://, rediss://, unix:// or redis+sentinel:// address. Default: REDIS_URL, "
            "then the config file, then redis://127.0.0.1:6379/0.",
        ),
        _redis("-h", "--host", metavar="HOST", help="Server host."),
        _redis("-p", "--port", type=click.IntRange(1, 65535), metavar="PORT", help="Server port."),
        _redis("-s", "--socket", type=FILE, help="Unix socket, in place of host and port."),
        _redis("-n", "--db", type=click.IntRange(0), metavar="NUMBER", help="Database."),
        _redis("-a", "--pass", "password", metavar="PASSWORD", help="Safer in REDISCLI_AUTH."),
        _redis(
            "--password-command",
            metavar="COMMAND",
            help="A command that prints a password or token. It is run, with no shell, for each "
            "login.",
        ),
        _redis("--user", metavar="NAME", help="ACL user."),
        _redis("--tls", is_flag=True, help="Use TLS."),
        _redis("--cacert", type=FILE, help="Authority that signed the server's certificate."),
        _redis("--cert", type=FILE, help="Client certificate."),
        _redis(*key_names, "key", type=FILE, help="Private key of the client certificate."),
        _redis("--sni", metavar="NAME", help="Name to ask for, and to expect on the certificate."),
        _redis("--insecure", is_flag=True, help="Do not verify the server's certificate."),
        _redis(
            "--provider",
            type=choice(*PROVIDERS),
            metavar="NAME",
            help="Your managed provider, if it is not detected, so that fixes name its settings: "
            "memorystore, memorystore-valkey, heroku and others.",
        ),
        _redis(
            "--map",
            "tunnels",
            metavar="ANNOUNCED=TUNNEL",
            multiple=True,
            help="Reach a node of a cluster, or Sentinel's primary, through a tunnel.",
        ),
        _redis(
            "--timeout",
            type=DURATION.at_most("1h"),
            help="Longest wait for an answer.  [default: the URL's socket_timeout, or 5s]",
        ),
    )


def max_load_option(function: F) -> F:
    decorate: Callable[[F], F] = shared(
        "--max-load",
        type=PERCENT.at_most("100"),
        default="25",
        show_default=True,
        help="Largest share of the server's time to use; at 100, cachectl never pauses.",
    )
    return decorate(function)


def reveal_keys_option(function: F) -> F:
    decorate: Callable[[F], F] = shared(
        "--reveal-keys", is_flag=True, help="Do not mask tokens and addresses in key names."
    )
    return decorate(function)


def fail_on_option(function: F) -> F:
    return click.option(
        "--fail-on",
        type=choice("info", "warning", "critical"),
        help="Exit 1 on a finding this severe or worse.",
    )(function)


def header_option(purpose: str) -> Callable[[F], F]:
    return click.option(
        "-H",
        "--header",
        "headers",
        metavar="'NAME: VALUE'",
        multiple=True,
        help=f"{purpose} @FILE reads one from each line.",
    )


def yes_option(function: F) -> F:
    decorate: Callable[[F], F] = shared(
        "-y", "--yes", is_flag=True, help="Go ahead without asking."
    )
    return decorate(function)


def observe_options(
    purpose: str = "Also watch real traffic for this long, as hitrate does.",
) -> Callable[[F], F]:
    return combined(
        click.option(
            "--observe",
            type=DURATION.at_most("1d"),
            help=purpose,
        ),
        yes_option,
    )


def give_up_option(function: F) -> F:
    decorate: Callable[[F], F] = shared(
        "--give-up-after",
        type=DURATION,
        default="5m",
        show_default=True,
        help="As a service, exit 3 after failing for this long.",
    )
    return decorate(function)


def serve_options(port: str, every: str) -> Callable[[F], F]:
    return combined(
        click.option(
            "--serve",
            type=LISTEN,
            is_flag=False,
            flag_value=port,
            help=f"Serve Prometheus metrics.  [default: 127.0.0.1:{port}]",
        ),
        click.option(
            "--every", type=DURATION, help=f"With --serve, how often to look.  [default: {every}]"
        ),
        give_up_option,
    )


def consent_options(function: F) -> F:
    return combined(
        yes_option,
        shared("--dry-run", is_flag=True, help="Print the plan, and change nothing."),
    )(function)


def format_option(*more_formats: str) -> Callable[[F], F]:
    formats = choice(*dict.fromkeys(("text", "json", *more_formats)))
    return shared("--format", type=formats, default="text", help="Form of the result.")


def output_options(*more_formats: str) -> Callable[[F], F]:
    return combined(
        format_option(*more_formats),
        shared("-o", "--output", type=FILE, help="Write the result to a file."),
        shared(
            "--config",
            type=FILE,
            help="Default: the nearest cachectl.toml, or [tool.cachectl] in pyproject.toml.",
        ),
    )
