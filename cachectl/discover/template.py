"""The template of a matched group, the query for its rows, and whether a follower could use it."""

import re
from dataclasses import dataclass

from cachectl.config import StaleCheck
from cachectl.discover.catalog import TypedColumn
from cachectl.discover.matching import Match
from cachectl.discover.names import IdSpan
from cachectl.errors import CacheUsageError, UsageError
from cachectl.follow import keys as follow_keys
from cachectl.stale.keys import KeyPattern

# In a key's name, such a column retires the key as it changes. The old keys are not stale.
VERSION = re.compile(r"(?i)version|revision|(?<![a-z])rev(?![a-z])|updated|modified|changed")


@dataclass(frozen=True)
class FoundTemplate:
    text: str
    fields: tuple[tuple[IdSpan, TypedColumn], ...]  # in the order of the name
    has_star: bool  # for a part of the names that is no column


def template_of(match: Match) -> FoundTemplate:
    group, candidate = match.sampled.group, match.candidate
    columns: dict[IdSpan, TypedColumn | None] = dict(
        zip(candidate.spans, candidate.index.columns, strict=True)
    )
    for span in _other_spans(match):
        columns[span] = _column_in(span, match)
    texts = [piece.texts[0].replace("{", "{{").replace("}", "}}") for piece in group.pieces]
    fields = []
    for span in sorted(columns, key=lambda each: each.places.start):
        column = columns[span]
        for place in span.places:
            texts[place] = ""
        texts[span.places.start] = f"{{{column.name}}}" if column else "*"
        if column:
            fields.append((span, column))
    return FoundTemplate("".join(texts), tuple(fields), None in columns.values())


def _other_spans(match: Match) -> list[IdSpan]:
    """What varies outside the index's key. Words with only a dash between them are one."""
    group = match.sampled.group
    taken = {place for span in match.candidate.spans for place in span.places}
    runs: list[range] = []
    for place in sorted(group.open_places - taken):
        between = "".join(p.texts[0] for p in group.pieces[runs[-1].stop : place]) if runs else ":"
        if between in ("", "-"):
            runs[-1] = range(runs[-1].start, place + 1)
        else:
            runs.append(range(place, place + 1))
    return list(map(group.span, runs))


def _column_in(span: IdSpan, match: Match) -> TypedColumn | None:
    """As a tenant's id is in the names of its rows."""
    if len({sample.id_in(span) for sample in match.found}) < 2:
        return None
    fitting = [
        column
        for column in match.candidate.index.table.columns
        if follow_keys.can_spell(column)
        and not VERSION.search(column.name)
        and all(str(f.row[column.name]) == s.id_in(span) for s, f in match.found.items())
    ]
    return fitting[0] if len(fitting) == 1 else None


def check_of(match: Match, template: FoundTemplate) -> StaleCheck | None:
    """None if `stale` would not find the same ids in the names."""
    if template.has_star:
        return None
    try:
        pattern = KeyPattern(template.text)
    except UsageError:
        return None
    for sample in match.found:
        ids = [sample.id_in(span) for span, _ in template.fields]
        if pattern.ids(sample.name, escaped=bool(sample.stored.entry)) != ids:
            return None
    index = match.candidate.index
    quoted = {column.name: column.quoted for column in index.table.columns}
    selected = [
        quoted[column] if name == column else f"{quoted[column]} AS {_identifier(name)}"
        for name, column in match.selected.items()
    ]
    operands = {span: f"${number}" for number, (span, _) in enumerate(template.fields, 1)}
    terms = [index.where([operands[span] for span in match.candidate.spans])]
    for span, column in template.fields:
        if span not in match.candidate.spans:
            terms.append(f"{column.quoted} = {operands[span]}")
    query = f"SELECT {', '.join(selected)} FROM {index.table.label} WHERE {' AND '.join(terms)}"
    return StaleCheck(template.text, query)


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def follow_problem(match: Match, template: FoundTemplate) -> str | None:
    """Why `follow install` would refuse the template, or would not evict these very keys."""
    for _, column in template.fields:
        if not follow_keys.can_spell(column):
            return (
                f"'cachectl follow' cannot tell how {column.name} is written in key names, because "
                "of the column's type."
            )
    if any("*" in piece.texts[0] for piece in match.sampled.group.pieces if not piece.open):
        return "The key names contain a *, which 'cachectl follow' would treat as a wildcard."
    try:
        follow_keys.parse(template.text)
    except (UsageError, CacheUsageError) as error:
        return f"'cachectl follow' cannot use the template: {error}."
    if template.text != template.text.strip():
        return "The key names start or end with a space, which a template cannot express."
    alone = follow_keys.parse("key:{id}")  # so that a star in the template does not matter
    for span, column in template.fields:
        for sample, found in match.found.items():
            text = found.key_texts.get(column.name) or str(found.row[column.name])
            heads = alone.heads({"id": text}, {"id": follow_keys.kind_of(column)})
            if not {f"key:{span.texts[sample.place]}", f"key:{sample.id_in(span)}"} & set(heads):
                return (
                    f"'cachectl follow' would miss these keys: Postgres writes {column.name} "
                    "differently from the key names."
                )
    return None
