"""What a discovery found."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cachectl.config import StaleCheck
from cachectl.discover.catalog import Index, ListedTable

IS_IT_CACHE = "Can these keys be deleted and loaded again?"


@dataclass(frozen=True)
class Doubt:
    reason: str
    question: str = IS_IT_CACHE
    comparable: bool = False  # whether a value that differs from its row is still called stale


@dataclass(frozen=True)
class Mapped:
    pattern: str
    template: str
    index: Index
    columns: Sequence[str]
    fields: Sequence[str]  # the names that its values have for them
    other_fields: Sequence[str]
    format: str
    sampled: int
    matched: int
    names: Sequence[bytes] = field(repr=False)  # all that the scan saw
    check: StaleCheck | None  # None if `stale` could not find the ids in its names
    doubts: Sequence[Doubt]
    follow_problem: str | None
    known_cache: bool  # by the config, or since the library wrote it
    has_star: bool  # its template has, for a part of its names that is no column
    tagged: bool  # its entries carry the library's tags
    followed: bool | None = False  # None if Postgres will not say
    sources: Sequence[str] = ()  # the families of an audit that its keys are in

    @property
    def table(self) -> str:
        return self.index.table.label

    @property
    def is_copy(self) -> bool:
        """Whether its keys may be deleted with no question."""
        return not self.doubts

    @property
    def why_unchecked(self) -> str | None:
        """Why `stale` leaves it out."""
        for doubt in self.doubts:
            if not doubt.comparable:
                return doubt.reason
        return (
            None if self.check else "'cachectl stale' cannot pick the ids out of these keys' names."
        )


@dataclass(frozen=True)
class Unmapped:
    pattern: str
    reason: str
    names: Sequence[bytes] = field(repr=False)
    is_state: bool = False  # so it is no part of the cache
    sources: Sequence[str] = ()
    is_declared: bool = False  # the config gives its kind
    is_unread: bool = False  # Redis would not show its values


Outcome = Mapped | Unmapped


@dataclass(frozen=True)
class Discovery:
    families: Sequence[Mapped]  # largest first
    unmapped: Sequence[Unmapped]
    weight: float  # keys that each scanned name stands for
    tables: int
    tables_left_out: dict[ListedTable, str]  # and why
    queries: int
    lookups: int
    notes: Sequence[str] = ()

    @property
    def why_by_table(self) -> dict[str, str]:
        return {table.label: why for table, why in self.tables_left_out.items()}

    @property
    def unseen(self) -> str | None:
        """Why it could not look at most of what there is."""
        if not self.families and len(self.tables_left_out) > self.tables / 2:
            return "most tables could not be searched"
        unread = self.keys(*(each for each in self.unmapped if each.is_unread))
        if unread > self.keys(*self.families, *self.unmapped) / 2:
            return "the ACL denies most keys"
        return None

    def keys(self, *families: Mapped | Unmapped) -> int:
        return round(self.weight * sum(len(each.names) for each in families))
