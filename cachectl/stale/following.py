"""Which keys the follower already evicts, so that nobody is advised to set that up again."""

from collections.abc import Iterable

import psycopg

from cachectl.errors import CachectlError
from cachectl.follow import state
from cachectl.keynames import globs
from cachectl.keynames.templates import split
from cachectl.servers.postgres import Connection


def evicts(templates: Iterable[str], family: str) -> bool:
    """Whether one of these templates of `follow install --evict` names the family's keys."""
    for template in templates:
        # A star in one is a glob's. A field takes one part of a name, where a star takes any.
        has_star, literals = "*" in template, split(template)[0]
        parts = "*".join(literals).encode(errors="surrogateescape").split(b"*")
        pattern = globs.to_text(b"*".join(map(globs.quote, parts)))
        if globs.covers(pattern, family) and (has_star or globs.alike(pattern, family)):
            return True
    return False


def is_followed(db: Connection, family: str) -> bool | None:
    """None if Postgres will not say."""
    try:
        found = state.find(db) if state.is_readable(db) is not None else None
    except (CachectlError, psycopg.Error):
        return None
    return any(evicts(table.evict, family) for table in found.tables) if found else False
