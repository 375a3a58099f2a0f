"""Judges from the catalog whether every change to a table is recorded. It does no I/O."""

import hashlib
from collections.abc import Iterator, Sequence

import msgspec

from cachectl.follow import keys
from cachectl.follow.state import PUBLICATION, Followed, Installation, KeptFilter
from cachectl.follow.wal import health as wal_health
from cachectl.protocol.filters.layout import NO_CAPTURE, OWNER_BYTES
from cachectl.servers.postgres_catalog import Member, Relation

_KINDS = {"v": "a view", "m": "a materialized view", "f": "a foreign table"}
_REINSTALL = "run follow install again"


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
        return "the table was dropped or renamed; unless it comes back, run follow uninstall"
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
    for member, enabled in _trigger_states(followed, table):
        if enabled != "A":
            state = {None: "missing", "O": "no longer enabled ALWAYS"}.get(enabled, "disabled")
            return f"a trigger on {member.name} is {state}; {_REINSTALL}"
    return None


def _trigger_states(followed: Followed, table: Relation) -> Iterator[tuple[Member, str | None]]:
    """Of each trigger that it needs. None for one that is missing."""
    needed = [(table.members[0], followed.truncate_trigger)]
    for member, name in needed + [(member, followed.row_trigger) for member in table.members]:
        yield member, next((each.enabled for each in member.triggers if each.name == name), None)


def missing_columns(names: tuple[str, ...], table: Relation) -> list[str]:
    present = {column.name for column in table.columns}
    return [name for name in names if name not in present]


def problems(followed: Followed, table: Relation | None, setup: Installation) -> list[str]:
    found = [problem] if (problem := source_problem(followed, table, setup)) else []
    for name in missing_columns(followed.columns, table) if table else ():
        found.append(f"the column '{name}' was renamed or dropped; {_REINSTALL}, with --replace")
    for column in table.columns if table else ():
        if column.name in followed.columns and not keys.can_spell(column):
            found.append(
                f"the column '{column.name}' now has a type or a collation that cachectl cannot "
                f"write into a key name; {_REINSTALL}, with --replace"
            )
    return found


def recorded_columns(followed: Followed, table: Relation) -> set[str]:
    """Those that every change brings, if they are followed."""
    if followed.source == "wal":
        return wal_health.logged_columns(table)
    return {column.name for column in table.columns}


def can_be_mended(followed: Followed, table: Relation, setup: Installation, mendable: bool) -> bool:
    """Only if it is `mendable` is what someone removed put back. A disabled trigger stays so."""
    if unfollowable(table):
        return False
    if followed.source == "wal":
        if PUBLICATION in table.publications:
            return bool(wal_health.breaks_writes(table))
        return mendable and bool(setup.publication) and wal_health.is_fit(followed, table)
    states = {state for _, state in _trigger_states(followed, table)}
    return followed.has_triggers and ("O" in states or (mendable and None in states))


def capture(
    followed: Followed, kept: KeptFilter, table: Relation | None, setup: Installation
) -> bytes:
    """Stays the same for as long as every new key has gone through the source to the filter.

    A builder works it out from the catalog as it is. What only a comparison of fingerprints shows
    comes in by the filter's epoch.
    """
    if not table or source_problem(followed, table, setup) or missing_columns(kept.columns, table):
        return NO_CAPTURE
    if followed.source == "wal" and setup.wal_position is None:
        return NO_CAPTURE
    facts = (
        kept.epoch,
        setup.started,
        setup.wal_epoch if followed.source == "wal" else setup.grants,
        None if followed.source == "wal" else setup.outbox_file,
        {member.oid: member.file for member in table.members},
        _source_versions(followed, table, setup),
        [table.column(name) for name in kept.columns],
    )
    digest = hashlib.sha256(msgspec.json.encode(facts)).digest()
    return bytes.fromhex(kept.owner) + digest[: len(NO_CAPTURE) - OWNER_BYTES]


def _source_versions(followed: Followed, table: Relation, setup: Installation) -> dict[int, str]:
    if followed.source == "wal":
        return {table.members[0].oid: f"{setup.publication} {table.publications.get(PUBLICATION)}"}
    ours = (followed.row_trigger, followed.truncate_trigger)
    return {
        member.oid: " ".join(each.version for each in member.triggers if each.name in ours)
        for member in table.members
    }
