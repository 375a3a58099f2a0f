"""Picks the few candidates that are worth a proper comparison, with one query for each index."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cachectl.discover.candidates import Candidate, Ids
from cachectl.discover.catalog import Index
from cachectl.discover.gists import SEPARATOR, rarity_bits, row_gists, value_gists
from cachectl.discover.lookups import MOST_IDS, IndexLookup, RowFinder
from cachectl.discover.samples import Sample, Sampled

MOST_IDS_OF_A_GROUP = 4000
_LEAST_PROBES, _MOST_PROBES, _CHEAP_IDS = 4, 8, 800  # any one key may be stale
_CLEAR_LEAD_BITS = 16
_BY_CONTENT, _BY_NAME, _OF_LINKS = 4, 2, 2
MOST_FINALISTS = _BY_CONTENT + _BY_NAME + _OF_LINKS
Scores = dict[Candidate, float]  # of those that have a row


@dataclass(frozen=True)
class Screened:
    finalists: list[Candidate]
    has_rows: bool  # whether any candidate had a row for any id
    untried: int  # candidates past the limit


def screen(
    rows: RowFinder, candidates: Mapping[Sampled, Sequence[Candidate]]
) -> dict[Sampled, Screened]:
    """Where there are many candidates, a key or two go first, and are often enough."""
    tried = {
        each: ways[: MOST_IDS_OF_A_GROUP // _LEAST_PROBES] for each, ways in candidates.items()
    }
    first, later = {}, {}
    for sampled, ways in tried.items():
        cheap = min(_CHEAP_IDS // max(len(ways), 1), _MOST_PROBES)
        probes = _rarest_first(sampled)[: max(cheap, _LEAST_PROBES)]
        # A stale record still has most of its row's fields, and a stale value has nothing.
        fewest = 1 if isinstance(probes[0].content, dict) else 2
        count = len(probes) if cheap >= _LEAST_PROBES else fewest
        first[sampled], later[sampled] = probes[:count], probes[count:]
    scores: Scores = defaultdict(float)
    _add_scores(scores, rows, tried, first)
    unclear = {each: later[each] for each, ways in tried.items() if not _stands_out(ways, scores)}
    _add_scores(scores, rows, tried, unclear)
    return {
        sampled: Screened(
            _finalists(ways, scores),
            any(each in scores for each in ways),
            len(candidates[sampled]) - len(ways),
        )
        for sampled, ways in tried.items()
    }


def _add_scores(
    scores: Scores,
    rows: RowFinder,
    candidates: Mapping[Sampled, Sequence[Candidate]],
    probes: Mapping[Sampled, Sequence[Sample]],
) -> None:
    asked: dict[Index, dict[Ids, list[tuple[Candidate, set[str]]]]] = defaultdict(dict)
    for sampled, samples in probes.items():
        for sample in samples:
            gists = _gists_beyond_its_name(sampled, sample)
            for candidate in candidates[sampled]:
                if ids := candidate.ids(sample):
                    asked[candidate.index].setdefault(ids, []).append((candidate, gists))
    lookups = []
    for index, by_ids in asked.items():
        selected, all_ids = [row_gists(index.table)], list(by_ids)
        for start in range(0, len(all_ids), MOST_IDS):
            lookups.append(IndexLookup(index, selected, all_ids[start : start + MOST_IDS]))
    for lookup, found in rows.fetch(lookups):
        by_ids = asked[lookup.index]
        for ids, (text,) in found.items():
            held = text.split(SEPARATOR)
            for candidate, gists in by_ids[ids]:
                scores[candidate] += sum(map(rarity_bits, gists.intersection(held)))


def _stands_out(ways: Sequence[Candidate], scores: Scores) -> bool:
    ranked = sorted((scores.get(each, 0) for each in ways), reverse=True)
    crowd = ranked[_BY_CONTENT] if len(ranked) > _BY_CONTENT else 0
    return bool(ranked) and ranked[0] - crowd >= _CLEAR_LEAD_BITS


def _rarest_first(sampled: Sampled) -> list[Sample]:
    """A flag or a zero is found in many rows."""
    texts = {each: repr(each.content) for each in sampled.with_content}
    counts = Counter(texts.values())
    return sorted(texts, key=lambda each: counts[texts[each]])


def _gists_beyond_its_name(sampled: Sampled, sample: Sample) -> set[str]:
    gists = value_gists(sample.content)
    for source in sample.reading.sources:  # a column may hold JSON as text, or a pickle
        gists |= value_gists(
            source.decode(errors="replace") if isinstance(source, bytes) else source
        )
        gists |= value_gists(source)
    return gists - {sample.id_in(span) for span in sampled.group.spans}


def _finalists(ways: Sequence[Candidate], scores: Scores) -> list[Candidate]:
    """The best named are among them, in case the probes were stale or oddly spelled."""
    best = max((scores.get(each, 0) for each in ways), default=0)
    close = [each for each in ways if each in scores and scores[each] >= best / 2]
    by_content = sorted(close, key=lambda each: -scores[each])[:_BY_CONTENT]
    by_name = sorted((each for each in ways if each.likeness), key=lambda c: c not in scores)
    links = [each for each in ways if each in scores and each.index.is_whole_row]
    return list(dict.fromkeys([*by_content, *by_name[:_BY_NAME], *links[:_OF_LINKS]]))
