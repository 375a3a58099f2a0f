"""Compares a group's values with one candidate's rows, and weighs the agreement against chance."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cachectl.discover.candidates import Candidate, likeness
from cachectl.discover.gists import rarity_bits
from cachectl.discover.samples import Sample, Sampled
from cachectl.stale.equality import folded, same
from cachectl.stale.judgement import Judgement
from cachectl.stale.rows import RowComparer, is_in_column

ENOUGH_BITS = 28  # one chance in 270 million, since thousands of columns may be tried
WHOLE = ""  # in place of a field's name: the value is one column
NO_RECORD = "(a value of another form)"
FIELD_NAME = re.compile(r"[@$_]*[A-Za-z][A-Za-z_-]{0,40}[0-9]{0,2}")  # as a programmer would choose
_FIRST_TRIES = 8
_FIELDS_OF_A_LONE_KEY = 2
_MOST_RENAMED = 50
_BITS_OF_A_LINK, _BITS_OF_A_MISSING_LINK = 2, 8
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Found:
    row: Row = field(repr=False)
    key_texts: Mapping[str, str | None] = field(
        repr=False
    )  # as Postgres prints its index's columns
    age: int | None  # in transactions, since it was last written


@dataclass(frozen=True, eq=False)
class Match:
    sampled: Sampled
    candidate: Candidate
    found: Mapping[Sample, Found]
    fields: Mapping[str, str]  # the column of each of the values' fields
    other_fields: Counter[str]  # how many values have each
    bits: float
    twin_column: str | None = None  # that holds the same as the one column of the values

    @cached_property
    def selected(self) -> dict[str, str]:
        """For a query whose rows the values can be compared with: each name's column."""
        if WHOLE in self.fields:
            return {self.fields[WHOLE]: self.fields[WHOLE]}
        names = {
            column if folded(column) == folded(name) else name: column
            for name, column in self.fields.items()
        }
        taken = set(map(folded, names))
        keys = (each.name for each in self.candidate.index.columns)
        return {name: name for name in keys if folded(name) not in taken} | names

    @cached_property
    def verdicts(self) -> dict[Sample, Judgement]:
        """What `stale` would say at its first look."""
        keys = [each.name for each in self.candidate.index.columns]
        comparer, verdicts = RowComparer(list(self.selected), keys, ()), {}
        for sample in self.sampled.samples:
            if self.candidate.ids(sample) is None:
                continue
            found = self.found.get(sample)
            rows = [[found.row[column] for column in self.selected.values()]] if found else []
            verdicts[sample] = comparer.judge(sample.stored, rows)
        return verdicts

    @cached_property
    def agreeing(self) -> list[Sample]:
        return [s for s, verdict in self.verdicts.items() if not (verdict.stale or verdict.unknown)]

    @property
    def differing(self) -> list[Sample]:
        return [sample for sample, verdict in self.verdicts.items() if verdict.stale]


@dataclass(frozen=True)
class _Pair:
    cached: Any
    found: Found
    sample: Sample


def match(
    sampled: Sampled, candidate: Candidate, found: Mapping[Sample, Found], ignored: Collection[str]
) -> Match:
    """As a record of the row's fields or as one of its columns, whichever the evidence favours."""
    pairs = [_Pair(s.content, found[s], s) for s in sampled.with_content if s in found]
    as_record = _as_record(sampled, candidate, found, pairs, ignored)
    if as_record.bits >= ENOUGH_BITS and not as_record.other_fields:
        return as_record
    keys = [column.name for column in candidate.index.columns]
    columns = [column.name for column in candidate.index.table.columns if column.name not in keys]
    pattern = sampled.group.family.pattern
    bits = {column: _bits(pairs, column, whole=True) for column in columns}
    ranked = sorted(columns, key=lambda column: (-bits[column], -likeness(pattern, column)))
    if not ranked or (bits[ranked[0]] < as_record.bits and bits[ranked[0]] < ENOUGH_BITS):
        return as_record
    best, twin = ranked[0], None
    if len(ranked) > 1 and bits[ranked[1]] == bits[best]:
        twin = ranked[1] if likeness(pattern, ranked[1]) == likeness(pattern, best) else None
    return Match(sampled, candidate, found, {WHOLE: best}, Counter(), bits[best], twin)


def _as_record(
    sampled: Sampled,
    candidate: Candidate,
    found: Mapping[Sample, Found],
    pairs: Sequence[_Pair],
    ignored: Collection[str],
) -> Match:
    table, keys = candidate.index.table, [column.name for column in candidate.index.columns]
    comparer = RowComparer([column.name for column in table.columns], keys, ())
    held: dict[str, list[_Pair]] = defaultdict(list)
    other = Counter[str]()
    for pair in pairs:
        if not isinstance(pair.cached, dict):
            other[NO_RECORD] += 1
            continue
        fields, around = comparer.opened(pair.cached, pair.found.row)
        other.update(around)
        for name, cached in fields.items():
            held[name].append(_Pair(cached, pair.found, pair.sample))
    skipped = set(map(folded, ignored))
    columns = {
        name: column.name
        for name, values in held.items()
        if (column := table.by_field.get(folded(name)) or table.by_field.get(f"{folded(name)}id"))
        and folded(name) not in skipped
        and _can_be_compared(values, column.name)
    }
    if any(_mostly_differs(held[n], c) for n, c in columns.items() if c in table.primary_key):
        return Match(sampled, candidate, found, {}, other, 0)  # it is some other row
    unnamed = [n for n in held if n not in columns and folded(n) not in {*table.by_field, *skipped}]
    for name in list(filter(FIELD_NAME.fullmatch, unnamed))[:_MOST_RENAMED]:
        if renamed := _renamed(held[name], [column.name for column in table.columns], keys):
            columns[name] = renamed
    other.update({name: len(values) for name, values in held.items() if name not in columns})
    telling = {column: held[name] for name, column in columns.items() if column not in keys}
    bits = [_bits(values, column) for column, values in telling.items()]
    if len(pairs) == 1 and sum(map(bool, bits)) < _FIELDS_OF_A_LONE_KEY:
        bits = []
    if candidate.index.is_whole_row and len(columns) == len(keys) and not other:
        # The only evidence is that each link is there.
        missing = len(sampled.with_content) - len(pairs)
        bits = [_BITS_OF_A_LINK * len(pairs) - _BITS_OF_A_MISSING_LINK * missing]
    return Match(sampled, candidate, found, columns, other, sum(bits))


def _answers(pairs: Iterable[_Pair], column: str) -> list[bool | None]:
    return [same(pair.cached, pair.found.row[column]) for pair in pairs]


def _can_be_compared(pairs: Sequence[_Pair], column: str) -> bool:
    """A field that only shares a column's name is not explained by it."""
    answers = _answers((pair for pair in pairs if pair.cached), column)
    return answers.count(None) <= len(answers) / 2


def _mostly_differs(pairs: Sequence[_Pair], column: str) -> bool:
    return _answers(pairs, column).count(False) > len(pairs) / 2


def _renamed(pairs: Sequence[_Pair], columns: Sequence[str], keys: Sequence[str]) -> str | None:
    """The column that a field of another name holds, such as `title` for `name`."""
    for key in keys:
        if len(pairs) > 1 and all(_answers(pairs, key)):
            return key
    bits = {column: _bits(pairs, column) for column in columns if column not in keys}
    best = max(bits.values(), default=0)
    fitting = [column for column in bits if bits[column] == best >= ENOUGH_BITS]
    # Only if it nearly always does: a draft's `new_title` often equals the title.
    if len(fitting) == 1 and _answers(pairs, fitting[0]).count(True) >= 0.9 * len(pairs):
        return fitting[0]
    return None


def _bits(pairs: Sequence[_Pair], column: str, *, whole: bool = False) -> float:
    """How much likelier the agreement is if the values come from this column, than by chance.

    A value that many of the rows have agrees by chance, and counts for little.
    """

    def agrees(pair: _Pair) -> bool:
        stored = pair.found.row[column]
        if not whole:
            return bool(same(pair.cached, stored))
        return is_in_column(pair.sample.reading, stored) or bool(same(pair.cached, stored))

    # An id is in many columns of its row, and NULL in many rows.
    pairs = [
        pair
        for pair in pairs
        if (pair.cached is not None or pair.found.row[column] is not None)
        and str(pair.found.row[column]) not in pair.found.key_texts.values()
    ]
    if not any(map(agrees, pairs[:_FIRST_TRIES])):
        return 0
    texts = [repr(pair.found.row[column]) for pair in pairs]
    counts, answers = Counter(texts), list(map(agrees, pairs))
    if len(pairs) > 1 and len({text for text, ok in zip(texts, answers, strict=True) if ok}) < 2:
        return 0
    chances = [
        min(1 / len(pairs), 2 ** -rarity_bits(pair.found.row[column]))
        if counts[text] == 1
        else counts[text] / len(pairs)
        for pair, text in zip(pairs, texts, strict=True)
    ]
    share, usual = sum(answers) / len(pairs), sum(chances) / len(pairs)
    if share <= usual:
        return 0
    ratios = (
        share / chance if ok else (1 - share) / (1 - usual)
        for ok, chance in zip(answers, chances, strict=True)
    )
    return max(sum(map(math.log2, ratios)), 0)
