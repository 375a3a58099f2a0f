"""A real Postgres as the origin: the user's query, read-only, on a bounded pool."""

import asyncio
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from queue import SimpleQueue

import psycopg
from psycopg.pq import ExecStatus

from cachectl.errors import UsageError
from cachectl.servers.postgres import Connection, connect, explained, open_connection, transaction
from cachectl.stampede.origin import Query

# Quoted text is matched first, so that a placeholder inside it is left alone.
_PLACEHOLDER = re.compile(r"""('(?:[^']|'')*'|"[^"]*")|%s|%\(id\)s|(?<!:):id\b""")


def checked_query(dsn: str, text: str) -> tuple[str, bool]:
    """The query as Postgres reads it, and whether it takes the id. It is parsed, and not run."""
    query = _PLACEHOLDER.sub(lambda match: match[1] or "$1", text)
    with connect(dsn) as db, db.transaction():
        result = db.pgconn.prepare(b"", query.encode(errors="replace"))
        if result.status != ExecStatus.COMMAND_OK:
            error = explained(psycopg.errors.error_from_result(result))
            raise type(error)(f"--query: {error}", error.hint)
        described = db.pgconn.describe_prepared(b"")
    if described.nparams > 1 or not described.nfields:
        raise UsageError("--query must return rows, and take at most one parameter: the id, as $1")
    return query, bool(described.nparams)


@contextmanager
def database(dsn: str, text: str, pool: int, timeout_s: float) -> Iterator[Query]:
    query, takes_id = checked_query(dsn, text)
    idle: SimpleQueue[Connection] = SimpleQueue()

    def run(id_: int) -> None:
        db = idle.get()
        try:
            limit_ms = max(round(timeout_s * 1000), 1)
            with transaction(db, "READ COMMITTED READ ONLY", statement_timeout=limit_ms):
                psycopg.RawCursor(db).execute(query, [str(id_)] if takes_id else None)
        except psycopg.errors.QueryCanceled:
            raise TimeoutError from None
        except psycopg.Error as failure:
            error = explained(failure)
            raise type(error)(f"--query: {error}", error.hint) from failure
        finally:
            idle.put(db)

    with ExitStack() as stack:
        for _ in range(pool):
            idle.put(stack.enter_context(closing(open_connection(dsn))))
        threads = stack.enter_context(ThreadPoolExecutor(pool))
        yield lambda id_: asyncio.get_running_loop().run_in_executor(threads, run, id_)
