"""The seam between where row changes come from and what is done with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from cachectl.follow.fingerprint import Fingerprint
from cachectl.follow.keys import Row
from cachectl.follow.state import Installation, SourceName
from cachectl.servers.postgres_catalog import Relation, TableName

Tables = Mapping[TableName, Relation]


@dataclass
class TableChanges:
    inserted: list[Row] = field(default_factory=list)
    deleted: list[Row] = field(default_factory=list)
    updated: list[tuple[Row, Row]] = field(default_factory=list)  # before, and after
    truncated: bool = False

    def rows(self) -> list[Row]:
        """Every version of a row, old or new."""
        after = (new for old, new in self.updated if new != old)
        return [*self.inserted, *self.deleted, *(old for old, _ in self.updated), *after]


@dataclass(frozen=True)
class Note:
    """The event trigger's record of one command: the facts of a fingerprint that it changed."""

    table_id: str
    before: Fingerprint
    after: Fingerprint
    brought_rows: bool  # in a partition that it attached


@dataclass(frozen=True)
class Batch:
    source: SourceName
    by_table: dict[str, TableChanges] = field(default_factory=dict)  # by the followed table's id
    rows: int = 0
    caught_up: bool = True  # nothing is left that was committed before this poll began
    more: bool = False  # another can be taken at once
    repeats: bool = False  # what came since the last batch that caught up may come again
    notes: Sequence[Note] = ()
    strangers: Sequence[frozenset[str]] = ()  # the columns of changed tables that nobody follows

    @property
    def tells_of_ddl(self) -> bool:
        return bool(self.notes or self.strangers)


class ChangeSource(Protocol):
    """Delivers each committed change at least once, and only when queries can see it."""

    def has_changes(self, *, exact: bool) -> bool | None:
        """Cheap enough for every poll. None if it cannot tell, which `exact` makes rare."""

    def take(self, installation: Installation, *, checking: bool) -> Batch:
        """Its changes come again unless the follower's transaction commits.

        While `checking`, the batch is sure to be able to say that it has caught up.
        """

    def review(self, installation: Installation, tables: Tables) -> set[str]:
        """Updates its metrics, and returns its problems."""

    def release(self) -> None:
        """Lets another follower take its place. What was taken but not committed comes again."""
