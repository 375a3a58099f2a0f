"""Writes the SQL that starts and stops following a table.

Each script is one statement, so it is all or nothing whether or not a tool wraps it in a
transaction.
"""

import itertools
from collections.abc import Iterable, Sequence

from psycopg import sql

from cachectl.follow import colon_values, keys, state
from cachectl.follow.install import InstallPlan
from cachectl.follow.state import Followed
from cachectl.servers.postgres import statements

_SQL = {name: sql.SQL(text) for name, text in statements("cachectl.follow", "install.sql").items()}


def _array(texts: Sequence[str]) -> sql.Composed:
    return sql.SQL("ARRAY[{}]::text[]").format(sql.SQL(", ").join(map(sql.Literal, texts)))


def _lines(steps: Iterable[sql.Composable], indent: str = "  ") -> sql.Composed:
    return sql.Composed([sql.SQL(indent) + step + sql.SQL("\n") for step in steps])


def _common(followed: Followed, lock_timeout_s: float) -> dict[str, object]:
    return {
        "id": followed.id,
        "function": sql.SQL(f"cachectl.capture_{followed.id}"),
        "slot": _SQL["slot"],
        "unpublish_others": _SQL["unpublish_others"],
        "lock": state.LOCK,
        "lock_timeout": f"{max(round(lock_timeout_s * 1000), 1)}ms",
    }


def install_script(plan: InstallPlan, lock_timeout_s: float) -> str:
    followed, table = plan.after, plan.table
    # A name or a template could hold the tag, and so end the quote.
    taken = repr((followed, table.columns[:1]))
    tags = (f"cachectl{number or ''}" for number in itertools.count())
    tag = next(tag for tag in tags if f"${tag}$" not in taken and f"${tag}_body$" not in taken)
    names = _common(followed, lock_timeout_s) | {
        "table": table.identifier,
        "label": table.label,
        "is_published": _SQL["is_published"].format(label=table.label),
        "columns": _array(followed.columns),
        "evict": _array(followed.evict),
    }
    if followed.source == "wal":
        source_steps = _SQL["publish"].format(**names, any_column=table.columns[0].name)
    else:
        source_steps = _triggers(followed, names, tag)
    last_steps = [
        _SQL["filter"].format(name=each.name, id=followed.id, columns=_array(each.columns))
        for each in followed.filters
    ]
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
        last_steps=_lines([*last_steps, *[_SQL["sweep"].format(**names)] * plan.sweep]),
    )
    return script.as_string()


def _triggers(followed: Followed, names: dict[str, object], tag: str) -> sql.Composed:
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
        inner_quote=sql.SQL(f"${tag}_body$"),
        row_trigger=sql.SQL(followed.row_trigger),
        truncate_trigger=sql.SQL(followed.truncate_trigger),
        old_fields=fields("OLD."),
        new_fields=fields("NEW."),
        wanted=sql.SQL("") if followed.evict else _SQL["only_changed_keys"] + sql.SQL(" "),
        skip=_lines(skip, "    "),
    )


def _find_colons(plan: InstallPlan) -> list[sql.Composed]:
    query = colon_values.finding(plan.after, keys.kinds_of(plan.table))
    return [_SQL["find_colons"].format(query=query)] if query else []


def uninstall_script(followed: Followed, lock_timeout_s: float) -> str:
    names = _common(followed, lock_timeout_s)
    return _SQL["uninstall"].format(**names, uses_wal=_SQL["uses_wal"].format()).as_string()
