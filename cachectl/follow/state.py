"""What is followed, as the schema `cachectl` records it."""

import hashlib
from dataclasses import dataclass
from typing import Literal

import msgspec

from cachectl.errors import CannotFinish
from cachectl.servers.postgres import Connection, require_primary, scalar, statements
from cachectl.servers.postgres_catalog import TableName

SQL = statements("cachectl.follow", "state.sql")
VERSION = 2  # `install` migrates an earlier schema to it
PUBLICATION = "cachectl"
# The advisory lock of every batch, install and hand-over.
LOCK = int.from_bytes(b"cachectl")
TAKEOVER_S = 2.0  # of a leader's silence
DEFAULT_LEASE_S = 5.0

SourceName = Literal["outbox", "wal"]


@dataclass(frozen=True)
class KeptFilter:
    name: str
    columns: tuple[str, ...]
    # As last seen in Redis, so that a filter which is lost comes back the same.
    error_rate: float | None = None
    capacity: int | None = None
    owner: str = ""  # random hex, which marks the generations that this definition covers
    epoch: int = 0  # raised when adds were skipped
    batches: int = 0
    counting: bool = False
    lowering: int | None = None  # the generation whose counters deletes may lower


@dataclass(frozen=True)
class Followed:
    """A table is followed by its name, as the application finds it."""

    id: str
    schema: str
    name: str
    evict: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    filters: tuple[KeptFilter, ...] = ()
    recording: bool = True  # false if its trigger's role may not write to the outbox
    ignored: tuple[str, ...] = ()  # an UPDATE of only these is not recorded
    source: SourceName = "outbox"
    has_triggers: bool = True  # they stay on a table that moves to the WAL until there is a slot
    leaving_wal: bool = False  # it has moved to the outbox, and its earlier changes are yet to come

    @classmethod
    def anew(cls, key: TableName) -> "Followed":
        return cls(hashlib.sha256("\0".join(key).encode()).hexdigest()[:10], *key)

    @property
    def key(self) -> TableName:
        return self.schema, self.name

    @property
    def label(self) -> str:
        return f"{self.schema}.{self.name}"

    @property
    def row_trigger(self) -> str:
        return f"cachectl_{self.id}"

    @property
    def truncate_trigger(self) -> str:
        return f"cachectl_{self.id}_truncate"


@dataclass(frozen=True)
class Installation:
    version: int
    installation: str
    tables: tuple[Followed, ...]
    outbox_file: int | None  # changes if the outbox is truncated; None if it was dropped
    grants: str | None  # changes with the privileges on the outbox and its schema
    started: str  # when Postgres did; a failover or a restore can bring deleted rows back
    leader: str | None
    silent_s: float | None
    behind_s: float | None  # since a follower last had caught up
    lease_s: float | None
    batches: int  # of evictions
    servers: tuple[str, ...]  # the Redis processes that those went to
    slot: str  # its name, whether or not it exists
    publication: str | None  # its version; None if it is missing, or leaves some changes out
    publication_oid: int | None
    wal_publication: int | None = None  # the oid that it had when the slot was made
    wal_position: int | None = None  # every commit before it is applied; None with no slot
    wal_timeline: str | None = None
    wal_epoch: int = 0  # raised after each gap in the WAL that was read

    @property
    def has_new_publication(self) -> bool:
        """As after a restore. A slot cannot be read across a time without one."""
        return self.wal_publication != self.publication_oid

    @property
    def uses_wal(self) -> bool:
        return any(table.source == "wal" or table.leaving_wal for table in self.tables)

    @property
    def version_problem(self) -> str | None:
        """Why no follower can run on it."""
        if self.version == VERSION:
            return None
        remedy = "run follow install for a table" if self.version < VERSION else "upgrade cachectl"
        return f"the schema cachectl is at version {self.version}, not {VERSION}; {remedy}"

    @property
    def led(self) -> bool:
        return self.leader is not None and (self.silent_s or 0) < TAKEOVER_S

    def table(self, key: TableName | None) -> Followed | None:
        return next((table for table in self.tables if table.key == key), None)

    def keeper_of(self, filter_name: str) -> tuple[Followed, KeptFilter] | None:
        pairs = ((table, kept) for table in self.tables for kept in table.filters)
        return next((pair for pair in pairs if pair[1].name == filter_name), None)


def is_readable(db: Connection) -> bool | None:
    """None if nothing is installed."""
    readable: bool | None = scalar(db, SQL["access"])
    return readable


def has_event_trigger(db: Connection) -> bool:
    return bool(scalar(db, SQL["has_event_trigger"]))


def read(db: Connection) -> Installation:
    return msgspec.json.decode(scalar(db, SQL["setup"]), type=Installation)


def find(db: Connection) -> Installation | None:
    """`read`, after every check. None if nothing is installed."""
    require_primary(db, "which runs no triggers and takes no writes")
    if is_readable(db) is None:
        return None
    if (version := scalar(db, SQL["version"])) not in range(1, VERSION + 1):
        raise CannotFinish(
            f"the schema cachectl is at version {version}, and this cachectl knows {VERSION}",
            "Use the version of cachectl that installed it.",
        )
    return read(db)
