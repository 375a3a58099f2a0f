"""Remembers why each key left the cache, to say why it is missed."""

from typing import Literal

Cause = Literal["expired", "evicted", "invalidated", "never_seen"]
CAUSES: tuple[Cause, ...] = ("expired", "evicted", "invalidated", "never_seen")
_GENERATION = 250_000


class Departures:
    """It holds the latest, by hash. One that it has forgotten counts as never seen."""

    def __init__(self) -> None:
        self._newer: dict[int, Cause] = {}
        self._older: dict[int, Cause] = {}

    def left(self, key: bytes, cause: Cause) -> None:
        if len(self._newer) >= _GENERATION:
            self._newer, self._older = {}, self._newer
        self._newer[hash(key)] = cause

    def came_back(self, key: bytes) -> None:
        self._newer.pop(hash(key), None)
        self._older.pop(hash(key), None)

    def cause(self, key: bytes) -> Cause | None:
        return self._newer.get(hash(key)) or self._older.get(hash(key))
