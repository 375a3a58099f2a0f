"""The user's query as the truth. It runs read-only, and ids are only ever its parameters."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import psycopg
from psycopg.types.json import set_json_loads

from cachectl.errors import UsageError
from cachectl.keynames.ids import spell
from cachectl.servers.postgres import Connection, explained, scalar, transaction
from cachectl.servers.user_query import described
from cachectl.stale.equality import Padded, Real, folded
from cachectl.stale.judgement import Judgement
from cachectl.stale.keys import KeyPattern
from cachectl.stale.rows import MOST_ROWS, Row, RowComparer
from cachectl.stale.stored import Stored
from cachectl.units import plural
from cachectl.values import from_json

MARKS = {psycopg.postgres.types["bpchar"].oid: Padded, psycopg.postgres.types["float4"].oid: Real}
_KINDS = {psycopg.postgres.types[name].oid: "i" for name in ("int2", "int4", "int8")}
_KINDS[psycopg.postgres.types["uuid"].oid] = "u"
_ROW_AS_JSON = re.compile(r"(?i)\b(?:to_jsonb?|row_to_json|jsonb?_build_object)\s*\(")
_SEVERAL_TABLES = re.compile(r"(?is)\bjoin\b|\bfrom\b.*\bfrom\b|\bfrom\b(?:(?!\bwhere\b).)*,")
_OTHER_TYPE = "its id is not of the type that the query takes"


def marked(row: Row, marks: Sequence[type | None]) -> Row:
    """With the types that tell a comparison how its columns round and pad."""
    if not any(marks):
        return row
    return [mark(v) if mark and v else v for v, mark in zip(row, marks, strict=True)]


class QueryTruth:
    changes_by_itself = False

    def __init__(
        self, db: Connection, template: str, text: str, ignored: Collection[str], timeout_s: float
    ) -> None:
        self.template, self._pattern, self._db = template, KeyPattern(template), db
        query, fields = described(db, text), self._pattern.fields
        if len(query.parameter_types) != len(fields):
            raise UsageError(
                f"the query takes {plural(len(query.parameter_types), 'parameter')}, and "
                f"'{template}' has {plural(len(fields), 'field')}",
                "$1 is the template's first field, $2 its second, and so on.",
            )
        names = [column.name for column in query.columns]
        if len(set(map(folded, names))) < len(names):
            raise UsageError("two of the query's columns have one name", "Rename one with AS.")
        self._query, self._timeout_ms = query, max(round(timeout_s * 1000), 1)
        self._text = f"SELECT * FROM ({query.text}\n) AS query LIMIT {MOST_ROWS + 1}"
        self._kinds = [_KINDS.get(oid, "t") for oid in query.parameter_types]
        self._marks = [MARKS.get(column.type_oid) for column in query.columns]
        ids = [*fields, *filter(None, self._id_columns())]
        as_object = len(names) == 1 and bool(_ROW_AS_JSON.search(query.text))
        self.comparer = RowComparer(names, ids, ignored, as_object=as_object)
        set_json_loads(from_json, db)

    def _id_columns(self) -> list[str | None]:
        """What each parameter is compared with, where the query is that plain."""
        found = (
            re.search(rf'(?:"([^"]+)"|(\w+))\s*=\s*\${number}\b', self._query.text)
            for number in range(1, len(self._pattern.fields) + 1)
        )
        return [match and (match[1] or match[2].lower()) for match in found]

    def following(self) -> tuple[str, str] | None:
        """The table, and the template in its columns, for `follow install`."""
        if _SEVERAL_TABLES.search(self._query.text):
            return None
        columns = self._id_columns()
        for oid in dict.fromkeys(column.table_oid for column in self._query.columns):
            table = scalar(
                self._db,
                "SELECT oid::regclass::text FROM pg_class WHERE oid = %s::oid "
                "AND relkind IN ('r', 'p') "
                "AND %s::name[] <@ ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = oid)",
                oid,
                columns,
            )
            if table:
                literals = (t.replace("{", "{{").replace("}", "}}") for t in self._pattern.literals)
                return table, "".join(
                    map(str.__add__, literals, [*(f"{{{c}}}" for c in columns), ""])
                )
        return None

    def judge(self, stored: Mapping[bytes, Stored]) -> dict[bytes, Judgement]:
        verdicts, asked = {}, {}
        for key, each in stored.items():
            ids = self._pattern.ids(key, escaped=bool(each.entry))
            if ids is None or spell("".join(self._kinds), ids) is None:
                verdicts[key] = Judgement(unknown=_OTHER_TYPE)
            else:
                asked[key] = ids
        for key, rows in zip(asked, self._rows(list(asked.values())), strict=True):
            judged = None if isinstance(rows, str) else self.comparer.judge(stored[key], rows)
            verdicts[key] = judged or Judgement(unknown=str(rows))
        return verdicts

    def _rows(self, each_ids: Sequence[list[str]]) -> list[list[Row] | str]:
        """For each, its rows or why there are none to be had."""
        try:
            return [*self._fetch(each_ids)] if each_ids else []
        except (psycopg.DataError, psycopg.errors.RaiseException):  # these can quote the id
            if len(each_ids) == 1:
                return ["its query fails for this id, or gives a value that Python cannot hold"]
            middle = len(each_ids) // 2
            return self._rows(each_ids[:middle]) + self._rows(each_ids[middle:])
        except psycopg.Error as failure:
            error = explained(failure)
            hint = (
                "An index would help." if isinstance(failure, psycopg.errors.QueryCanceled) else ""
            )
            raise type(error)(f"the query failed: {error}", error.hint or hint) from failure

    def _fetch(self, each_ids: Sequence[list[str]]) -> list[list[Row]]:
        # Rows that a policy hides would look deleted.
        limits: dict[str, Any] = {"statement_timeout": self._timeout_ms, "row_security": "off"}
        with transaction(self._db, "READ COMMITTED, READ ONLY", **limits, extra_float_digits=1):
            cursor = psycopg.RawCursor(self._db)
            cursor.executemany(self._text, each_ids, returning=True)
            found: list[list[Row]] = [[*cursor.fetchall()]]
            while cursor.nextset():
                found.append([*cursor.fetchall()])
        return [[marked(row, self._marks) for row in rows] for rows in found]
