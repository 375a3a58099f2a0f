"""The seam between where row changes come from and what is done with them."""

from dataclasses import dataclass, field
from typing import Protocol

from cachectl.follow.keys import Row
from cachectl.follow.state import Installation


@dataclass
class TableChanges:
    old: list[Row] = field(default_factory=list)
    new: list[Row] = field(default_factory=list)
    truncated: bool = False


@dataclass(frozen=True)
class Batch:
    by_table: dict[str, TableChanges] = field(default_factory=dict)  # by the followed table's id
    rows: int = 0
    caught_up: bool = True  # it holds all that was committed before it was taken


class ChangeSource(Protocol):
    """Delivers each committed change at least once."""

    def has_changes(self) -> bool:
        """Cheap enough for every poll."""

    def take(self, installation: Installation, *, from_start: bool) -> Batch:
        """Its changes come again unless the follower's transaction commits.

        Only a batch `from_start` is sure to be able to say that it has caught up.
        """

    def backlog(self) -> int:
        """About how many changes wait."""
