"""The ways in which a group's names could hold the key of a unique index, likeliest first."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from cachectl.discover.catalog import INTEGER_TYPES, Index, ListedTable, TypedColumn
from cachectl.discover.names import IdSpan
from cachectl.discover.samples import Sample, Sampled
from cachectl.stale.equality import folded, same

Ids = tuple[str, ...]
_MOST_WAYS_OF_AN_INDEX, _MOST_TRIED = 8, 2000
_SAMPLES_TO_RULE_OUT = 4
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")


@dataclass(frozen=True, eq=False)
class Candidate:
    index: Index
    spans: tuple[IdSpan, ...]  # for each of its columns
    unexplained: int  # pieces of the names that vary, and are in no span
    likeness: float  # of the names to the table's

    def ids(self, sample: Sample) -> Ids | None:
        ids = tuple(sample.id_in(span) for span in self.spans)
        fits = all(map(TypedColumn.can_hold, self.index.columns, ids))
        return ids if fits else None


@lru_cache(maxsize=16384)
def _stems(name: str) -> frozenset[str]:
    """The same for a word and its plural."""
    return frozenset(re.sub("(?:ie|e|y)?s?$", "", word.lower()) for word in _WORDS.findall(name))


def likeness(pattern: str, name: str) -> float:
    """The share of the words of a table's or a column's name that a pattern has."""
    stems = _stems(name)
    return len(stems & _stems(pattern)) / max(len(stems), 1)


def candidates_for(sampled: Sampled, indexes: Sequence[Index]) -> list[Candidate]:
    group, found = sampled.group, []
    shared = _shared_fields(sampled, indexes)
    fitting = _FittingSpans(sampled)

    @cache  # most tables have an index that is alike
    def ways(columns: tuple[TypedColumn, ...]) -> list[tuple[tuple[IdSpan, ...], int]]:
        all_ways = _ways([fitting[column] for column in columns], sampled)
        return sorted(all_ways, key=lambda way: way[1])[:_MOST_WAYS_OF_AN_INDEX]

    for index in indexes:
        for spans, unexplained in ways(index.columns) if index.table in shared else ():
            alike = likeness(group.family.pattern, index.table.label)
            found.append(Candidate(index, spans, unexplained, alike))
    return sorted(
        found,
        key=lambda c: (-c.likeness, c.unexplained, -shared[c.index.table], not c.index.primary),
    )


def _ways(
    choices: list[list[IdSpan]], sampled: Sampled
) -> Iterator[tuple[tuple[IdSpan, ...], int]]:
    open_places = sampled.group.open_places
    for spans in itertools.islice(itertools.product(*choices), _MOST_TRIED):
        places = [place for span in spans for place in span.places]
        if len(set(places)) == len(places) and open_places.intersection(places):
            yield spans, len(open_places.difference(places))


def _shared_fields(sampled: Sampled, indexes: Sequence[Index]) -> dict[ListedTable, int]:
    """The tables worth a look, and how many of the values' fields each has a column for.

    If one has most of them, a table with under half as many is not what the values were made from.
    """
    fields = set[str]()
    for sample in sampled.with_content:
        if isinstance(sample.content, dict):
            fields.update(map(folded, sample.content))
    tables = dict.fromkeys(index.table for index in indexes)
    shared = {table: len(fields.intersection(table.by_field)) for table in tables}
    most = max(shared.values(), default=0)
    if most < 4 or most < 0.75 * len(fields):
        return shared
    return {table: count for table, count in shared.items() if count >= most / 2}


class _FittingSpans(dict[TypedColumn, list[IdSpan]]):
    """By column, the spans that could be its value. Many tables have a column that is alike."""

    def __init__(self, sampled: Sampled) -> None:
        self._sampled, self._samples = sampled, sampled.with_content
        self._by_type: dict[tuple[str, tuple[str, ...]], list[IdSpan]] = {}
        self._held = [
            {folded(name): value for name, value in sample.content.items()}
            for sample in self._samples[:_SAMPLES_TO_RULE_OUT]
            if isinstance(sample.content, dict)
        ]

    def __missing__(self, column: TypedColumn) -> list[IdSpan]:
        # The id of a login or a token must not reach the log of Postgres.
        family = self._sampled.group.family
        if family.role.marked and column.type not in INTEGER_TYPES:
            return self.setdefault(column, [])
        kind = column.type, column.labels
        if kind not in self._by_type:
            self._by_type[kind] = [s for s in self._sampled.group.spans if self._holds(column, s)]
        spans = [span for span in self._by_type[kind] if not self._is_ruled_out(column, span)]
        return self.setdefault(column, spans)

    def _holds(self, column: TypedColumn, span: IdSpan) -> bool:
        answers = Counter(column.can_hold(sample.id_in(span)) for sample in self._samples)
        return answers[True] > answers[False]

    def _is_ruled_out(self, column: TypedColumn, span: IdSpan) -> bool:
        """Whether the values hold this column, and it is something else."""
        name = folded(column.name)
        if len(self._held) < min(len(self._samples), _SAMPLES_TO_RULE_OUT):
            return False
        for sample, fields in zip(self._samples, self._held, strict=False):
            held, id_ = fields.get(name), sample.id_in(span)
            if not isinstance(held, str | int) or str(held).lower() == id_.lower():
                return False
            if same(id_, held) or same(held, id_):
                return False
        return True
