"""A real Postgres as the origin: the user's query, read-only, on a bounded pool."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from queue import SimpleQueue

import psycopg

from cachectl.errors import UsageError
from cachectl.servers.postgres import Connection, connect, explained, open_connection, transaction
from cachectl.servers.user_query import described
from cachectl.stampede.origin import Query


def checked_query(dsn: str, text: str) -> tuple[str, bool]:
    """The query as Postgres reads it, and whether it takes the id."""
    with connect(dsn) as db:
        query = described(db, text)
    if len(query.parameter_types) > 1:
        raise UsageError("--query must take at most one parameter: the id, as $1")
    return query.text, bool(query.parameter_types)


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
