"""Key names for reports: plain ids stay, so that a key can be found; secrets do not."""

import re
from collections.abc import Callable

from cachectl.keyspace import words
from cachectl.keyspace.kinds import has_secret_marker, role_of
from cachectl.keyspace.shapes import MAX_NAME_BYTES, canonical, shape_of, squeeze
from cachectl.keyspace.words import ID
from cachectl.text import escape

ShowKey = Callable[[bytes], str]  # `mask`, unless the user asks for whole names

_HIDDEN = b"<hidden>"
_TOKEN_TAIL = re.compile(rb"<hidden>[a-z0-9_+/=-]*[A-Z][\w+/=-]*")
_RUN = re.compile(rb"(?<![a-z])[a-z]*+[A-Z0-9][\w+-]{11,}")
_IPV4 = re.compile(rb"(?<![0-9])\d{1,3}(?:[._-]\d{1,3}){3}(?![0-9])")
_PHONE = re.compile(rb"\+\d[\d ().-]{5,}\d|(?<![0-9])\d{3}[ .-]\d{2,3}[ .-]\d{4}(?![0-9])")
# Up to nine digits is a row's id. Ten can be a phone or card number.
_HARMLESS = re.compile(rb"(?:[A-Za-z]{0,2}(?:\d{1,9}|\d{4}-\d\d-\d\d)(?:[:_./-]|\Z)){1,3}|\w{1,4}")


def mask(key: bytes) -> str:
    """The escaped name, with `<ip>`, `<email>` or `<hidden>` for what must not be shared."""
    shape = canonical(shape_of(squeeze([key])[0]))
    literals = shape.split(ID)
    secret = has_secret_marker(shape) or role_of(shape) in ("session", "token")
    ids = _ids(key, literals) or [b""] * (len(literals) - 1)
    shown = literals[0]
    for value, literal in zip(ids, literals[1:], strict=True):
        shown += _label(value, secret) + literal
    shown = _RUN.sub(_doubtful_run, _TOKEN_TAIL.sub(_HIDDEN, shown))
    return escape(words.WORD.sub(_long_word, shown))


def _ids(key: bytes, literals: list[bytes]) -> list[bytes] | None:
    """What each wildcard stands for."""
    if len(key) > MAX_NAME_BYTES:
        return None
    ids, at = [], len(literals[0])
    for number, literal in enumerate(literals[1:], 2):
        end = len(key) - len(literal) if number == len(literals) else key.find(literal, at + 1)
        if end < at:
            return None
        ids.append(key[at:end])
        at = end + len(literal)
    return ids


def _label(value: bytes, secret: bool) -> bytes:
    if words.EMAIL.search(value):
        return b"<email>"
    if _IPV4.search(value) or words.IPV6.search(value):
        return b"<ip>"
    if not secret and _HARMLESS.fullmatch(value) and not _PHONE.search(value):
        return value
    # A Java-serialized name starts with its length.
    return value if len(value) == 2 and value[0] == 0 and not secret else _HIDDEN


def _doubtful_run(run: re.Match[bytes]) -> bytes:
    """Grouping can give a doubtful word the benefit of the doubt. A report cannot."""
    ordinary = rb"[A-Z0-9]+|[a-z0-9]*(?:[A-Z][a-z]{2,}|By|Id|Of|To|ID|URL)*[0-9]*"
    pieces = re.split(rb"[_+-]", run[0])
    return run[0] if all(re.fullmatch(ordinary, piece) for piece in pieces) else _HIDDEN


def _long_word(match: re.Match[bytes]) -> bytes:
    word = match[0]
    readable = re.fullmatch(rb"[a-z]{0,15}(?:[A-Z][a-z]{1,14})*|[A-Z]{1,15}", word)
    return _HIDDEN if len(word) >= 12 and word.isalpha() and not readable else word
