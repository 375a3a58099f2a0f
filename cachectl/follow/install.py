"""Plans what is to be followed of a table, and lets go of what no longer is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from psycopg import sql

from cachectl.bloom import source
from cachectl.bloom.store import FilterStore
from cachectl.errors import UsageError, did_you_mean
from cachectl.follow import catalog, fingerprint, keys, seen, state, table_health
from cachectl.follow.evictor import Evictor
from cachectl.follow.live_keys import LiveKeys
from cachectl.follow.state import Followed, Installation, KeptFilter, SourceName
from cachectl.protocol.filters.layout import Filter, FilterKeys, Origin
from cachectl.protocol.names import TAG_PREFIX
from cachectl.servers.postgres import Connection
from cachectl.servers.postgres_catalog import Relation, find_table, resolve
from cachectl.servers.topology import Deployment

_MOST_COLUMNS = 50  # a function takes 100 arguments


@dataclass(frozen=True)
class InstallRequest:
    table: str
    blooms: Sequence[str]  # NAME, or NAME=COLUMN,COLUMN
    evict: Sequence[str]
    replace: bool
    tags: Sequence[str] = ()
    ignored: Sequence[str] = ()
    source: SourceName | None = None  # None for the one that it has
    event_trigger: bool = True
    sweep: bool = False


@dataclass(frozen=True)
class InstallPlan:
    table: Relation
    before: Followed | None
    after: Followed
    found: Installation | None
    event_trigger: bool
    sweep: bool
    in_doubt: bool  # it leaves a source that may have missed changes, which calls for a sweep
    older: tuple[str, ...]  # the templates whose keys may have gone stale before they were followed

    def knowing(self, live: Mapping[str, LiveKeys]) -> "InstallPlan":
        """A template with no key has no stale one."""
        empty = {text for text, found in live.items() if found.exist is False}
        return replace(self, older=tuple(text for text in self.older if text not in empty))


def make_plan(
    db: Connection, request: InstallRequest, built: Callable[[str], Filter | None]
) -> InstallPlan:
    """`built` finds a filter in Redis, whose columns are the default for its name."""
    found = state.find(db)
    table = find_table(db, request.table)
    if table.schema == "cachectl":
        raise UsageError("cachectl's own tables cannot be followed")
    if why := table_health.unfollowable(table):
        raise UsageError(
            f"{table.label} cannot be followed: {why}", "Follow the tables that hold its rows."
        )
    before = found.table(table.key) if found else None
    kept = before if before and not request.replace else Followed.anew(table.key)
    if gone := table_health.missing_columns(kept.columns, table):
        raise UsageError(
            f"the followed column '{gone[0]}' is gone from {table.label}",
            "Give every --bloom and --evict that you want now, with --replace.",
        )
    filters = {each.name: each for each in kept.filters}
    for typed in request.blooms:
        wanted = _filter(typed, table, found, built)
        filters[wanted.name] = wanted
    if any(map(keys.is_tag, request.evict)):
        raise UsageError("keys that start with cachectl: are cachectl's own", "Use --evict-tag.")
    tags = (TAG_PREFIX + text.strip() for text in request.tags)
    templates = [keys.checked(text, table) for text in (*kept.evict, *request.evict, *tags)]
    if not filters and not templates:
        raise UsageError(
            "say what to do when a row changes",
            "Give --bloom NAME, --evict 'user:{id}' or --evict-tag.",
        )
    if request.blooms:
        with source.reading(db):  # row security would fail every rebuild
            db.execute(sql.SQL("SELECT FROM {} LIMIT 0").format(table.identifier))
    needed = {name for template in templates for name in template.columns}
    needed.update(name for each in filters.values() for name in each.columns)
    if len(needed) > _MOST_COLUMNS:
        raise UsageError(f"at most {_MOST_COLUMNS} columns of a table can be followed")
    if why := table_health.virtual_column(sorted(needed), table):
        raise UsageError(why)
    ignored = {table.column(name).name for name in request.ignored}
    ignored.update(column.name for column in table.columns if column.name in kept.ignored)
    if both := sorted(ignored & needed):
        raise UsageError(f"'{both[0]}' is part of a key or a filter, so it cannot be ignored")
    encoding = db.info.parameter_status("server_encoding") or ""
    texts = [name for name in sorted(needed) if keys.kinds_of(table).get(name) in ("t", "c")]
    if texts and not encoding.startswith(("UTF8", "LATIN")):
        raise UsageError(
            f"'{texts[0]}' cannot be followed in a {encoding} database",
            "One value that cannot be converted to UTF-8 would stop the follower. Use integers or "
            "uuids.",
        )
    after = replace(
        kept,
        evict=tuple(dict.fromkeys(template.text for template in templates)),
        columns=tuple(column.name for column in table.columns if column.name in needed),
        filters=tuple(filters.values()),
        ignored=tuple(sorted(ignored)),
        source=request.source or (before.source if before else "outbox"),
    )
    moves = (
        found and before and before.source != after.source and _in_doubt(db, before, table, found)
    )
    if request.sweep and not after.evict:
        raise UsageError("--sweep needs keys to evict", "Give --evict 'user:{id}' or --evict-tag.")
    sweep = request.sweep or bool(moves)
    followed_before = before.evict if before else ()
    older = () if sweep else tuple(text for text in after.evict if text not in followed_before)
    return InstallPlan(
        table, before, after, found, request.event_trigger, sweep, bool(moves), older
    )


def _in_doubt(db: Connection, followed: Followed, table: Relation, found: Installation) -> bool:
    """Whether its source has missed changes, which no follower could tell after the move."""
    if table_health.source_problem(followed, table, found):
        return True
    if found.version_problem:  # what has no fingerprint yet cannot be vouched for
        return True
    taken = catalog.fingerprints(db)
    was = seen.read(db, taken).get(followed.id)
    if was is None or was.source != followed.source:
        return False
    present = taken[followed.id]
    source = fingerprint.of_its_source(was.fingerprint)
    return not was.whole or any(present.get(key) != fact for key, fact in source.items())


def _filter(
    typed: str, table: Relation, found: Installation | None, built: Callable[[str], Filter | None]
) -> KeptFilter:
    name, _, listed = typed.partition("=")
    name = FilterKeys(name.strip()).name
    names: Sequence[str] = [listed] if listed else ()
    if keeper := found.keeper_of(name) if found else None:
        if keeper[0].key != table.key:
            raise UsageError(
                f"the filter '{name}' already follows {keeper[0].label}", "Choose another name."
            )
        if not table_health.missing_columns(keeper[1].columns, table):
            names = names or keeper[1].columns
    elif not names and (live := built(name)):
        names = live.origin.columns
        if not live.origin.same_columns(Origin(table.database, table.label, names)):
            raise UsageError(
                f"the filter '{name}' was built from {live.origin}, not from {table.label} "
                f"in the database {table.database}",
                "Choose another name, or drop that filter first.",
            )
    columns = source.key_columns(table, names, f"--bloom {name}=COLUMN")
    source.kinds_of(columns)
    return KeptFilter(name, tuple(column.name for column in columns))


def find_followed(db: Connection, found: Installation | None, typed: str) -> Followed | None:
    """Also by the name of a table that is gone."""
    if found is None:
        return None
    if key := resolve(db, typed):
        return found.table(key)
    bare = typed.replace('"', "")
    named = [t for t in found.tables if {bare, bare.lower()} & {t.name, t.label}]
    return named[0] if len(named) == 1 else None


def require_table(db: Connection, found: Installation | None, typed: str) -> None:
    """Tells a typo from a table that is simply not followed."""
    if not resolve(db, typed):
        tables = found.tables if found else ()
        labels = [table.label if "." in typed else table.name for table in tables]
        raise UsageError(f"there is no table '{typed}'", did_you_mean(typed, labels))


def release(
    deployment: Deployment, found: Installation, filters: Sequence[KeptFilter], last: bool
) -> None:
    """End the leases of filters that are no longer followed. `last` also removes the marks."""
    for kept in filters:
        FilterStore(deployment, FilterKeys(kept.name)).step("disown", bytes.fromhex(kept.owner))
    if last:
        Evictor(deployment, found.installation).remove_marks()
