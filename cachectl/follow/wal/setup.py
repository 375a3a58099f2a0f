"""What `follow install --source wal` checks first, and the slot that it makes afterwards."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from cachectl.errors import CannotFinish, NotReady
from cachectl.follow import state
from cachectl.follow.install import InstallPlan
from cachectl.follow.state import PUBLICATION, Followed
from cachectl.follow.wal import health, slot
from cachectl.follow.wal.stream import open_replication
from cachectl.servers.postgres import Connection, scalar, transaction
from cachectl.servers.postgres_catalog import Relation

_OUTBOX = "Use --source outbox."
_MOST_LISTED = 10


@dataclass(frozen=True)
class _Server:
    wal_level: str
    unlimited: bool
    free_slots: int
    role: str
    database: str
    owns_table: bool
    owns_publication: bool | None  # None if there is none yet
    may_create: bool
    column_lists: bool
    other_publications: bool


def require_ready(
    db: Connection, dsn: str | None, plan: InstallPlan, allow_unlimited: bool
) -> None:
    """Names all that must change at once. With no `dsn`, another role will run the SQL."""
    found, followed, table = plan.found, plan.after, plan.table
    oids = [member.oid for member in table.members]
    asked = {"oid": oids[0], "members": oids, "publication": PUBLICATION}
    server = msgspec.json.decode(
        db.execute(slot.SQL["server"], asked).fetchall()[0][0], type=_Server
    )
    has_slot = bool(found and slot.find(db, found))
    steps = [
        *_server_steps(db, server, has_slot, allow_unlimited),
        *(_role_steps(dsn, server, table) if dsn is not None else ()),
        *_table_steps(db, server, followed, table),
    ]
    if steps:
        raise NotReady(f"{table.label} cannot be followed from the WAL yet", steps)


def _server_steps(
    db: Connection, server: _Server, has_slot: bool, allow_unlimited: bool
) -> Iterator[str]:
    if server.wal_level != "logical":
        yield f"wal_level is {server.wal_level}. Set it, and restart Postgres:"
        yield "  ALTER SYSTEM SET wal_level = logical;  -- on RDS, rds.logical_replication = 1"
    if not has_slot and server.free_slots <= 0:
        yield "No replication slot is free. Raise max_replication_slots, and restart Postgres."
    if not has_slot and server.unlimited and not allow_unlimited:
        yield (
            "max_slot_wal_keep_size is unlimited, so the disk fills while no follower runs. Pass "
            "--allow-unlimited-wal, or set a size that the disk can spare. It limits every slot:"
        )
        yield "  ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'; SELECT pg_reload_conf();"
        yield "  -- A managed Postgres refuses that: set it in the provider's console or CLI."
    if problem := slot.standby_problem(db):
        yield f"The setting {problem}."
    encoding = db.info.parameter_status("server_encoding") or ""
    if not encoding.startswith(("UTF8", "LATIN")):
        yield (
            f"In a {encoding} database, one value that cannot be converted to UTF-8 would stop the "
            f"follower from reading the WAL. {_OUTBOX}"
        )


def _role_steps(dsn: str, server: _Server, table: Relation) -> Iterator[str]:
    try:
        open_replication(dsn).close()
    except CannotFinish as error:
        yield (
            "The follower needs a replication connection that does not go through a pooler "
            f"({error}). The role needs:"
        )
        yield f"  ALTER ROLE {server.role} REPLICATION;  -- on RDS, GRANT rds_replication"
    if not server.owns_table:
        yield f"Only the owner of {table.label} can publish it. Connect as that role."
    if server.owns_publication is False:
        yield f"Another role owns the publication {PUBLICATION}. Connect as that role."
    if server.owns_publication is None and not server.may_create:
        yield "This role may not create a publication:"
        yield f"  GRANT CREATE ON DATABASE {server.database} TO {server.role};"


def _table_steps(
    db: Connection, server: _Server, followed: Followed, table: Relation
) -> Iterator[str]:
    lacking = health.lacking_old_values(followed, table)
    # With REPLICA IDENTITY FULL, each of these makes Postgres refuse UPDATE and DELETE.
    unpublished = (
        table.generated and server.other_publications and db.info.server_version >= 180_000
    )
    full_is_unsafe = server.column_lists or table.virtual or unpublished
    if why := health.unpublishable(followed, table):
        yield f"{why[0].upper()}{why[1:]}. {_OUTBOX}"
    elif table.kind == "p" and not table.members[0].primary_key_is_usable:
        yield f"With no primary key, Postgres would refuse updates to new partitions. {_OUTBOX}"
    elif lacking and full_is_unsafe:
        yield (
            "The WAL lacks old column values that the follower needs. Logging them all would clash "
            f"with a generated column or another publication of this table. {_OUTBOX}"
        )
    elif lacking:
        yield (
            "The WAL lacks old column values that the follower needs. This logs whole rows, which "
            "writes more WAL:"
        )
        for member in lacking[:_MOST_LISTED]:
            yield f"  ALTER TABLE {member.label} REPLICA IDENTITY FULL;"
        if db.info.server_version >= 180_000:
            yield "  -- From then on, a generated column that you add must be STORED."
        if rest := lacking[_MOST_LISTED:]:
            yield f"  -- and the same for {len(rest)} more partitions"
    elif why := health.breaks_writes(table):
        yield f"Postgres would refuse its UPDATE and DELETE: {why}. {_OUTBOX}"


def install(db: Connection, dsn: str, plan: InstallPlan, script: str) -> None:
    """Run the script, and see to it that there is a slot.

    A slot is made only once the schema records it. If this is cut short, a follower makes it.
    """
    with contextlib.closing(open_replication(dsn)) as maker:
        maker.execute(f"SET lock_timeout = '1min'; SELECT pg_advisory_lock({slot.LOCK})")
        before = state.find(db)
        # A sweep from before the slot would leave the keys of what changed in between.
        missed = [
            *(slot.with_a_gap(before) if before else []),
            *([plan.after] if plan.sweep else []),
        ]
        db.execute(script)
        found = state.read(db)
        now = slot.find(db, found)
        if not slot.why_unusable(now, found):
            return
        if now:
            slot.drop(db, now)
        maker.execute(f"SELECT pg_create_logical_replication_slot('{found.slot}', 'pgoutput')")
        with transaction(db, lock_timeout="30s"):
            scalar(db, "SELECT pg_advisory_xact_lock(%s)", state.LOCK)
            if made := slot.find(db, found):
                slot.start_over(db, made, missed)
        if any(table.has_triggers and table.source == "wal" for table in found.tables):
            db.execute(script)  # now that the WAL is kept, the triggers can go
