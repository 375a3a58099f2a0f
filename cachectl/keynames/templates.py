"""Templates such as `user:{id}`, and how a value is spelled in a key.

The library, the follower and `stale` all go by this module. If they differed, an eviction would
miss its key.
"""

import datetime
import decimal
import enum
import functools
import re
import string
import uuid
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from cachectl.errors import CacheUsageError

# What starts the spelling of text that looks like a number, of bytes, and of a digest.
TEXT_MARK, BYTES_MARK, DIGEST_MARK = "%s", "%x", "%h"
_CONSTANTS = {"%none": None, "%true": True, "%false": False}
_NUMERAL = re.compile(r"-?(?:\d+(?:\.\d+)?(?:e[+-]?\d+)?|inf|nan)", re.IGNORECASE)
_SEPARATOR = re.compile(r"[^%0-9A-Za-z]")
_SPELLED_OUT = (float, decimal.Decimal, uuid.UUID, datetime.date, datetime.time)
SCALARS = (str, int, bytes, type(None), enum.Enum, *_SPELLED_OUT)

# A shortcut for most text before a colon: no % or colon, and a character that no numeral has.
needs_no_escape = re.compile(r"(?=.*?[^-+.\deinfa])[^%:]+", re.IGNORECASE).fullmatch
# Every spelling of an integer, a uuid, bytes and a boolean, the library's or a plain one.
SPELLINGS_OF_KIND = {
    "i": rb"(?:%s)?(?:-|%2D)?[0-9]+",
    "u": rb"(?:%s)?[0-9a-f]{8}(?:(?:-|%2D)?[0-9a-f]{4}){3}(?:-|%2D)?[0-9a-f]{12}",
    "b": rb"(?:%x)?[0-9a-f]*",
    "?": rb"%?(?i:true|false)",
}


def _escaped(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode())


def key_part(value: Any, separator: str = ":", *, mixed_types: bool = False) -> str:
    """`value` as text with no colon or `separator`, and different for different values.

    With `mixed_types` the string "7" also differs from the number 7.
    """
    if isinstance(value, enum.Enum):
        value = value.value
    marker = ""
    if isinstance(value, str):
        text = value
        if mixed_types and _NUMERAL.fullmatch(value):
            marker = TEXT_MARK
    elif value is None or isinstance(value, bool):
        marker, text = "%", str(value).lower()
    elif isinstance(value, (int, *_SPELLED_OUT)):
        text = str(value)
    elif isinstance(value, bytes):
        marker, text = BYTES_MARK, value.hex()
    else:
        raise CacheUsageError(
            f"a {type(value).__name__} cannot be part of a key",
            "Name one of its attributes in the template, as in {user.id}.",
        )
    text = text.replace("%", "%25").replace(":", "%3A")
    if separator != ":" and separator in text:
        text = text.replace(separator, _escaped(separator))
    return marker + text


def text_in(part: str) -> str:
    """A key's part without its escapes."""
    return unquote(part.removeprefix(TEXT_MARK))


def value_in(part: str) -> str | bytes | bool | None:
    """The reverse of `key_part`, with numbers, ids and dates left as text."""
    if part in _CONSTANTS:
        return _CONSTANTS[part]
    if re.fullmatch(f"{BYTES_MARK}(?:[0-9a-f]{{2}})*", part):
        return bytes.fromhex(part.removeprefix(BYTES_MARK))
    return text_in(part)


@dataclass(frozen=True)
class Layout:
    """A template's literal texts, and the one fewer fields between them."""

    literals: tuple[str, ...]
    fields: tuple[str, ...]

    @functools.cached_property
    def separators(self) -> tuple[str | None, ...]:
        """For each field, the character that its part must not hold, or two calls could share
        a key. None where the template has no such character."""
        afters = [*self.literals[1:-1], ":"][: len(self.fields)]
        return tuple(found[0] if (found := _SEPARATOR.search(text)) else None for text in afters)

    def parts_in(self, key: str, *, escaped: bool = True) -> tuple[str, ...] | None:
        """Each field's part of the key, or None if the key does not fit.

        `escaped` is for a key of the library's. In other keys a part may hold its separator, but
        it still stops at a colon, so that `user:{id}` leaves `user:7:cart` alone.
        """
        found = (self._escaped_keys if escaped else self._plain_keys).fullmatch(key)
        return found.groups() if found else None

    @functools.cached_property
    def _escaped_keys(self) -> re.Pattern[str]:
        parts = [f"([^:{re.escape(separator or '')}]*)" for separator in self.separators]
        return re.compile("".join(map(str.__add__, map(re.escape, self.literals), [*parts, ""])))

    @functools.cached_property
    def _plain_keys(self) -> re.Pattern[str]:
        return re.compile("([^:]+)".join(map(re.escape, self.literals)))


def layout_of(template: str) -> Layout:
    if not isinstance(template, str) or not template:
        raise CacheUsageError("cached() needs a key template, as in cached('user:{id}', ttl=300)")
    try:
        pieces = list(string.Formatter().parse(template))
    except ValueError as error:
        raise CacheUsageError(f"the key template '{template}' is malformed: {error}") from None
    literals, fields = [""], []
    for literal, field, spec, conversion in pieces:
        literals[-1] += literal
        if spec or conversion:
            raise CacheUsageError(
                f"the key template '{template}' has a format, which can give two values one key"
            )
        if field is not None:
            fields.append(field)
            literals.append("")
    return Layout(tuple(literals), tuple(fields))
