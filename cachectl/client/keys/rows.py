"""An id stands for its whole object, unless it is None, or a row of another table has it too."""

import functools
from collections.abc import Collection, Mapping
from typing import Any
from uuid import UUID

from cachectl.client.keys.coverage import Path, left_out
from cachectl.client.values.records import field_names
from cachectl.errors import NoKey


class IdField:
    """One such as `{request.user.id}`. `covered` has its parameter's paths, keyed or ignored."""

    def __init__(self, parameter: str, attributes: Path, covered: Collection[Path]) -> None:
        self._parameter, self._steps, self._name = parameter, attributes[:-1], attributes[-1]
        self.path = ".".join([parameter, *self._steps])
        depth = len(self._steps)
        own = (path[depth:] for path in covered if path[:depth] == self._steps)
        self._others = [path for path in own if path and path != (self._name,)]

    def table(self, arguments: Mapping[str, Any]) -> str | None:
        """The table of its row, if the key needs all such rows to be of one. Raises `NoKey`."""
        owner = arguments[self._parameter]
        for step in self._steps:
            owner = getattr(owner, step, None)
        if owner is None:
            return None
        id = getattr(owner, self._name)
        if id is None and self._is_unsaved(owner):
            raise NoKey(f"{self.path}.{self._name} is None, as in a row that is not saved yet")
        # A uuid is unique across tables, and another field may say which table it is.
        return None if self._others or isinstance(id, UUID) else _table_of(owner.__class__)

    def _is_unsaved(self, owner: Any) -> bool:
        cls = owner.__class__  # of the object behind a proxy
        # The class of an anonymous user says that none of its kind has an id.
        is_own = field_names(cls) is not None or self._name in getattr(owner, "__dict__", ())
        if not is_own and getattr(cls, self._name, "") is None:
            return False
        return any(name != self._name for name in left_out(owner, self._others))


@functools.lru_cache(maxsize=1024)
def _table_of(cls: Any) -> str | None:
    """A subclass of an ORM's model shares the ids of its first table.

    A dataclass or a model of pydantic is a table of its own, since nothing says otherwise.
    """
    for base in reversed(cls.__mro__):
        if "__table__" in vars(base):
            return str(base.__table__)
        meta = vars(base).get("_meta")
        if hasattr(meta, "db_table") and not getattr(meta, "abstract", True):
            return str(base._meta.db_table)
    return cls.__qualname__ if field_names(cls) else None
