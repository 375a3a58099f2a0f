"""Takes the followed tables' fingerprints, and tells cheaply whether any can have changed."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec
from psycopg import sql

from cachectl.follow.fingerprint import Fact, Fingerprint
from cachectl.follow.state import Installation
from cachectl.servers.postgres import Connection, scalar, statements

SQL = statements("cachectl.follow", "fingerprint.sql")
FINGERPRINTS = sql.SQL(SQL["fingerprints"]).format(column_version=sql.SQL("version::text"))
# Within a transaction xmin stands still, while each new version of a row has a new place.
FINGERPRINTS_IN_A_TRANSACTION = sql.SQL(SQL["fingerprints"]).format(
    column_version=sql.SQL("concat(version, place)")
)
HISTORY = sql.SQL(SQL["history"])

Versions = list[str]
decode = msgspec.json.Decoder(dict[str, Fact]).decode


def fingerprints(db: Connection) -> dict[str, Fingerprint]:
    """By the followed table's id."""
    query = sql.SQL("SELECT id, fingerprint::text FROM ({}) AS taken").format(FINGERPRINTS)
    return {table_id: decode(text) for table_id, text in db.execute(query)}


def history(db: Connection) -> str:
    return str(scalar(db, sql.SQL("SELECT {}").format(HISTORY)))


def any_rows(db: Connection, partitions: Iterable[Fact]) -> bool:
    oids = [partition.id for partition in partitions]
    return bool(oids and scalar(db, SQL["any_rows"], oids))


@dataclass(frozen=True)
class CatalogProbe:
    """One query for the versions of all the catalog's rows that some fingerprints came from."""

    query: str

    @classmethod
    def of(cls, found: Installation, taken: Mapping[str, Fingerprint]) -> "CatalogProbe":
        facts = [fact for fingerprint in taken.values() for fact in fingerprint.values()]

        def owners(*kinds: str) -> sql.Composed:
            oids = sorted({fact.owner for fact in facts if fact.kind in kinds})
            return sql.SQL("{}::oid[]").format("{" + ",".join(map(str, oids)) + "}")

        def names(texts: Iterable[str]) -> sql.Composed:
            return sql.SQL("{}::name[]").format(sorted(set(texts)))

        objects = {
            "tables": owners("file", "outbox"),
            "parents": owners("file"),
            "with_columns": owners("table", "type"),
            "enums": owners("label"),
            "schemas": names(["cachectl", *(table.schema for table in found.tables)]),
            "functions": names(f"capture_{table.id}" for table in found.tables),
        }
        # Postgres plans it for each confirmation, so it leaves out what these tables lack.
        wanted = {
            "trigger_versions": any(table.source == "outbox" for table in found.tables),
            "publication_versions": found.uses_wal,
            "label_versions": any(fact.kind == "label" for fact in facts),
            "policy_versions": any(fact.kind == "policies" and fact.reads for fact in facts),
        }
        others = [sql.SQL(SQL[name]).format(**objects) for name in wanted if wanted[name]]
        listed = sql.SQL(", ").join([*others, sql.NULL])
        return cls(sql.SQL(SQL["versions"]).format(**objects, others=listed).as_string())

    def versions(self, db: Connection) -> Versions:
        """Sorted, since the order of rows depends on the plan."""
        return sorted(re.split("[{,}]", scalar(db, self.query)))
