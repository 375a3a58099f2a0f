"""The replication slot, which keeps the WAL that the follower has yet to read."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from cachectl.follow import sweeps
from cachectl.follow.state import Followed, Installation
from cachectl.follow.wal.stream import APPLICATION_NAME
from cachectl.servers.postgres import Connection, scalar, statements

SQL = statements("cachectl.follow.wal", "wal.sql")
# The advisory lock of an install that is making the slot.
LOCK = int.from_bytes(b"cacheslt")
_ANY_STANDBY = re.compile(rf'(?:^|[\s,("])(?:\*|{APPLICATION_NAME})(?:$|[\s,)"])', re.IGNORECASE)


@dataclass(frozen=True)
class Slot:
    name: str
    reader: int | None  # the pid of the Postgres process that streams it
    lost: bool | None
    confirmed: int | None  # None while it is being made
    retained_bytes: int
    limit_bytes: int | None  # past which Postgres gives it up


def all_slots(db: Connection) -> dict[str, Slot]:
    """That any cachectl made in this database."""
    found = (msgspec.json.decode(text, type=Slot) for (text,) in db.execute(SQL["slots"]))
    return {slot.name: slot for slot in found}


def find(db: Connection, found: Installation) -> Slot | None:
    return all_slots(db).get(found.slot)


def why_unusable(slot: Slot | None, found: Installation) -> str | None:
    if slot is None:
        return "is missing"
    if slot.lost:
        return "was given up by Postgres, as it had fallen too far behind"
    if found.wal_position is None or slot.confirmed is None:
        return "is not ready"
    return "is older than its publication" if found.has_new_publication else None


def start_over(db: Connection, slot: Slot, missed: Iterable[Followed]) -> None:
    """Go on from where the slot is. Filters are rebuilt, and the keys of `missed` swept."""
    db.execute(SQL["start"], [slot.confirmed, scalar(db, SQL["timeline"])])
    sweeps.enqueue(db, sweeps.of_every_row(*missed))


def give_up(db: Connection) -> None:
    """The follower then makes a new one, as after any gap."""
    db.execute(SQL["advance"], [None])


def with_a_gap(found: Installation) -> list[Followed]:
    """The tables whose changes are missed where the WAL is not read."""
    return [t for t in found.tables if t.leaving_wal or (t.source == "wal" and not t.has_triggers)]


def free(db: Connection, slot: Slot) -> None:
    """From a follower that froze, or whose machine is gone."""
    if slot.reader:
        db.execute(SQL["end_reader"], [slot.reader, APPLICATION_NAME])


def drop(db: Connection, slot: Slot) -> None:
    free(db, slot)
    db.execute("SELECT pg_drop_replication_slot(%s)", [slot.name])


def standby_problem(db: Connection) -> str | None:
    """Commits would wait for the follower, which waits for them to be visible."""
    if _ANY_STANDBY.search(scalar(db, "SELECT current_setting('synchronous_standby_names')")):
        return (
            "synchronous_standby_names would take the follower for a standby, and commits would "
            "wait for it; list your standbys there by name"
        )
    return None
