"""Judges from the catalog whether the WAL carries every change to a table. It does no I/O."""

from cachectl.follow.state import PUBLICATION, Followed, Installation
from cachectl.servers.postgres_catalog import Member, Relation


def _leaves(table: Relation) -> list[Member]:
    return [member for member in table.members if member.kind == "r"]


def breaks_writes(table: Relation) -> str | None:
    """Why Postgres refuses UPDATE and DELETE while the table is published."""
    for member in _leaves(table):
        if member.identity == "f" and table.virtual:
            return f"{member.name} has REPLICA IDENTITY FULL and a virtual column"
        if member.identity != "f" and not member.identity_columns:
            return f"{member.name} has no replica identity"
    return None


def lacking_old_values(followed: Followed, table: Relation) -> list[Member]:
    """An ignored column calls for all of them, to tell what an UPDATE changed."""
    return [
        member
        for member in _leaves(table)
        if member.identity != "f"
        and (
            followed.ignored
            or not member.identity_columns
            or not {*followed.columns} <= {*member.identity_columns}
        )
    ]


def logged_columns(table: Relation) -> set[str]:
    """Whose old values are in the WAL."""
    keys = (member.identity_columns for member in _leaves(table) if member.identity != "f")
    return {column.name for column in table.columns}.intersection(*keys)


def unpublishable(followed: Followed, table: Relation) -> str | None:
    if unlogged := [member.name for member in _leaves(table) if not member.logged]:
        return f"{unlogged[0]} is unlogged"
    if generated := [name for name in followed.columns if name in table.generated]:
        return f"the column '{generated[0]}' is generated, and the WAL may leave it out"
    return None


def is_fit(followed: Followed, table: Relation) -> bool:
    """To be published, with no write failing now or in a new partition."""
    keyed = table.kind != "p" or table.members[0].primary_key_is_usable
    return keyed and not breaks_writes(table) and not unpublishable(followed, table)


def problem(followed: Followed, table: Relation, setup: Installation) -> str | None:
    if why := breaks_writes(table):
        if PUBLICATION not in table.publications:
            return f"{why}, and is not followed until you fix that"
        return (
            f"{why}, so Postgres refuses its UPDATE and DELETE; fix that, or run follow uninstall"
        )
    if not (setup.publication and table.publications.get(PUBLICATION)):
        return (
            "the publication no longer covers all of the table's changes; run follow install again"
        )
    if why := unpublishable(followed, table):
        return f"{why}; run follow install with --source outbox"
    unlogged = {column.name for column in table.columns} - logged_columns(table)
    if missing := [name for name in followed.columns if name in unlogged]:
        return f"the WAL lacks the old values of '{missing[0]}'; follow install says what to change"
    return None
