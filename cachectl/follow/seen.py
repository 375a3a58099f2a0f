"""What was last seen of a table, as `cachectl.followed.seen` keeps it."""

from dataclasses import dataclass, field

import msgspec

from cachectl.errors import CannotFinish
from cachectl.follow.fingerprint import Fact, Fingerprint
from cachectl.follow.state import SQL, SourceName
from cachectl.servers.postgres import Connection

FORMAT = 2


@dataclass(frozen=True)
class Seen:
    format: int = FORMAT
    source: SourceName = "outbox"
    fingerprint: dict[str, Fact] = field(default_factory=dict)
    history: str | None = None  # differs once Postgres can have lost commits
    whole: bool = True  # whether every followed column was being recorded
    mendable: bool = False  # a migration stopped that, and not someone who meant to
    kinds: dict[str, str] = field(default_factory=dict)  # of the followed columns
    # The rest is about keys that may still be cached, and goes with a sweep.
    former_kinds: list[dict[str, str]] = field(default_factory=list)
    dropped_columns: dict[str, int] = field(default_factory=dict)  # their numbers, by name
    unswept_since: str | None = None  # when `install` found keys that were cached before it


@dataclass(frozen=True)
class _Format1:
    outbox_file: int | None
    files: dict[int, int]
    triggers: dict[int, str]
    columns: dict[int, str]
    whole: bool
    source: SourceName = "outbox"


def read(db: Connection, present: dict[str, Fingerprint] | None = None) -> dict[str, Seen]:
    """By the followed table's id. A record of the first format needs the `present` fingerprints."""
    found = {}
    for table_id, version, text in db.execute(SQL["seen"]):
        if version == FORMAT:
            found[table_id] = msgspec.json.decode(text, type=Seen)
        elif version != 1:
            raise CannotFinish("a newer cachectl has followed this database", "Upgrade cachectl.")
        elif present and table_id in present:
            found[table_id] = _migrated(msgspec.json.decode(text, type=_Format1), present[table_id])
    return found


def save(db: Connection, table_id: str, seen: Seen) -> None:
    db.execute(SQL["save_seen"], [msgspec.json.encode(seen).decode(), table_id])


def _migrated(old: _Format1, present: Fingerprint) -> Seen:
    """The present fingerprint. If the old record disagrees with it, that calls for a sweep."""
    files = {fact.id: int(fact.reads) for fact in present.values() if fact.kind == "file"}
    columns = {fact.id: fact.version for fact in present.values() if fact.kind == "column"}
    same = old.files == files and old.columns.items() <= columns.items()
    whole = old.whole and same and _same_source(old, present)
    return Seen(source=old.source, fingerprint=dict(present), whole=whole)


def _same_source(old: _Format1, present: Fingerprint) -> bool:
    """Its triggers read "oid/xmin oid/xmin", and its publication "oid/xmin oid"."""
    words = " ".join(old.triggers.values()).split()
    for fact in present.values():
        if fact.kind == "trigger" and f"{fact.id}/{fact.reads[1:]}" not in words:
            return False
        if fact.kind == "outbox" and fact.reads != str(old.outbox_file):
            return False
        if fact.kind == "publication" and not " ".join(words).endswith(f"/{fact.reads} {fact.id}"):
            return False
    return True
