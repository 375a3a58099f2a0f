"""Looks ids up in unique indexes: read-only, with a timeout, and resting in between."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg.types.json import set_json_loads

from cachectl.discover.candidates import Ids
from cachectl.discover.catalog import INTEGER_TYPES, LOCK_TIMEOUT, Index, TypedColumn
from cachectl.errors import CannotFinish
from cachectl.servers.postgres import Connection, transaction, waiting_of_a_batch_s
from cachectl.servers.throttle import Throttle
from cachectl.stale.query import MARKS, marked
from cachectl.values import from_json

MOST_IDS = 1000  # of one transaction
_MOST_OF_A_TRANSACTION = 25
_MOST_TIMEOUTS = 5
_TIMES_OF_PYTHON = "'0001-01-01' AND '9999-12-31 23:59:59.999999'"
_LARGEST_UNNAMED_BYTES = 1 << 16


@dataclass(frozen=True, eq=False)
class IndexLookup:
    index: Index
    selected: Sequence[str]  # as SQL
    ids: Sequence[Ids]

    @property
    def arrays(self) -> list[list[str]]:
        return [[ids[place] for ids in self.ids] for place in range(len(self.index.columns))]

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
    """SQL for a column: NULL where Python cannot hold it, or it is large and no value names it."""
    name = column.quoted
    if column.type == "date" or column.type.startswith("timestamp"):
        return f"CASE WHEN {name} BETWEEN {_TIMES_OF_PYTHON} THEN {name} END"
    if column.type == "time without time zone":
        return f"nullif({name}, '24:00')"
    if column.name in named:
        return name
    return f"CASE WHEN pg_column_size({name}) <= {_LARGEST_UNNAMED_BYTES} THEN {name} END"


def _batches(lookups: Sequence[IndexLookup]) -> Iterator[list[IndexLookup]]:
    """Each is one transaction, which holds a lock on the tables that it has read."""
    batch, ids = list[IndexLookup](), 0
    for each in lookups:
        if len(batch) == _MOST_OF_A_TRANSACTION or ids + len(each.ids) > MOST_IDS:
            yield batch
            batch, ids = [], 0
        batch.append(each)
        ids += len(each.ids)
    yield batch


class RowFinder:
    def __init__(self, db: Connection, timeout_s: float, max_load: float) -> None:
        self._db = db
        self._settings: dict[str, Any] = {
            "statement_timeout": max(round(timeout_s * 1000), 1),
            "lock_timeout": LOCK_TIMEOUT,
            "enable_seqscan": "off",
            "jit": "off",
            "row_security": "off",
            "extra_float_digits": 1,
        }
        self._throttle = Throttle(max_load, waiting_of_a_batch_s(db))
        self._timeouts = 0
        self.queries = self.ids = 0
        self.failures: dict[Index, str] = {}
        set_json_loads(from_json, db)

    def fetch(
        self, lookups: Sequence[IndexLookup]
    ) -> Iterator[tuple[IndexLookup, dict[Ids, Sequence[Any]]]]:
        """The rows of each, but for those of an index that has failed."""
        for batch in _batches(lookups):
            for lookup, cursor in self._answers(batch):
                try:
                    rows = cursor.fetchall()
                except (psycopg.DataError, NotImplementedError):
                    self.failures[lookup.index] = "a row has a value that Python cannot hold"
                    continue
                marks = [MARKS.get(column.type_code) for column in cursor.description or ()]
                yield lookup, {lookup.ids[row[0] - 1]: marked(row, marks)[1:] for row in rows}

    def _answers(
        self, batch: Sequence[IndexLookup]
    ) -> list[tuple[IndexLookup, psycopg.RawCursor[Any]]]:
        batch = [each for each in batch if each.index not in self.failures]
        if not batch:
            return []
        statements = [(each.query, each.arrays) for each in batch]  # before the server's turn
        self.queries += len(batch)
        self.ids += sum(len(each.ids) for each in batch)
        try:
            with (
                self._throttle.turn(),
                transaction(self._db, "READ COMMITTED, READ ONLY", **self._settings),
                self._db.pipeline(),
            ):
                cursors = [self._ask(*statement) for statement in statements]
        except psycopg.Error as error:
            if self._db.broken:
                raise
            if len(batch) > 1:  # to learn which one fails
                return [answer for each in batch for answer in self._answers([each])]
            self._note(batch[0].index, error)
            return []
        return list(zip(batch, cursors, strict=True))

    def _ask(self, query: str, arrays: list[list[str]]) -> psycopg.RawCursor[Any]:
        return psycopg.RawCursor(self._db).execute(query, arrays)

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
