"""Checks the keys that callers give, and finds all that an eviction of them must reach."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from cachectl.client.guard.bloom_guard import GuardedId, checked_ids
from cachectl.client.keys.known import KnownTemplates
from cachectl.client.keys.templates import KeyTemplate
from cachectl.client.reads.request import Spec
from cachectl.client.storage.tags import listed_tags
from cachectl.errors import CacheUsageError, NoKey
from cachectl.keynames.templates import Layout
from cachectl.protocol.names import TAG_PREFIX, tag_key

_GLOB = re.compile(r"\*(?::|\Z)|(?::|\A)\*")
_FIELD = re.compile(r"\{[A-Za-z_][^{}]*\}")


class Key(str):
    """A key that is meant exactly, even with a `*`. One from `.key` knows its function."""

    template: KeyTemplate | None = None
    ids: Sequence[GuardedId] = ()
    as_given = ""
    key_of_equals: str | None = None  # see `KeyTemplate`
    spec: Callable[[str], Spec] | None = None  # for a cache's prefix

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return Key if "*" in self else str, (str(self),)


def listed_keys(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str | bytes):
        raise CacheUsageError("expected a list of keys, not one string")
    return list(keys)


def spec_for(key: str, given: Spec, prefix: str) -> Spec:
    """A key from `.key` is read and stored as by its function, with what the caller adds."""
    if not (isinstance(key, Key) and key.spec):
        return given
    own = key.spec(prefix)
    form = own.form if own.form.not_found else replace(own.form, not_found=given.form.not_found)
    tags = tuple(dict.fromkeys([*own.tags, *given.tags]))
    family, id_of = given.family or own.family, given.id_of or own.id_of
    return replace(own, form=form, tags=tags, family=family, id_of=id_of)


def checked_key(key: str) -> str:
    if type(key) is not str:
        if not isinstance(key, str):
            raise CacheUsageError(f"a key must be a str, not {type(key).__name__}")
        key = str.__str__(key)
    if not key:
        raise NoKey("a key must not be empty")
    if not key.isascii():
        try:
            key.encode()
        except UnicodeEncodeError:
            raise NoKey("a key must be valid Unicode, with no surrogate") from None
    return key


def _is_unfilled(text: str, layouts: Iterable[Layout]) -> bool:
    """Whether it has braces where a template has a field. Elsewhere they are a hash tag."""
    readings = [parts for layout in layouts if (parts := layout.parts_in(text)) is not None]
    return bool(readings) and all(any(map(_FIELD.fullmatch, parts)) for parts in readings)


def _mistake_in(text: str, what: str, layouts: Iterable[Layout]) -> CacheUsageError | None:
    escape = f"If the {what} really contains those characters, pass Key(text)."
    if _GLOB.search(text):
        return CacheUsageError(
            f"an eviction takes whole {what}s, and this is a pattern, which matches nothing",
            f"List the {what}s. {escape}",
        )
    if "{" in text and _is_unfilled(text, layouts):
        return CacheUsageError(
            f"this {what} has a field in braces, so it is a pattern, which matches nothing",
            f"Is the f of an f-string missing? {escape}",
        )
    return None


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
        templates: KnownTemplates,
        prefix: str,
    ) -> "Eviction":
        eviction = cls({}, [], checked_ids(guard), None)
        for each in given:
            key, own = checked_key(each), each.template if isinstance(each, Key) else None
            eviction.families[key] = own.family if own else None
            eviction.keys.append(key)
            for template in [own] if own else templates.that_may_fit(key):
                eviction.keys += template.spellings(key)
            if isinstance(each, Key):
                eviction.ids += each.ids
                eviction.keys.append(each.as_given or key)
                if each.key_of_equals:
                    eviction.keys += each.key_of_equals, tag_key(prefix + each.key_of_equals)
            elif "*" in key or "{" in key:
                layouts = (template.layout for template in templates.that_may_fit(key))
                eviction.mistake = _mistake_in(key, "key", layouts) or eviction.mistake
        for tag in listed_tags(tags):
            eviction.families[key := tag_key(prefix + tag)] = f"{TAG_PREFIX}*"
            eviction.keys.append(key)
            if not isinstance(tag, Key):
                layouts = (layout for template in templates for layout in template.tag_layouts)
                eviction.mistake = _mistake_in(tag, "tag", layouts) or eviction.mistake
        eviction.keys = list(dict.fromkeys(eviction.keys))
        return eviction
