"""`BloomGuard`: which filter a read consults, and about which id."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from cachectl.errors import CacheUsageError, UsageError
from cachectl.keynames.ids import is_odd, spell
from cachectl.protocol.filters.layout import PREFIX, Filter, FilterKeys


class BloomGuard:
    """Answers a cache miss with None, and no load, when the filter `name` lacks the id.

    It believes "absent" only while a follower's lease is live, or with `adds_every_id`: the
    promise that every insert is followed by a guarded `invalidate`. `by` names the fields of a
    `cached` template that make up the id, if not all do. With `local`, each cache keeps a copy of
    the filter and asks that, which can be a lease behind. Caches can share a guard.
    """

    def __init__(
        self,
        name: str,
        *,
        by: str | Sequence[str] = (),
        adds_every_id: bool = False,
        local: bool = False,
        prefix: str = PREFIX,
    ) -> None:
        try:
            self.keys = FilterKeys(name, prefix)
        except UsageError as error:
            raise CacheUsageError(str(error), error.hint) from None
        for option, value in (("adds_every_id", adds_every_id), ("local", local)):
            if not isinstance(value, bool):
                raise CacheUsageError(f"{option} must be True or False, not {value!r}")
        self.name = name
        self.by = (by,) if isinstance(by, str) else tuple(by)
        self.adds_every_id = adds_every_id
        self.local = local
        self.copy_key = f"{adds_every_id} {self.keys.live!r}"

    def __repr__(self) -> str:
        return f"BloomGuard({self.name!r})"

    def id(self, *parts: object) -> "GuardedId":
        """For `guard=` of the calls that take keys. A composite id has a part for each column."""
        if not parts:
            raise CacheUsageError("id() needs the id, as in guard.id(7)")
        return GuardedId(self, parts)

    def id_among(self, fields: Mapping[str, object]) -> "GuardedId":
        if self.by:
            return GuardedId(self, tuple(fields[name] for name in self.by))
        return GuardedId(self, tuple(fields.values()), tuple(fields))


@dataclass(frozen=True, eq=False, repr=False)
class GuardedId:
    guard: BloomGuard
    parts: tuple[object, ...]
    names: tuple[str, ...] = ()  # a template's fields, whose order need not be the columns'

    def spelled_for(self, generation: Filter) -> bytes | None:
        return spell(generation.kinds, self._in_order(generation))

    def is_impossible_in(self, generation: Filter) -> bool:
        """Whether Postgres would refuse it too, as it does "abc" for an integer."""
        kinds, parts = generation.kinds, self._in_order(generation)
        return len(parts) == len(kinds) and any(
            part is None or (isinstance(part, str) and kind != "b" and spell(kind, [part]) is None)
            for kind, part in zip(kinds, parts, strict=True)
        )

    def is_odd_in(self, generation: Filter | None) -> bool:
        """Whether a key with this id in it would be missed when its row is evicted."""
        parts = self._in_order(generation) if generation else ()
        if not generation or len(parts) != len(generation.kinds):
            return any(isinstance(part, str) and is_odd(part) for part in self.parts)
        for kind, part in zip(generation.kinds, parts, strict=True):
            usual, text = spell(kind, [part]), str(part.value if isinstance(part, Enum) else part)
            if usual and kind != "b" and usual != text.encode() and (kind != "u" or is_odd(text)):
                return True
        return False

    def _in_order(self, generation: Filter) -> tuple[object, ...]:
        """Empty where the fields cannot be matched with the columns."""
        if len(self.names) < 2:
            return self.parts
        if sorted(self.names) != sorted(columns := generation.origin.columns):
            return ()
        return tuple(self.parts[self.names.index(column)] for column in columns)


NewIds = GuardedId | Sequence[GuardedId] | None


def checked_ids(guard: object) -> list[GuardedId]:
    """What a caller gave as `guard=`: nothing, one id or several."""
    ids: list[Any] = (
        [*guard] if isinstance(guard, list | tuple) else [] if guard is None else [guard]
    )
    if not all(isinstance(each, GuardedId) for each in ids):
        raise CacheUsageError("guard= needs the id too", "Pass BloomGuard('users').id(7).")
    return ids
