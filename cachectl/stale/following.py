"""Which keys a template names, and whether the follower already evicts them."""

import re
from collections.abc import Iterable, Sequence

import psycopg

from cachectl.errors import CachectlError
from cachectl.follow import state
from cachectl.keynames import globs
from cachectl.keynames.templates import layout_of
from cachectl.servers.postgres import Connection
from cachectl.servers.postgres_catalog import TableName

_ONE_PART = rb"[^:]+"  # of a key
_ONE_ID = rb"[A-Za-z0-9\xff]+"  # of a family's shape, so that a/{id} is not taken for a/*/card


def _literals(template: str) -> list[bytes]:
    return [text.encode(errors="surrogateescape") for text in layout_of(template).literals]


def _fits(template: str, field: bytes, name: bytes) -> bool:
    """A star in a template of `follow install` stands for anything."""
    parts = (b".*".join(map(re.escape, text.split(b"*"))) for text in _literals(template))
    return bool(re.fullmatch(field.join(parts), name, re.DOTALL))


def names_all(templates: Iterable[str], family: str, examples: Sequence[bytes] = ()) -> bool:
    """Whether the templates name the keys of a family, as far as it and its examples show."""
    fitting = []
    for template in templates:
        # A family can be wider than its keys: Django's :1:user:7 is in :*:user:*.
        own = globs.to_text(b"*".join(map(globs.quote, _literals(template))))
        is_wider = bool(examples) and globs.alike(family, own) and globs.covers(family, own)
        if is_wider or _fits(template, _ONE_ID, globs.to_shape(family)):
            fitting.append(template)
    return bool(fitting) and all(
        any(_fits(template, _ONE_PART, name) for template in fitting) for name in examples
    )


def followed_templates(db: Connection) -> dict[TableName, Sequence[str]] | None:
    """None if Postgres will not say."""
    try:
        found = state.find(db) if state.is_readable(db) is not None else None
    except (CachectlError, psycopg.Error):
        return None
    return {table.key: table.evict for table in found.tables} if found else {}


def is_followed(db: Connection, family: str) -> bool | None:
    """None if Postgres will not say."""
    followed = followed_templates(db)
    return None if followed is None else any(names_all(each, family) for each in followed.values())
