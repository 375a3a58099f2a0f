"""Tries a group in parts, where it may be several families that look alike."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from cachectl.discover.names import KeyGroup
from cachectl.discover.result import Mapped, Outcome, Unmapped
from cachectl.discover.samples import MOST_KEYS
from cachectl.keynames.templates import layout_of

MOST_PARTS = 1000  # of all groups together
_FIRST_PARTS = 12  # if these show nothing, the rest are not tried
_DEEPEST = 2
_SOME = "for some of its keys, "
Outcomes = dict[KeyGroup, list[Outcome]]


class Splitting:
    def __init__(self, attempt: Callable[[Sequence[KeyGroup]], dict[KeyGroup, Outcome]]) -> None:
        self._attempt, self._parts_left = attempt, MOST_PARTS

    def outcomes(self, groups: Sequence[KeyGroup], depth: int = 0) -> Outcomes:
        whole = self._attempt(groups)
        if not groups or depth == _DEEPEST:
            return {group: [whole[group]] for group in groups}
        parts = {group: _parts_of(group, whole[group]) for group in groups}
        tried = self._of_some([p for each in parts.values() for p in each[:_FIRST_PARTS]], depth)
        parts = {g: each for g, each in parts.items() if _are_telling(each, tried, whole[g])}
        tried |= self._of_some([p for each in parts.values() for p in each[_FIRST_PARTS:]], depth)
        return {
            group: _together(group, parts[group], tried) if group in parts else [whole[group]]
            for group in groups
        }

    def _of_some(self, parts: Sequence[KeyGroup], depth: int) -> Outcomes:
        allowed = parts[: self._parts_left]
        self._parts_left -= len(allowed)
        return self.outcomes(allowed, depth + 1)


def _parts_of(group: KeyGroup, outcome: Outcome) -> list[KeyGroup]:
    if isinstance(outcome, Unmapped) and outcome.is_state:
        return []
    if isinstance(outcome, Mapped) and not outcome.has_star:
        return group.by_kind_of_id() if outcome.matched < outcome.sampled else []
    return group.by_label() or group.by_kind_of_id() or group.by_start()


def _source(mapped: Mapped) -> tuple[str, tuple[str, ...]]:
    return mapped.table, layout_of(mapped.template).fields


def _are_telling(parts: Sequence[KeyGroup], tried: Outcomes, whole: Outcome) -> bool:
    """Whether the parts show more than the whole did."""
    outcomes = [each for part in parts for each in tried.get(part, ())]
    sources = [_source(each) for each in outcomes if isinstance(each, Mapped)]
    if isinstance(whole, Unmapped) or not sources:
        return bool(sources)
    if whole.has_star:  # a star that only tells users apart must not be spelled out
        others = (each for each in outcomes if isinstance(each, Unmapped))
        return set(sources) != {_source(whole)} or any(len(e.names) >= MOST_KEYS for e in others)
    return sources != [_source(whole)] * len(outcomes)


def _together(
    group: KeyGroup, parts: Sequence[KeyGroup], tried: Mapping[KeyGroup, list[Outcome]]
) -> list[Outcome]:
    """Those that were not mapped stay together, since what tells them apart may be private."""
    mapped: list[Outcome] = []
    rest: dict[tuple[str, bool], list[bytes]] = defaultdict(list)
    for part in parts:
        if part not in tried:
            rest["there are too many families to try", False] += part.names
        for outcome in tried.get(part, ()):
            if isinstance(outcome, Mapped):
                mapped.append(outcome)
            else:
                rest[outcome.reason.removeprefix(_SOME), outcome.is_state] += outcome.names
    pattern = group.family.pattern
    return mapped + [
        Unmapped(pattern, _SOME + why, names, is_state) for (why, is_state), names in rest.items()
    ]
