"""How a template such as `user:{id}` spells a value, for the library and the follower alike."""

import datetime
import decimal
import enum
import re
import string
import uuid
from collections.abc import Sequence
from typing import Any

from cachectl.errors import CacheUsageError

_NUMERAL = re.compile(r"-?(?:\d+(?:\.\d+)?(?:e[+-]?\d+)?|inf|nan)", re.IGNORECASE)
_SEPARATOR = re.compile(r"[^%0-9A-Za-z]")
_SPELLED_OUT = (float, decimal.Decimal, uuid.UUID, datetime.date, datetime.time)
SCALARS = (str, int, bytes, type(None), enum.Enum, *_SPELLED_OUT)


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
            marker = "%s"
    elif value is None or isinstance(value, bool):
        marker, text = "%", str(value).lower()
    elif isinstance(value, (int, *_SPELLED_OUT)):
        text = str(value)
    elif isinstance(value, bytes):
        marker, text = "%x", value.hex()
    else:
        raise CacheUsageError(
            f"a {type(value).__name__} cannot be part of a key",
            "Name one of its attributes in the template, as in {user.id}.",
        )
    text = text.replace("%", "%25").replace(":", "%3A")
    if separator != ":" and separator in text:
        text = text.replace(separator, _escaped(separator))
    return marker + text


def separator_after(literals: Sequence[str], index: int) -> str | None:
    """The character that a field's value must not hold, or two calls could share a key."""
    found = _SEPARATOR.search(literals[index + 1] if index + 2 < len(literals) else ":")
    return found[0] if found else None


def split(template: str) -> tuple[list[str], list[str]]:
    """The literal texts, and the one fewer fields between them."""
    if not isinstance(template, str) or not template:
        raise CacheUsageError("cached() needs a key template, as in cached('user:{id}', ttl=300)")
    try:
        pieces = list(string.Formatter().parse(template))
    except ValueError as error:
        raise CacheUsageError(f"the key template '{template}' is malformed: {error}") from None
    literals, paths = [""], []
    for literal, path, spec, conversion in pieces:
        literals[-1] += literal
        if spec or conversion:
            raise CacheUsageError(
                f"the key template '{template}' has a format, which can give two values one key"
            )
        if path is not None:
            paths.append(path)
            literals.append("")
    return literals, paths
