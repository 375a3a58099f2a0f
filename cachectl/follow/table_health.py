"""Judges from the catalog whether every change to a table is recorded.

ATTACH PARTITION, a rewrite and a disabled trigger all change rows without a row event.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from cachectl.follow.state import PUBLICATION, SQL, Followed, Installation, KeptFilter, SourceName
from cachectl.follow.wal import health as wal_health
from cachectl.protocol.filters.layout import NO_CAPTURE, OWNER_BYTES
from cachectl.servers.postgres import Connection
from cachectl.servers.postgres_catalog import Relation

_KINDS = {"v": "a view", "m": "a materialized view", "f": "a foreign table"}
_REINSTALL = "run follow install again"


@dataclass(frozen=True)
class Storage:
    """Where a table's rows and its changes lie."""

    outbox_file: int | None
    files: dict[int, int]  # by the oid of each member
    triggers: dict[int, str]  # their versions, or that of the publication
    columns: dict[int, str]
    numbers: dict[str, int]  # of the followed columns
    whole: bool  # whether every followed column is being recorded
    source: SourceName = "outbox"


@dataclass(frozen=True)
class Change:
    what: str
    keys_may_be_stale: bool
    gained: frozenset[int] = frozenset()  # partitions, whose keys are stale if they came with rows


def unfollowable(table: Relation) -> str | None:
    """Why neither source can cover this relation."""
    if table.kind in _KINDS:
        return f"it is {_KINDS[table.kind]}, whose rows change without firing triggers"
    for member in table.members[1:]:
        if member.kind == "f":
            return f"its partition {member.name} is a foreign table"
        if not member.partition:
            return f"{member.name} inherits from it, and triggers miss such children"
    return None


def virtual_column(names: Sequence[str], table: Relation) -> str | None:
    for name in names:
        if name in table.virtual:
            return f"the column '{name}' is virtual, so triggers cannot read it; make it STORED"
    return None


def source_problem(followed: Followed, table: Relation | None, setup: Installation) -> str | None:
    if table is None:
        return "the table was dropped or renamed; run follow uninstall, and install anew"
    if followed.source == "wal":
        return unfollowable(table) or wal_health.problem(followed, table, setup)
    if setup.outbox_file is None:
        return f"the outbox was dropped; {_REINSTALL}"
    if not followed.recording:
        return f"the role that installed the triggers may not write to the outbox; {_REINSTALL}"
    if why := unfollowable(table):
        return why
    if why := virtual_column(followed.columns, table):
        return why
    needed = [(table.members[0], followed.truncate_trigger)]
    for member, name in needed + [(member, followed.row_trigger) for member in table.members]:
        enabled = next((each.enabled for each in member.triggers if each.name == name), None)
        if enabled != "A":
            state = {None: "missing", "O": "no longer enabled ALWAYS"}.get(enabled, "disabled")
            return f"a trigger on {member.name} is {state}; {_REINSTALL}"
    return None


def missing_columns(names: tuple[str, ...], table: Relation) -> list[str]:
    present = {column.name for column in table.columns}
    return [name for name in names if name not in present]


def problems(followed: Followed, table: Relation | None, setup: Installation) -> list[str]:
    found = [problem] if (problem := source_problem(followed, table, setup)) else []
    for name in missing_columns(followed.columns, table) if table else ():
        found.append(f"the column '{name}' was renamed or dropped; {_REINSTALL}, with --replace")
    return found


def recorded_columns(followed: Followed, table: Relation) -> set[str]:
    """Those that every change brings, if they are followed."""
    if followed.source == "wal":
        return wal_health.logged_columns(table)
    return {column.name for column in table.columns}


def storage(followed: Followed, table: Relation, setup: Installation) -> Storage:
    ours = (followed.row_trigger, followed.truncate_trigger)
    if followed.source == "wal":
        versions = {
            table.members[0].oid: f"{setup.publication} {table.publications.get(PUBLICATION)}"
        }
        recording = not source_problem(followed, table, setup)
    else:
        versions = {
            member.oid: " ".join(each.version for each in member.triggers if each.name in ours)
            for member in table.members
        }
        recording = followed.recording
    return Storage(
        setup.outbox_file if followed.source == "outbox" else None,
        {member.oid: member.file for member in table.members},
        versions,
        {column.number: column.version for column in table.columns},
        {column.name: column.number for column in table.columns if column.name in followed.columns},
        recording and not missing_columns(followed.columns, table),
        followed.source,
    )


def capture(
    followed: Followed, kept: KeptFilter, table: Relation | None, setup: Installation
) -> bytes:
    """Stays the same for as long as every new key has gone through the source to the filter."""
    if not table or source_problem(followed, table, setup) or missing_columns(kept.columns, table):
        return NO_CAPTURE
    if followed.source == "wal" and setup.wal_position is None:
        return NO_CAPTURE
    now = storage(followed, table, setup)
    columns = [table.column(name) for name in kept.columns]
    facts = (
        kept.epoch,
        setup.started,
        setup.wal_epoch if followed.source == "wal" else setup.grants,
        now.outbox_file,
        now.files,
        now.triggers,
        columns,
    )
    digest = hashlib.sha256(msgspec.json.encode(facts)).digest()
    return bytes.fromhex(kept.owner) + digest[: len(NO_CAPTURE) - OWNER_BYTES]


def last_seen(db: Connection) -> dict[str, Storage]:
    """By the followed table's id: as a follower last found it."""
    rows = db.execute(SQL["seen"])
    return {table_id: msgspec.json.decode(text, type=Storage) for table_id, text in rows}


def change(old: Storage, new: Storage) -> Change | None:
    """Only what can have changed or removed a row calls for evictions: VACUUM FULL does not."""
    stayed = old.source == new.source  # otherwise `install` has judged the source that it left
    if stayed and old.outbox_file != new.outbox_file:
        return Change("the outbox was emptied or replaced", True)
    if old.files.keys() - new.files.keys():
        return Change("the table was replaced, or lost a partition", True)
    if stayed and any(new.triggers.get(oid) != was for oid, was in old.triggers.items()):
        what = "its publication was" if new.source == "wal" else "its triggers were"
        return Change(f"{what} changed", True)
    if new.whole and not old.whole:
        return Change("every followed column is recorded again", True)
    if any(new.numbers.get(name, number) != number for name, number in old.numbers.items()):
        return Change("a followed column was replaced", True)
    if any(new.files[oid] != file for oid, file in old.files.items()):
        altered = any(new.columns.get(number, text) != text for number, text in old.columns.items())
        # A partition has no TRUNCATE trigger of its own.
        return Change("the table was rewritten or truncated", altered or len(new.files) > 1)
    if gained := new.files.keys() - old.files.keys():
        return Change("it gained a partition", False, frozenset(gained))
    return None
