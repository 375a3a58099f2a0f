"""Evictions that need a walk of the keyspace: a glob, or every key of a template.

They wait in Postgres, so that no crash loses one.
"""

from collections.abc import Collection
from typing import NamedTuple

from cachectl.follow.state import SQL, Followed
from cachectl.servers.postgres import Connection


class Sweep(NamedTuple):
    table_id: str
    template: str
    head: str | None  # None for the keys of every row


def of_every_row(*tables: Followed) -> set[Sweep]:
    return {Sweep(table.id, template, None) for table in tables for template in table.evict}


def enqueue(db: Connection, sweeps: Collection[Sweep]) -> None:
    if sweeps:
        db.execute(SQL["add_sweeps"], [list(column) for column in zip(*sweeps, strict=True)])
