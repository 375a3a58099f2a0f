"""Lowers a counting filter's counters for deleted rows: never twice, and never too early.

A counter that is lowered once too often makes a live row absent, while one that is left too high
only lets more through. So in any doubt a delete is forgotten.

- A delete that was queued during a build may concern a row that the scan never saw. Deletes count
  only once the follower has caught up with the swap.
- A delete can overtake its row's insert, and DDL can bring rows that were never counted. Deletes
  wait for a check that has caught up and found the table as it was.
- A batch can come again until its transaction commits. Counters are lowered after that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cachectl.bloom.bitmap import many_offsets
from cachectl.bloom.store import FilterStore, Moving, OutOfMemory
from cachectl.follow.filter_upkeep import Id, spelled
from cachectl.protocol.filters.layout import Filter

MOST_WAITING = 200_000
_MOST_AT_ONCE = 20_000


@dataclass
class Removals:
    """For one generation of one filter."""

    generation: int
    overflowed: bool = False  # then only a rebuild makes the deleted rows absent
    _waiting: list[Id] = field(default_factory=list)
    _due: list[Id] = field(default_factory=list)
    _live: Filter | None = None

    def note(self, ids: Sequence[Id]) -> None:
        self.overflowed |= len(self._waiting) + len(self._due) + len(ids) > MOST_WAITING
        if not self.overflowed:
            self._waiting += ids

    def forget_waiting(self) -> None:
        self._waiting = []

    def clear_to_lower(self, live: Filter) -> None:
        self._live, self._due, self._waiting = live, self._due + self._waiting, []

    def lower(self, store: FilterStore) -> bool:
        """Takes a step. Whether there is another."""
        ids, self._due = self._due[:_MOST_AT_ONCE], self._due[_MOST_AT_ONCE:]
        if self._live and ids:
            try:
                store.remove(self._live, spelled(self._live, ids), many_offsets)
            except (OutOfMemory, Moving):
                self._due = []
        return bool(self._due)
