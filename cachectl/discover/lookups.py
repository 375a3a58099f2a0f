"""Looks ids up in unique indexes: read-only, with a timeout, and resting in between."""

import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg.types.json import set_json_loads

from cachectl.discover.candidates import Ids
from cachectl.discover.catalog import INTEGER_TYPES, LOCK_TIMEOUT, Index, TypedColumn
from cachectl.errors import CannotFinish
from cachectl.servers.postgres import Connection, transaction
from cachectl.servers.throttle import Throttle
from cachectl.stale.query import MARKS
from cachectl.values import from_json

MOST_IDS = 1000  # of one query
# A transaction holds a lock on each table that it has read.
_LONGEST_TRANSACTION_S, _MOST_OF_A_TRANSACTION = 0.05, 20
_MOST_TIMEOUTS = 5
_LARGEST_UNNAMED_BYTES = 1 << 16


@dataclass(frozen=True, eq=False)
class Lookup:
    index: Index
    selected: Sequence[str]  # as SQL
    ids: Sequence[Ids]

    @property
    def query(self) -> str:
        """LIMIT keeps the planner from joining in any way but one descent for each id."""
        names = [f"cachectl_{place}" for place in range(len(self.index.columns))]
        arrays = ", ".join(f"${place + 1}::text[]" for place in range(len(names)))
        operands = [
            f"{name}::{'bigint' if column.type in INTEGER_TYPES else column.cast}"
            for name, column in zip(names, self.index.columns, strict=True)
        ]
        return (
            f"SELECT cachectl_place, found.* FROM unnest({arrays}) "
            f"WITH ORDINALITY AS wanted ({', '.join(names)}, cachectl_place), "
            f"LATERAL (SELECT {', '.join(self.selected)} FROM {self.index.table.qualified} "
            f"WHERE {self.index.where(operands)} LIMIT 1) AS found"
        )


def bounded(column: TypedColumn, named: Collection[str]) -> str:
    """SQL for a column. One that no value names is NULL where it is large."""
    name = column.quoted
    if column.type == "date" or column.type.startswith("timestamp"):
        return f"CASE WHEN isfinite({name}) THEN {name} END"  # Python has no infinite times
    if column.name in named:
        return name
    return f"CASE WHEN pg_column_size({name}) <= {_LARGEST_UNNAMED_BYTES} THEN {name} END"


class Rows:
    def __init__(self, db: Connection, timeout_s: float, max_load: float) -> None:
        self._db, self._timeout_ms = db, max(round(timeout_s * 1000), 1)
        self._round_trip_s = min(self._ping_s() for _ in range(3))
        self._throttle = Throttle(max_load)
        self._timeouts = 0
        self.queries = self.ids = 0
        self.failures: dict[Index, str] = {}
        set_json_loads(from_json, db)

    def _ping_s(self) -> float:
        began = time.monotonic()
        self._db.execute("SELECT 1")
        return time.monotonic() - began

    def fetch(self, lookups: Sequence[Lookup]) -> Iterator[tuple[Lookup, dict[Ids, Sequence[Any]]]]:
        """The rows of each, but for those of an index that has failed."""
        waiting = deque(lookups)
        while waiting:
            for lookup, cursor in self._some(waiting):
                try:
                    rows = cursor.fetchall()
                except (psycopg.DataError, NotImplementedError):
                    self.failures[lookup.index] = "a row has a value that Python cannot hold"
                    continue
                marks = [MARKS.get(column.type_code) for column in cursor.description or ()]
                if any(marks):
                    rows = [
                        tuple(m(v) if m and v else v for v, m in zip(row, marks, strict=True))
                        for row in rows
                    ]
                yield lookup, {lookup.ids[row[0] - 1]: row[1:] for row in rows}

    def _some(self, waiting: deque[Lookup]) -> list[tuple[Lookup, psycopg.RawCursor[Any]]]:
        """As many as fit in one short transaction."""
        settings: dict[str, Any] = {
            "statement_timeout": self._timeout_ms,
            "lock_timeout": LOCK_TIMEOUT,
            "enable_seqscan": "off",
            "jit": "off",
            "row_security": "off",
            "extra_float_digits": 1,
        }
        done: list[tuple[Lookup, psycopg.RawCursor[Any]]] = []
        lookup, busy_s = None, 0.0
        self._throttle.rest()
        started = time.monotonic()
        try:
            with transaction(self._db, "READ COMMITTED, READ ONLY", **settings):
                while (
                    waiting
                    and busy_s < _LONGEST_TRANSACTION_S
                    and len(done) < _MOST_OF_A_TRANSACTION
                ):
                    lookup, began = waiting.popleft(), time.monotonic()
                    if lookup.index not in self.failures:
                        done.append((lookup, self._ask(lookup)))
                        busy_s += max(time.monotonic() - began - self._round_trip_s, 0)
        except psycopg.Error as error:
            if lookup is None or self._db.broken:
                raise
            self._note(lookup.index, error)
            busy_s = time.monotonic() - started
        self._throttle.owe(started, busy_s)
        return done

    def _ask(self, lookup: Lookup) -> psycopg.RawCursor[Any]:
        self.queries, self.ids = self.queries + 1, self.ids + len(lookup.ids)
        arrays = [list(column) for column in zip(*lookup.ids, strict=True)]
        return psycopg.RawCursor(self._db).execute(lookup.query, arrays)

    def _note(self, index: Index, error: psycopg.Error) -> None:
        """Never the server's message, which can quote an id."""
        if isinstance(error, psycopg.errors.LockNotAvailable):
            self.failures[index] = "another transaction has locked it"
        elif isinstance(error, psycopg.errors.QueryCanceled):
            self.failures[index] = "a look-up timed out"
            self._timeouts += 1
        else:
            self.failures[index] = f"a look-up failed with {type(error).__name__}"
        if self._timeouts >= _MOST_TIMEOUTS:
            raise CannotFinish(
                f"{_MOST_TIMEOUTS} look-ups timed out, so Postgres may be overloaded",
                "Try again later, or on a standby.",
            )
