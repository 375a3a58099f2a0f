"""Tags. Each has a record with a random version, and an entry notes the versions that it saw.

Evicting a record outdates its entries, and so does losing it: its next version is another one.
"""

import enum
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cachectl.client.storage.local import LocalState
from cachectl.client.transport.router import Router
from cachectl.client.transport.script import Script
from cachectl.errors import CacheUsageError
from cachectl.keynames.templates import SCALARS
from cachectl.protocol import names
from cachectl.protocol.entries import OUTDATED, Entry, Step
from cachectl.protocol.faults import ConnectionFault

MOST_TAGS = 100  # that one call names
_UNCONFIRMED = ConnectionFault("a tag's eviction is yet to be confirmed")


def listed_tags(tags: Iterable[str]) -> list[str]:
    listed = [tags] if isinstance(tags, str) or not isinstance(tags, Iterable) else list(tags)
    if not all(isinstance(tag, str) and tag for tag in listed):
        raise CacheUsageError("a tag must be a str that is not empty")
    return listed


def tags_of_an_entry(tags: Iterable[str]) -> list[str]:
    if len(listed := listed_tags(tags)) > MOST_TAGS:
        raise CacheUsageError(f"a call can name {MOST_TAGS} tags at most")
    return listed


def tag_keys(tags: Iterable[str], prefix: str) -> tuple[str, ...]:
    return tuple(names.tag_key(prefix + tag) for tag in tags_of_an_entry(tags))


def tag_part(value: Any) -> str:
    """As an f-string gives it, so that callers of `invalidate_tags` need not escape."""
    if not isinstance(value, SCALARS):
        raise CacheUsageError(f"a {type(value).__name__} cannot be part of a tag")
    return str(value.value if isinstance(value, enum.Enum) else value)


class Tags:
    def __init__(self, router: Router, script: Script, local: LocalState) -> None:
        self._router, self._script, self._local = router, script, local

    async def claim(self, keys: Sequence[str], life_ms: int) -> dict[str, bytes] | None:
        """Before a load: each tag's version. None if one is marked, or cannot be had."""
        calls = [(key.encode(), names.step(Step.TAG), os.urandom(8), life_ms) for key in keys]
        doubted = not self._local.distrusted.keys().isdisjoint(keys)
        versions = await self._script.run(self._router, calls)
        if doubted or not all(isinstance(version, bytes) for version in versions):
            return None
        return dict(zip(keys, versions, strict=True))

    async def judged(
        self, entries: list[Any], wanted: Sequence[Sequence[str]], read: Mapping[str, Any]
    ) -> list[Any]:
        """The entries, with each outdated one so marked. `read` has the records that came along.

        An entry that lacks one of its `wanted` tags is outdated too, since that tag's eviction
        missed it.
        """
        versions = dict(read)
        named = (key for entry in entries if isinstance(entry, Entry) for key in entry.tags)
        if rest := [key for key in dict.fromkeys(named) if key not in versions]:
            replies = await self._router.execute([(b"GET", key.encode()) for key in rest])
            versions.update(zip(rest, replies, strict=True))
        return [
            self._judge(entry, tags, versions) if isinstance(entry, Entry) else entry
            for entry, tags in zip(entries, wanted, strict=True)
        ]

    def _judge(self, entry: Entry, wanted: Sequence[str], versions: Mapping[str, Any]) -> Any:
        current = True
        for key, version in entry.tags.items():
            if key in self._local.distrusted:
                return _UNCONFIRMED
            if versions[key] != version:
                if isinstance(versions[key], Exception):
                    return versions[key]
                current = False
        if current and all(map(entry.tags.__contains__, wanted)):
            return entry
        return entry._replace(fresh_s=OUTDATED)
