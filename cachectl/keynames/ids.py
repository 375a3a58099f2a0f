"""The one spelling of a value that builders and readers hash.

Whatever Postgres would match must be spelled alike. Where that is in doubt there is no spelling.
"""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from enum import Enum
from uuid import UUID

# A filter's `kinds` are one of these letters for each column.
KIND_NAMES = {"i": "integer", "t": "text", "c": "char", "u": "uuid", "b": "bytea"}
KIND_OF_TYPE = {
    **dict.fromkeys(("smallint", "integer", "bigint"), "i"),
    **dict.fromkeys(("text", "character varying"), "t"),
    "character": "c",
    "uuid": "u",
    "bytea": "b",
}
MAX_COLUMNS = 16

_BLANKS = " \t\n\r\v\f"
_DECIMAL = re.compile(r"[+-]?[0-9]+(?:_[0-9]+)*")
_OTHER_BASE = re.compile(r"[+-]?0[xob][0-9a-f_]+", re.IGNORECASE | re.ASCII)  # Postgres 16
_UUID = re.compile(r"(?:[0-9a-f]{4}-?){7}[0-9a-f]{4}", re.IGNORECASE | re.ASCII)
_EXACT_FLOATS = 2**53


def _integer(value: object) -> str | None:
    if isinstance(value, str):
        text = value.strip(_BLANKS)
        if _DECIMAL.fullmatch(text):
            return str(int(text))
        return str(int(text, 0)) if _OTHER_BASE.fullmatch(text) else None
    if isinstance(value, int):
        return None if isinstance(value, bool) else str(int(value))
    if (
        isinstance(value, float | Decimal)
        and -_EXACT_FLOATS < value < _EXACT_FLOATS
        and value == int(value)
    ):
        return str(int(value))
    return None


def _text(value: object) -> str | None:
    # A UUID is left out, since a text column may hold it with or without hyphens.
    if isinstance(value, str):
        return None if "\0" in value else value
    return str(value) if type(value) is int else None


def _char(value: object) -> str | None:
    text = _text(value)
    return text and text.rstrip(" ")


def _uuid(value: object) -> str | None:
    if isinstance(value, str):
        text = value[1:-1] if value.startswith("{") and value.endswith("}") else value
        return str(UUID(text)) if _UUID.fullmatch(text) else None
    return str(value) if isinstance(value, UUID) else None


def _bytea(value: object) -> str | None:
    if isinstance(value, str) and value.startswith("\\x"):
        return bytes.fromhex(value[2:]).hex()
    return value.hex() if isinstance(value, bytes | bytearray | memoryview) else None


_SPELLERS: dict[str, Callable[[object], str | None]] = {
    "i": _integer,
    "t": _text,
    "c": _char,
    "u": _uuid,
    "b": _bytea,
}


def spell(kinds: str, parts: Sequence[object]) -> bytes | None:
    """UTF-8, with a NUL between the parts of a composite key. No part can hold one."""
    texts = []
    try:
        for kind, part in zip(kinds, parts, strict=True):
            text = _SPELLERS[kind](part.value if isinstance(part, Enum) else part)
            if text is None:
                return None
            texts.append(text)
        return "\0".join(texts).encode()
    except (ValueError, ArithmeticError):
        return None


def usual_spellings(text: str) -> list[str]:
    """How evictions spell an integer or a uuid, if the text is one."""
    if usual := _uuid(text):
        return [usual, usual.replace("-", "")]
    number = spell("i", [text])
    return [number.decode()] if number else []


def is_odd(text: str) -> bool:
    """Whether Postgres would take it for an id that evictions spell otherwise."""
    return text not in (usual_spellings(text) or [text])


def is_hyphenated_uuid(text: str) -> bool:
    return "-" in text and _uuid(text) is not None


def describe_kinds(kinds: str) -> str:
    return ", ".join(KIND_NAMES[kind] for kind in kinds)
