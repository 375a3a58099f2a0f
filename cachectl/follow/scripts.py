"""Writes the SQL that starts and stops following a table.

Each script is one statement, so it is all or nothing whether or not a tool wraps it in a
transaction.
"""

import itertools
from collections.abc import Iterable, Sequence

import msgspec
from psycopg import sql

from cachectl.follow import catalog, colon_values, keys, state
from cachectl.follow.install import InstallPlan
from cachectl.follow.seen import Seen
from cachectl.follow.state import Followed
from cachectl.servers.postgres import statements

_SQL = {name: sql.SQL(text) for name, text in statements("cachectl.follow", "install.sql").items()}
# Not CREATE or DROP TABLE: they hide nothing, and programs with temporary tables run them all day.
_NOTED_COMMANDS = (
    *("ALTER TABLE", "ALTER TYPE", "ALTER SCHEMA", "DROP INDEX"),
    *("CREATE POLICY", "ALTER POLICY", "DROP POLICY"),
)


def _array(texts: Sequence[str]) -> sql.Composed:
    return sql.SQL("ARRAY[{}]::text[]").format(sql.SQL(", ").join(map(sql.Literal, texts)))


def _lines(steps: Iterable[sql.Composable], indent: str = "  ") -> sql.Composed:
    return sql.Composed([sql.SQL(indent) + step + sql.SQL("\n") for step in steps])


def _common(followed: Followed, lock_timeout_s: float) -> dict[str, object]:
    return {
        "id": followed.id,
        "function": sql.SQL(f"cachectl.capture_{followed.id}"),
        "mend": sql.SQL(f"cachectl.mend_{followed.id}"),
        "no_event_trigger": _SQL["no_event_trigger"],
        "slot": _SQL["slot"],
        "unpublish_others": _SQL["unpublish_others"],
        "lock": state.LOCK,
        "lock_timeout": f"{max(round(lock_timeout_s * 1000), 1)}ms",
    }


def install_script(plan: InstallPlan, lock_timeout_s: float) -> str:
    followed, table = plan.after, plan.table
    # A name or a template could hold the tag, and so end the quote.
    taken = repr(followed)
    tags = (f"cachectl{number or ''}" for number in itertools.count())
    tag = next(tag for tag in tags if f"${tag}$" not in taken and f"${tag}_body$" not in taken)
    names = _common(followed, lock_timeout_s) | {
        "table": table.identifier,
        "label": table.label,
        "is_published": _SQL["is_published"].format(label=table.label),
        "columns": _array(followed.columns),
        "evict": _array(followed.evict),
        "inner_quote": sql.SQL(f"${tag}_body$"),
        "row_trigger": sql.SQL(followed.row_trigger),
        "truncate_trigger": sql.SQL(followed.truncate_trigger),
        "let_go": _SQL["let_go"].format(unwritable=_SQL["unwritable"]),
    }
    if followed.source == "wal":
        source_steps = _SQL["publish"].format(**names)
        mending = _SQL["mend_publication"].format(**names, unwritable=_SQL["unwritable"])
    else:
        source_steps = _triggers(followed, names)
        mending = _SQL["attach_triggers"].format(**names, lagging=sql.SQL("= 'O'"))
    last_steps = [
        *(
            _SQL["filter"].format(name=each.name, id=followed.id, columns=_array(each.columns))
            for each in followed.filters
        ),
        _SQL["mend"].format(**names, steps=mending),
        _event_trigger(names) if plan.event_trigger else _SQL["no_event_trigger"],
        _first_look(plan),
    ]
    if plan.sweep:
        last_steps.append(_SQL["sweep"].format(**names))
    if plan.older:
        last_steps.append(_SQL["unswept"].format(**names))
    script = _SQL["install"].format(
        **names,
        quote=sql.SQL(f"${tag}$"),
        version=state.VERSION,
        schema=followed.schema,
        name=followed.name,
        source=followed.source,
        find_colons=_lines(_find_colons(plan)),
        source_steps=source_steps,
        ignored=_array(followed.ignored),
        filter_names=_array([each.name for each in followed.filters]),
        last_steps=_lines(last_steps),
    )
    return script.as_string()


def _triggers(followed: Followed, names: dict[str, object]) -> sql.Composed:
    def fields(record: str) -> sql.Composed:
        return sql.SQL(",").join(
            sql.SQL("\n            ")
            + _SQL["field"].format(name=name, value=sql.SQL(record) + sql.Identifier(name))
            for name in followed.columns
        )

    assignments = sql.SQL(" ").join(
        sql.SQL("rest.{0} := OLD.{0};").format(sql.Identifier(name)) for name in followed.ignored
    )
    skip = [_SQL["skip"].format(assignments=assignments)] if followed.ignored else []
    return _SQL["triggers"].format(
        **names,
        attach_triggers=_SQL["attach_triggers"].format(**names, lagging=sql.SQL("<> 'A'")),
        old_fields=fields("OLD."),
        new_fields=fields("NEW."),
        wanted=sql.SQL("") if followed.evict else _SQL["only_changed_keys"] + sql.SQL(" "),
        skip=_lines(skip, "    "),
    )


def _event_trigger(names: dict[str, object]) -> sql.Composed:
    return _SQL["event_trigger"].format(
        **names,
        fingerprints=catalog.FINGERPRINTS_IN_A_TRANSACTION,
        tags=sql.SQL(", ").join(map(sql.Literal, _NOTED_COMMANDS)),
    )


def _first_look(plan: InstallPlan) -> sql.Composed:
    seen = Seen(source=plan.after.source, kinds=keys.followed_kinds(plan.after, plan.table))
    return _SQL["first_look"].format(
        id=plan.after.id,
        seen=msgspec.json.encode(seen).decode(),
        history=catalog.HISTORY,
        fingerprints=catalog.FINGERPRINTS,
    )


def unwritable_query() -> sql.SQL:
    """The tables in this role's publication whose UPDATE and DELETE Postgres refuses."""
    return _SQL["unwritable"]


def _find_colons(plan: InstallPlan) -> list[sql.Composed]:
    query = colon_values.finding(plan.after, keys.kinds_of(plan.table))
    return [_SQL["find_colons"].format(query=query)] if query else []


def uninstall_script(followed: Followed, lock_timeout_s: float) -> str:
    names = _common(followed, lock_timeout_s)
    return _SQL["uninstall"].format(**names, uses_wal=_SQL["uses_wal"].format()).as_string()
