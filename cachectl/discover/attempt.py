"""One attempt to map each of some groups: read, screen, compare, and conclude."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from cachectl.discover import doubts
from cachectl.discover.candidates import Candidate, candidates_for
from cachectl.discover.catalog import INTEGER, Catalog
from cachectl.discover.lookups import IndexLookup, RowFinder, bounded
from cachectl.discover.matching import ENOUGH_BITS, Found, Match, match
from cachectl.discover.names import KeyGroup
from cachectl.discover.result import Mapped, Outcome, Unmapped
from cachectl.discover.samples import Sampled, read_samples
from cachectl.discover.screening import Screened, screen
from cachectl.discover.template import check_of, follow_problem, template_of
from cachectl.stale.equality import folded
from cachectl.stale.stored import DENIED, ValueReader
from cachectl.units import plural

_MOST_BYTES_HELD = 16 << 20
_DIGEST = re.compile(r"(?:%h)?[0-9a-f]{16,}|(?=.*[A-Z])(?=.*[a-z])[\w+/=-]{20,}")


class Attempts:
    def __init__(
        self, reader: ValueReader, rows: RowFinder, catalog: Catalog, ignored: Collection[str]
    ) -> None:
        self._reader, self._rows, self._catalog, self._ignored = reader, rows, catalog, ignored

    def outcomes(
        self, groups: Sequence[KeyGroup], step: Callable[[], None]
    ) -> dict[KeyGroup, Outcome]:
        """`step` is called as each group's values are read."""
        outcomes: dict[KeyGroup, Outcome] = {}
        held: list[Sampled] = []
        for group in groups:
            step()
            if unmapped := _by_names_alone(group):
                outcomes[group] = unmapped
            elif not (sampled := read_samples(self._reader, group)).with_content:
                unmapped = _unmapped(group, _why_no_content(sampled))
                outcomes[group] = replace(unmapped, is_unread=DENIED in sampled.problems)
            else:
                held.append(sampled)
            if sum(each.size_bytes for each in held) > _MOST_BYTES_HELD:
                outcomes |= self._looked_up(held)
                held = []
        return outcomes | dict(self._looked_up(held))

    def _looked_up(self, held: Sequence[Sampled]) -> Iterator[tuple[KeyGroup, Outcome]]:
        candidates = {each: candidates_for(each, self._catalog.indexes) for each in held}
        screened = screen(self._rows, candidates)
        lookups = {
            _lookup(sampled, candidate): (sampled, candidate)
            for sampled in held
            for candidate in screened[sampled].finalists
        }
        matches: dict[Sampled, list[Match]] = {each: [] for each in held}
        for lookup, rows in self._rows.fetch(list(lookups)):
            sampled, candidate = lookups[lookup]
            found = {
                sample: _found(candidate, rows[ids])
                for sample in sampled.samples
                if (ids := candidate.ids(sample)) and ids in rows
            }
            matches[sampled].append(match(sampled, candidate, found, self._ignored))
        for sampled in held:
            if strong := [each for each in matches[sampled] if each.bits >= ENOUGH_BITS]:
                yield sampled.group, _chosen(strong)
            else:
                why = self._why_not(
                    sampled, candidates[sampled], screened[sampled], matches[sampled]
                )
                yield sampled.group, _unmapped(sampled.group, why)

    def _why_not(
        self,
        sampled: Sampled,
        candidates: Sequence[Candidate],
        screened: Screened,
        matches: Sequence[Match],
    ) -> str:
        group, contents = sampled.group, [each.content for each in sampled.with_content]
        if any(each.fields and len(each.agreeing) > len(contents) / 2 for each in matches):
            why = "its values are too few or too alike to tell a match from chance"
        elif not screened.has_rows and _has_digest(group):
            why = "its names hold a hash or a token, which no unique index has"
        elif all(isinstance(each, list) for each in contents):
            why = "its values are lists, and no one row holds them"
        elif not candidates:
            why = "no unique index could hold the ids in its names"
        elif not screened.has_rows:
            why = "no table has a row for its ids"
        else:
            why = "rows with its ids exist, but hold other values"
        if screened.untried:
            why += f"; {screened.untried:,} less likely ways to look up its ids were not tried"
        failed = {c.index.table for c in candidates if c.index in self._rows.failures}
        if unseen := len(failed | set(self._catalog.left_out)):
            why += f"; {plural(unseen, 'table')} could not be searched"
        return why


def _unmapped(group: KeyGroup, reason: str) -> Unmapped:
    family = group.family
    if family.role.marked:
        reason = f"it may be state, since {family.evidence}; and {reason}"
    return Unmapped(family.pattern, reason, group.names, family.role.marked)


def _by_names_alone(group: KeyGroup) -> Unmapped | None:
    family = group.family
    # `conference:sessions:7` may hold a row. What a token opens is not looked at.
    numbered = (all(map(INTEGER.fullmatch, span.texts)) for span in group.spans)
    if not family.may_be_cache or (family.role.marked and not any(numbered)):
        reason = f"it is {family.kind}, so its values were not read: {family.evidence}"
        return Unmapped(
            family.pattern, reason, group.names, True, is_declared=family.basis == "config"
        )
    if not group.cut_names:
        return _unmapped(group, "its names are not text")
    if not group.open_places:
        return _unmapped(group, "its name holds no id")
    return None


def _has_digest(group: KeyGroup) -> bool:
    return any(all(map(_DIGEST.fullmatch, span.texts)) for span in group.spans)


def _why_no_content(sampled: Sampled) -> str:
    if sampled.problems:
        return f"its values cannot be compared with a row: {sampled.problems.most_common(1)[0][0]}"
    return "its values are all empty or null" if sampled.samples else "its keys have gone"


def _lookup(sampled: Sampled, candidate: Candidate) -> IndexLookup:
    index, table = candidate.index, candidate.index.table
    fields = {
        folded(name) for s in sampled.samples if isinstance(s.content, dict) for name in s.content
    }
    named = {table.by_field[name].name for name in fields.intersection(table.by_field)}
    selected = [bounded(column, named) for column in table.columns]
    selected += [f"{column.quoted}::text" for column in index.columns]
    selected.append("age(xmin)" if table.readable else "NULL")  # a grant on columns leaves it out
    ids = dict.fromkeys(filter(None, map(candidate.ids, sampled.samples)))
    return IndexLookup(index, selected, list(ids))


def _found(candidate: Candidate, values: Sequence[object]) -> Found:
    columns, keys = candidate.index.table.columns, candidate.index.columns
    *values, age = values
    row = {column.name: value for column, value in zip(columns, values, strict=False)}
    texts = {key.name: str(text) for key, text in zip(keys, values[len(columns) :], strict=True)}
    return Found(row, texts, age if isinstance(age, int) else None)


def _chosen(matches: Sequence[Match]) -> Outcome:
    """Content decides. Names only break a tie, and a question goes with that."""
    most_bits = max(each.bits for each in matches)
    close = sorted((each for each in matches if each.bits >= most_bits / 2), key=_fit_in_its_table)
    by_table = {each.candidate.index.table: each for each in close}
    best, *others = sorted(by_table.values(), key=_fit, reverse=True)
    twins = []
    for other in others:
        explains_less = len(other.other_fields) > len(best.other_fields)
        if explains_less or len(other.agreeing) < len(best.agreeing) / 2:
            continue
        labels = [each.candidate.index.table.label for each in (best, other)]
        lead = best.candidate.likeness - other.candidate.likeness
        is_tie = len(other.agreeing) >= len(best.agreeing) and other.bits >= 0.9 * best.bits
        # A backup from the time of caching matches better than the table that has moved on.
        if lead < 0 or (is_tie and lead == 0):
            both = " and ".join(sorted(labels))
            return _unmapped(best.sampled.group, f"{both} both hold its values")
        if is_tie:
            twins.append(labels[1])
    return _mapped(best, twins)


def _fit(each: Match) -> tuple[float, ...]:
    return -len(each.other_fields), len(each.agreeing), each.candidate.likeness, each.bits


def _fit_in_its_table(each: Match) -> tuple[float, ...]:
    """In `sku:AB-7` the 7 may be the row's id too, but the column that has all of it is the key."""
    candidate = each.candidate
    width = sum(len(span.places) for span in candidate.spans)
    simplicity = -candidate.unexplained, -len(candidate.spans), width, candidate.index.primary
    return -len(each.other_fields), len(each.agreeing), *simplicity


def _mapped(best: Match, twins: list[str]) -> Mapped:
    sampled, table, template = best.sampled, best.candidate.index.table, template_of(best)
    formats = Counter(each.reading.format for each in sampled.with_content)
    return Mapped(
        pattern=sampled.group.family.pattern,
        template=template.text,
        index=best.candidate.index,
        columns=[each.name for each in table.columns if each.name in best.fields.values()],
        fields=list(best.fields),
        other_fields=doubts.other_fields(best),
        format=formats.most_common(1)[0][0],
        sampled=len(sampled.samples) + sampled.problems.total(),
        matched=len(best.agreeing),
        names=sampled.group.names,
        check=check_of(best, template),
        doubts=[*doubts.doubts_of_state(best, template), *doubts.doubts_of_source(best, twins)],
        follow_problem=follow_problem(best, template),
        known_cache=doubts.is_known_cache(best),
        has_star=template.has_star,
        tagged=any(each.stored.entry and each.stored.entry.tags for each in sampled.samples),
    )
