"""Checks the keys that callers give, and finds all that an eviction of them must reach."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from cachectl.client.guard.bloom_guard import GuardedId, checked_ids
from cachectl.client.keys.templates import KeyTemplate
from cachectl.client.storage.tags import listed_tags
from cachectl.client.values.forms import Form
from cachectl.errors import CacheUsageError
from cachectl.protocol.names import TAG_PREFIX, tag_key

_GLOB = re.compile(r"\*(?::|\Z)|(?::|\A)\*")


class Key(str):
    """A key that is meant exactly, even with a `*`. One from `.key` carries its guard's id."""

    template: KeyTemplate | None = None
    ids: Sequence[GuardedId] = ()
    as_given = ""
    stored_as: Callable[[], tuple[Form, tuple[str, ...]]] | None = None  # and its tags

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return Key if "*" in self else str, (str(self),)


def checked_keys(keys: Iterable[str]) -> list[str]:
    """The distinct keys, in order."""
    if isinstance(keys, str | bytes):
        raise CacheUsageError("expected a list of keys, not one string")
    return list(dict.fromkeys(map(checked_key, keys)))


def checked_key(key: str) -> str:
    if type(key) is not str:
        if not isinstance(key, str):
            raise CacheUsageError(f"a key must be a str, not {type(key).__name__}")
        key = str.__str__(key)
    if not key:
        raise CacheUsageError("a key must not be empty")
    if not key.isascii():
        try:
            key.encode()
        except UnicodeEncodeError:
            raise CacheUsageError("a key must be valid Unicode, with no surrogate") from None
    return key


@dataclass
class Eviction:
    families: dict[str, str | None]  # by key, as the caller gave them
    keys: list[str]  # with the other spellings of their ids
    ids: list[GuardedId]
    mistake: CacheUsageError | None  # raised last, so that the other keys still go

    @classmethod
    def of(
        cls,
        given: Sequence[str],
        tags: Iterable[str],
        guard: object,
        templates: Mapping[str, KeyTemplate],
    ) -> "Eviction":
        eviction = cls({}, [], checked_ids(guard), None)
        for each in given:
            key, own = checked_key(each), each.template if isinstance(each, Key) else None
            eviction.families[key] = own.family if own else None
            eviction.keys.append(key)
            for template in [own] if own else [*templates.values()]:
                eviction.keys += template.spellings(key)
            if isinstance(each, Key):
                eviction.ids += each.ids
                eviction.keys.append(each.as_given or key)
            elif _GLOB.search(key) or (key in templates and templates[key].paths):
                eviction.mistake = CacheUsageError(
                    "an eviction takes whole keys, and this is a pattern, which matches nothing",
                    "List the keys. For one that really looks so, pass Key(text).",
                )
        for key in map(tag_key, listed_tags(tags)):
            eviction.families[key] = f"{TAG_PREFIX}*"
            eviction.keys.append(key)
        eviction.keys = list(dict.fromkeys(eviction.keys))
        return eviction
