"""The templates of a cache's decorated functions."""

from collections.abc import Iterator

from cachectl.client.keys.templates import KeyTemplate
from cachectl.client.runtime import STATE_LOCK

_MOST_TEMPLATES = 1000


class KnownTemplates:
    """An eviction finds those that may fit a key by the key's first segment."""

    def __init__(self) -> None:
        self._by_text: dict[str, KeyTemplate] = {}
        self._by_segment: dict[str | None, tuple[KeyTemplate, ...]] = {}  # None if it varies

    def __iter__(self) -> Iterator[KeyTemplate]:
        return iter([*self._by_text.values()])

    def add(self, text: str, template: KeyTemplate) -> None:
        first, colon, _ = template.layout.literals[0].partition(":")
        segment = first if colon else None
        with STATE_LOCK:
            if len(self._by_text) < _MOST_TEMPLATES:
                old, self._by_text[text] = self._by_text.get(text), template
                others = (each for each in self._by_segment.get(segment, ()) if each is not old)
                self._by_segment[segment] = (*others, template)

    def that_may_fit(self, key: str) -> tuple[KeyTemplate, ...]:
        found = self._by_segment
        return found.get(key.partition(":")[0], ()) + found.get(None, ()) if found else ()
