"""Picks the few candidates that are worth a proper comparison, with one query for each index."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cachectl.discover.candidates import Candidate, Ids
from cachectl.discover.catalog import Index
from cachectl.discover.gists import SEPARATOR, rarity_bits, row_gists, value_gists
from cachectl.discover.lookups import MOST_IDS, Lookup, Rows
from cachectl.discover.samples import Sample, Sampled

MOST_IDS_OF_A_GROUP = 4000
# A record that is stale still has most of its row's fields. A single value has nothing.
_PROBES_OF_RECORDS, _PROBES_OF_VALUES = 2, 4
_MOST_PROBES, _CHEAP_IDS = 8, 800
_BY_CONTENT, _BY_NAME = 4, 2
MOST_FINALISTS = _BY_CONTENT + _BY_NAME


@dataclass(frozen=True)
class Screened:
    finalists: list[Candidate]
    has_rows: bool  # whether any candidate had a row for any id
    untried: int  # candidates past the limit


def screen(
    rows: Rows, candidates: Mapping[Sampled, Sequence[Candidate]]
) -> dict[Sampled, Screened]:
    asked: dict[Index, dict[Ids, list[tuple[Candidate, set[str]]]]] = defaultdict(dict)
    tried = {}
    for sampled, all_ways in candidates.items():
        probes = _probes(sampled, len(all_ways))
        tried[sampled] = all_ways[: MOST_IDS_OF_A_GROUP // len(probes)]
        for sample in probes:
            gists = _gists_beyond_its_name(sampled, sample)
            for candidate in tried[sampled]:
                if ids := candidate.ids(sample):
                    asked[candidate.index].setdefault(ids, []).append((candidate, gists))
    lookups = []
    for index, by_ids in asked.items():
        selected, all_ids = [row_gists(index.table)], list(by_ids)
        for start in range(0, len(all_ids), MOST_IDS):
            lookups.append(Lookup(index, selected, all_ids[start : start + MOST_IDS]))
    scores: dict[Candidate, float] = defaultdict(float)  # of those that have a row
    for lookup, found in rows.fetch(lookups):
        by_ids = asked[lookup.index]
        for ids, (text,) in found.items():
            held = text.split(SEPARATOR)
            for candidate, gists in by_ids[ids]:
                scores[candidate] += sum(map(rarity_bits, gists.intersection(held)))
    return {
        sampled: Screened(
            _finalists(ways, scores),
            any(each in scores for each in ways),
            len(candidates[sampled]) - len(ways),
        )
        for sampled, ways in tried.items()
    }


def _probes(sampled: Sampled, candidates: int) -> list[Sample]:
    """Those with the rarest values, since a flag or a zero is found in many rows."""
    samples = sampled.with_content
    are_records = all(isinstance(each.content, dict) and len(each.content) > 2 for each in samples)
    least = _PROBES_OF_RECORDS if are_records else _PROBES_OF_VALUES
    if not are_records:
        gists = {each: frozenset(value_gists(each.content)) for each in samples}
        counts = Counter(gists.values())
        samples = sorted(samples, key=lambda each: counts[gists[each]])
    return samples[: min(max(_CHEAP_IDS // max(candidates, 1), least), _MOST_PROBES)]


def _gists_beyond_its_name(sampled: Sampled, sample: Sample) -> set[str]:
    gists = value_gists(sample.content)
    for source in sample.reading.sources:  # a column may hold JSON as text, or a pickle
        gists |= value_gists(
            source.decode(errors="replace") if isinstance(source, bytes) else source
        )
        gists |= value_gists(source)
    return gists - {sample.id_in(span) for span in sampled.group.spans}


def _finalists(ways: Sequence[Candidate], scores: Mapping[Candidate, float]) -> list[Candidate]:
    """The best named are among them, in case the probes were stale or oddly spelled."""
    best = max((scores.get(each, 0) for each in ways), default=0)
    close = [each for each in ways if best and scores.get(each, 0) >= best / 2]
    by_content = sorted(close, key=lambda each: -scores[each])[:_BY_CONTENT]
    by_name = sorted((each for each in ways if each.likeness), key=lambda c: c not in scores)
    return list(dict.fromkeys([*by_content, *by_name[:_BY_NAME]]))
