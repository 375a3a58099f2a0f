"""A query that the user typed, as Postgres reads it. It is parsed here, and not run."""

import re
from dataclasses import dataclass

import psycopg
from psycopg.pq import ExecStatus

from cachectl.errors import UsageError
from cachectl.servers.postgres import Connection, explained

# Quoted text is matched first, so that a placeholder inside it is left alone.
_PLACEHOLDER = re.compile(r"""('(?:[^']|'')*'|"[^"]*")|%s|%\(id\)s|(?<!:):id\b""")
_FINAL_SEMICOLON = re.compile(r";[\s;]*(?:--[^\n']*\s*)*\Z")


@dataclass(frozen=True)
class ResultColumn:
    name: str
    type_oid: int
    table_oid: int  # 0 for an expression


@dataclass(frozen=True)
class DescribedQuery:
    text: str  # with $1 for a driver's placeholder
    parameter_types: list[int]
    columns: list[ResultColumn]


def bare(text: str) -> str:
    """Without what a file or a habit adds, so that it can be a subquery."""
    return _FINAL_SEMICOLON.sub("", text.removeprefix("\ufeff")).strip()


def described(db: Connection, typed: str) -> DescribedQuery:
    text = _PLACEHOLDER.sub(lambda match: match[1] or "$1", bare(typed))
    with db.transaction():  # keeps a pooler on one server connection
        result = db.pgconn.prepare(b"", text.encode(errors="replace"))
        if result.status != ExecStatus.COMMAND_OK:
            error = explained(psycopg.errors.error_from_result(result))
            raise type(error)(f"--query: {error}", error.hint)
        found = db.pgconn.describe_prepared(b"")
    if not found.nfields:
        raise UsageError("--query must return rows")
    columns = [
        ResultColumn((found.fname(n) or b"").decode(), found.ftype(n), found.ftable(n))
        for n in range(found.nfields)
    ]
    return DescribedQuery(text, list(map(found.param_type, range(found.nparams))), columns)
