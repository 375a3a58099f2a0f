"""Reasons not to take a matched group for a plain copy of its rows, which may be deleted.

A basket, a draft or a buffer of writes can have a row's id and fields. Deleting one loses data.
"""

import math
import re
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from cachectl.discover.candidates import likeness
from cachectl.discover.matching import FIELD_NAME, NO_RECORD, WHOLE, Match
from cachectl.discover.result import Doubt
from cachectl.discover.samples import Sample
from cachectl.discover.template import VERSION, FoundTemplate
from cachectl.stale.equality import is_later

HIDDEN = "<hidden>"
_KEYS_TO_SHOW_A_FIELD, _MOST_NAMED = 3, 5
_STATE_WORD = re.compile(
    "(?i)(?<![a-z])(?:cart|basket|draft|autosave|unsaved|pending|dirty|buffer|write.?(?:behind|back))"
)


def other_fields(match: Match) -> list[str]:
    """A field's name can be data, as in a hash of products. Those of a schema are in many keys."""
    least = min(_KEYS_TO_SHOW_A_FIELD, len(match.found))
    shown = {
        name if count >= least and (FIELD_NAME.fullmatch(name) or name == NO_RECORD) else HIDDEN
        for name, count in match.other_fields.items()
    }
    return sorted(shown, key=lambda name: (name == HIDDEN, name))


def is_known_cache(match: Match) -> bool:
    family = match.sampled.group.family
    is_declared = family.basis == "config" and family.kind == "cache"
    return is_declared or all(sample.stored.entry for sample in match.sampled.samples)


def is_newer(differences: Mapping[str, tuple[Any, Any]]) -> bool | None:
    """Whether a value was written after its row. None if it does not show."""
    later = {name: is_later(*pair) for name, pair in differences.items()}
    clocks = {later[name] for name in later if VERSION.search(name)} - {None}
    if clocks:
        return True in clocks
    is_a_time = (not isinstance(differences[name][1], int) for name in later if later[name])
    return any(is_a_time) or None


def doubts_of_state(match: Match, template: FoundTemplate) -> Iterator[Doubt]:
    if is_known_cache(match):
        return
    family = match.sampled.group.family
    word = _STATE_WORD.search(family.pattern)
    if family.role.marked:
        yield Doubt(f"These keys may be state, not cache: {family.evidence}.")
    elif word and not likeness(match.candidate.index.table.label, word[0]):
        yield Doubt(f"These keys may be state, not cache: their name has the word '{word[0]}'.")
    yield from _doubts_of_differences(match)
    if template.has_star:
        yield Doubt(
            "Part of each key's name, such as a version or a user, is not a column of the row."
        )
    if fields := other_fields(match):
        yield Doubt(
            f"The cached values also hold {_listed(fields)}, which cannot be traced to the row.",
            comparable=True,
        )


def _doubts_of_differences(match: Match) -> Iterator[Doubt]:
    differing, verdicts = match.differing, match.verdicts
    newer = {sample: is_newer(verdicts[sample].differences) for sample in differing}
    of_all = f"of {len(verdicts)} values"
    if count := list(newer.values()).count(True):
        yield Doubt(f"{count} {of_all} are newer than their rows, as unsaved writes would be.")
        return
    unexplained = [s for s in differing if newer[s] is None and not _row_changed_lately(match, s)]
    names = dict.fromkeys(name for each in differing for name in verdicts[each].differences)
    where = f" in {_listed(list(names))}" if names else ""
    differ = f"{len(differing)} {of_all} differ from their rows{where}"
    if len(unexplained) <= len(differing) / 4:
        # Rows that were written lately are also those that people have drafts of.
        if list(newer.values()).count(None) > max(2 * len(match.agreeing), len(differing) / 4):
            yield Doubt(f"{differ}. That is more than a cache would usually have.", comparable=True)
    elif len(differing) >= len(match.agreeing):
        yield Doubt(
            f"{differ}. They may be stale, or converted, or changes that are not saved yet."
        )
    elif all(_counts_ahead(verdicts[sample].differences) for sample in differing):
        yield Doubt(f"{differ}, and are all higher, as unsaved counts would be.", comparable=True)
    elif any(sample.stored.life_s == math.inf for sample in unexplained):
        yield Doubt(
            f"{differ} and never expire. Nothing shows whether the value or the row is newer.",
            comparable=True,
        )


def _row_changed_lately(match: Match, sample: Sample) -> bool:
    """A copy goes stale when its row is written. A row whose write is still buffered is old."""
    ages = [match.found[each].age for each in match.agreeing if each in match.found]
    found, known = match.found.get(sample), [age for age in ages if age is not None]
    if not found or found.age is None or len(known) < 3:
        return False
    return found.age < statistics.median(known)


def _counts_ahead(differences: Mapping[str, tuple[Any, Any]]) -> bool:
    return bool(differences) and all(is_later(*pair) for pair in differences.values())


def doubts_of_source(match: Match, twins: list[str]) -> Iterator[Doubt]:
    question = "Do the cached values come from this table and column?"
    if twins:
        yield Doubt(f"The same values are also in {_listed(twins)}.", question, comparable=True)
    if match.twin_column:
        yield Doubt(
            f"{match.fields[WHOLE]} and {match.twin_column} hold the same values.", question
        )


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
