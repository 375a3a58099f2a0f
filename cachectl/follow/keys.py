"""Turns an --evict template and a row into the keys that may hold that row."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from cachectl.errors import UsageError
from cachectl.follow.state import Followed
from cachectl.keynames import globs
from cachectl.keynames.ids import KIND_OF_TYPE
from cachectl.keynames.templates import (
    BYTES_MARK,
    SPELLINGS_OF_KIND,
    TEXT_MARK,
    key_part,
    layout_of,
    needs_no_escape,
)
from cachectl.protocol.names import OWN_PREFIX, TAG_PREFIX, tag_key
from cachectl.servers.postgres_catalog import Column, Relation

Row = Mapping[str, str | None]  # as the trigger prints it; a column that is gone is left out
Kinds = Mapping[str, str]  # by column name

_KIND_OF_TYPE = KIND_OF_TYPE | {"boolean": "?", "date": "t", "enum": "t"}
_NULL = key_part(None)
_SEGMENT = "\0"  # stands for a * before the last column. No template or value can hold it
_LOOSE_STAR = re.compile(r"\*(?![!-)+-/:-@\[-`{-~])")  # with no separator after it


def kind_of(column: Column) -> str:
    return _KIND_OF_TYPE.get(column.type, "t")


def kinds_of(table: Relation) -> dict[str, str]:
    return {column.name: kind_of(column) for column in table.columns}


def followed_kinds(followed: Followed, table: Relation) -> dict[str, str]:
    return {name: kind for name, kind in kinds_of(table).items() if name in followed.columns}


def can_spell(column: Column) -> bool:
    return column.type in _KIND_OF_TYPE and column.deterministic


def _spellings(text: str | None, kind: str, separator: str) -> tuple[str, ...]:
    """As a program that just formats the value writes it, and as `cachectl.client` does."""
    if text is None:
        return (_NULL,)
    if kind == "i" and text.isdigit():
        return text, TEXT_MARK + text  # the second from a caller that passed "7"
    if kind == "?":
        truth = text == "t"
        return str(truth).lower(), str(truth), key_part(truth)
    if kind == "b":
        return text[2:], BYTES_MARK + text[2:]
    if kind == "t" and separator == ":" and needs_no_escape(text):
        return (text,)
    forms = [text]
    if kind == "c":
        forms.append(text.rstrip(" "))
    elif kind == "u":
        forms.append(text.replace("-", ""))
    for form in forms[:]:
        forms += key_part(form, separator), key_part(form, separator, mixed_types=True)
    return tuple(dict.fromkeys(forms))


@dataclass(frozen=True)
class Template:
    """`user:{id}:*` is the head `user:{id}:`, whose values stay text, and the glob `*`.

    A `*` inside the head is one segment: any text up to the separator that follows it.
    """

    text: str
    literals: tuple[str, ...]  # around the columns of the head
    columns: tuple[str, ...]
    separators: tuple[str, ...]
    glob: str  # empty, or from the first star on; only stars are special in it
    is_tag: bool = False  # then its heads are the names of tags

    def heads_of(self, rows: Sequence[Row], kinds: Kinds) -> tuple[list[str], bool]:
        """The `heads` of all the rows, and whether each row had every column."""
        if len(self.columns) != 1 or self.is_tag:
            each_rows = [self.heads(row, kinds) for row in rows]
            return [head for heads in each_rows for head in heads], all(each_rows)
        # The usual case, faster.
        (column,), (before, after), (separator,) = self.columns, self.literals, self.separators
        kind, values = kinds.get(column, "t"), [row[column] for row in rows if column in row]
        distinct, complete = set(values), len(values) == len(rows)
        if kind == "i":
            plain = {value for value in distinct if value and value.isdigit()}
            heads = [f"{before}{mark}{value}{after}" for value in plain for mark in ("", TEXT_MARK)]
        else:
            is_plain = needs_no_escape if (kind, separator) == ("t", ":") else lambda _: False
            plain = set(filter(is_plain, filter(None, distinct)))
            heads = [f"{before}{value}{after}" for value in plain]
        forms = (form for value in distinct - plain for form in _spellings(value, kind, separator))
        return heads + [f"{before}{form}{after}" for form in forms], complete

    def heads(self, row: Row, kinds: Kinds) -> list[str]:
        """The keys, or with a glob their beginnings. Empty if the row lacks a column."""
        heads = [self.literals[0]]
        for index, column in enumerate(self.columns):
            if column not in row:
                return []
            forms = _spellings(row[column], kinds.get(column, "t"), self.separators[index])
            if self.is_tag and row[column] is None:
                forms += ("None",)
            after = self.literals[index + 1]
            heads = [f"{head}{form}{after}" for head in heads for form in forms]
        return heads

    def _glob_regex(self) -> bytes:
        pieces = (globs.to_text(globs.quote(piece.encode())) for piece in self.glob.split("*"))
        return globs.to_regex("*".join(pieces))

    @cached_property
    def _has_segments(self) -> bool:
        return any(_SEGMENT in literal for literal in self.literals)

    @property
    def needs_a_walk(self) -> bool:
        """Whether a row's keys can only be found by a sweep."""
        return bool(self.glob) or self._has_segments

    def stored(self, head: str) -> str:
        """As a sweep keeps it in Postgres."""
        return json.dumps(head.split(_SEGMENT)) if self._has_segments else head

    def pieces(self, stored: str) -> list[bytes]:
        """Of a stored head: the texts around its segments."""
        return [
            piece.encode() for piece in (json.loads(stored) if self._has_segments else [stored])
        ]

    def start(self, stored: str | None) -> bytes:
        """What the keys of that head start with, or with None all its keys."""
        if stored is not None:
            return self.pieces(stored)[0]
        return (TAG_PREFIX if self.is_tag else self.literals[0].partition(_SEGMENT)[0]).encode()

    @property
    def match(self) -> bytes:
        """For SCAN: every one of its keys fits it, and others may."""
        texts = _SEGMENT.join(self.literals).split(_SEGMENT)
        return b"*".join(globs.quote(text.encode()) for text in texts) + b"*"

    def rows_matcher(self, stored_heads: Iterable[str]) -> Callable[[bytes], bool]:
        """Its time depends on how many lengths the heads have, and not on how many there are."""
        first = _Pieces()
        for stored in stored_heads:
            first.add(self.pieces(stored))
        rest = re.compile(self._glob_regex()).fullmatch
        ends = [found.encode() for found in re.findall(f"{_SEGMENT}(.)", "".join(self.literals))]

        def fits(key: bytes, at: int, pieces: _Pieces, place: int) -> bool:
            for size in pieces.sizes:
                if (later := pieces.later.get(key[at : at + size])) is None:
                    continue
                if place == len(ends):
                    found = bool(rest(key, at + size))
                else:
                    end = key.find(ends[place], at + size)
                    found = end >= 0 and fits(key, end, later, place + 1)
                if found:
                    return True
            return False

        return lambda key: fits(key, 0, first, 0)

    def any_row_matcher(
        self, kinds: Kinds, is_a_value: Callable[[bytes], bool] | None = None
    ) -> Callable[[bytes], object]:
        """`is_a_value` is asked about texts that hold a colon."""
        if self.is_tag:  # a record's key is a digest, so with a column any tag may be meant
            key = TAG_PREFIX if self.columns else tag_key(self.literals[0])
            return re.compile(re.escape(key.encode())).match
        start, *afters = (re.compile(_literal_regex(literal)) for literal in self.literals)
        # Text stops at a colon, unless the table is known to hold that value, or the sweep of
        # `user:{name}` would take `user:7:cart` too.
        values = [SPELLINGS_OF_KIND.get(kinds.get(column, "t")) for column in self.columns]

        def whole(text: bytes) -> Callable[[bytes], object]:
            pattern = start.pattern
            for value, after in zip(values, afters, strict=True):
                pattern += b"(?:%b|%b)%b" % (value or text, _NULL.encode(), after.pattern)
            return re.compile(pattern + self._glob_regex(), re.DOTALL).fullmatch

        plain, loose = whole(rb"[^:]*"), whole(rb".*")
        rest = re.compile(self._glob_regex()).fullmatch
        if is_a_value is None or all(values):
            return plain

        def fits(key: bytes, at: int, index: int) -> bool:
            if index == len(values):
                return bool(rest(key, at))
            value, after = values[index], afters[index]
            return any(
                fits(key, following.end(), index + 1)
                and (
                    re.fullmatch(b"%b|%b" % (value, _NULL.encode()), key[at:end])
                    if value
                    else b":" not in key[at:end] or is_a_value(key[at:end])
                )
                for end in range(at, len(key) + 1)
                if (following := after.match(key, end))
            )

        def fits_with_colons(key: bytes) -> bool:
            return bool(loose(key) and (begun := start.match(key)) and fits(key, begun.end(), 0))

        return lambda key: plain(key) or fits_with_colons(key)


@dataclass
class _Pieces:
    """Heads, as a tree of their pieces."""

    sizes: set[int] = field(default_factory=set)
    later: dict[bytes, "_Pieces"] = field(default_factory=dict)

    def add(self, pieces: Sequence[bytes]) -> None:
        first, *others = pieces
        self.sizes.add(len(first))
        if others:
            self.later.setdefault(first, _Pieces()).add(others)
        else:
            self.later[first] = self  # nothing follows, so any will do


def _literal_regex(literal: str) -> bytes:
    first, *others = (piece.encode() for piece in literal.split(_SEGMENT))
    segments = (b"[^%b]*%b" % (re.escape(piece[:1]), re.escape(piece)) for piece in others)
    return re.escape(first) + b"".join(segments)


def is_tag(text: str) -> bool:
    """A table's tags are kept among its templates, under this prefix."""
    return text.strip().startswith(TAG_PREFIX)


def by_kind(texts: Sequence[str]) -> tuple[list[str], list[str]]:
    """The templates of keys, and those of tags."""
    tags = [text.removeprefix(TAG_PREFIX) for text in texts if is_tag(text)]
    return [text for text in texts if not is_tag(text)], tags


@lru_cache(maxsize=1024)
def parse(text: str) -> Template:
    if is_tag(text):
        if text == TAG_PREFIX or not text.isprintable():
            raise UsageError("--evict-tag needs a tag, as in 'products' or 'shop:{shop_id}'")
        tag = layout_of(text.removeprefix(TAG_PREFIX))
        return Template(text, tag.literals, tag.fields, (":",) * len(tag.fields), "", True)
    if not text.strip() or not text.isprintable():
        raise UsageError("--evict needs a key template, as in 'user:{id}'")
    layout = layout_of(text)
    literals, columns = layout.literals, layout.fields
    separators = tuple(separator or ":" for separator in layout.separators)
    if any(map(_LOOSE_STAR.search, literals[:-1])):
        raise UsageError(
            f"in '{text}', a * before a column must be followed by a separator, to show where the "
            "* ends",
            "As in 'views/card:*/products/{id}'.",
        )
    if not any(character.isalnum() for character in "".join(literals)):
        raise UsageError(
            f"the template '{text}' has no fixed text, so it could match any key",
            "Give the whole key, as in 'user:{id}'.",
        )
    if text.encode().startswith(OWN_PREFIX):
        raise UsageError("keys that start with cachectl: are cachectl's own")
    last, star, rest = literals[-1].partition("*")
    if any(literal.startswith("*") for literal in literals[1:]):
        raise UsageError(
            f"'{text}' would also evict the keys of rows whose value starts with the same "
            "characters",
            "Put a separator before the *, as in 'user:{id}:*'.",
        )
    head = (*(literal.replace("*", _SEGMENT) for literal in literals[:-1]), last)
    return Template(text, head, columns, separators, star + rest)


def checked(typed: str, table: Relation) -> Template:
    """The template with each column's real name."""
    template = parse(typed.strip())
    names = [_evictable(table.column(name)).name for name in template.columns]
    literals = layout_of(template.text).literals
    quoted = [literal.replace("{", "{{").replace("}", "}}") for literal in literals]
    fields = [*(f"{{{name}}}" for name in names), ""]
    return parse("".join(map(str.__add__, quoted, fields)))


def _evictable(column: Column) -> Column:
    if not can_spell(column):
        what = f"of type {column.type}" if column.deterministic else "blind to case or accents"
        raise UsageError(
            f"the column '{column.name}' is {what}, so its spelling in a key cannot be known",
            "Add a STORED generated text column that spells it as your keys do, and name that one. "
            "Integer, text, varchar, char, uuid, bytea, boolean, date and enum columns work.",
        )
    return column
