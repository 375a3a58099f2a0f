"""The --dsn option, and where a command finds Postgres without it."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from cachectl.cli.options import F, combined, output_options, redis_options, shared
from cachectl.errors import UsageError

if TYPE_CHECKING:
    from cachectl.cli.invocation import Invocation


def postgres_options(function: F) -> F:
    decorate: Callable[[F], F] = shared(
        "--dsn",
        section="Postgres connection",
        metavar="DSN",
        help="postgresql:// URL or key=value string. Default: DATABASE_URL, then the config "
        "file, then libpq's PG* variables and defaults.",
    )
    return decorate(function)


def both_servers(function: F) -> F:
    return combined(output_options(), postgres_options, redis_options)(function)


def dsn_of(run: "Invocation") -> str:
    """Empty where nothing names a server, which leaves the choice to libpq."""
    if run.options.dsn == "":
        raise UsageError("--dsn is empty", "Is the variable that should hold the address set?")
    return run.options.dsn or os.environ.get("DATABASE_URL") or run.config.dsn or ""
