"""Key names for reports: short numbers stay, so that a key can be found; other ids do not."""

import re
from collections.abc import Callable

from cachectl.keynames import globs, words
from cachectl.keynames.frameworks import candidates
from cachectl.keynames.long_names import MAX_NAME_BYTES
from cachectl.keynames.markers import has_secret_marker
from cachectl.keynames.shapes import canonical, shape_of, squeeze
from cachectl.keynames.words import ID
from cachectl.text import escape

# Takes a name and its family's pattern. It is `mask`, unless the user asks to `reveal` names.
ShowKey = Callable[[bytes, str], str]

_HIDDEN = b"<hidden>"
_TOKEN_TAIL = re.compile(rb"<hidden>[a-z0-9_+/=-]*[A-Z][\w+/=-]*")
_RUN = re.compile(rb"(?<![a-z])[a-z]*+[A-Z0-9][\w+-]{11,}")
_IPV4 = re.compile(rb"(?<![0-9])\d{1,3}(?:[._-]\d{1,3}){3}(?![0-9])")
# Up to nine digits is a row's id. Ten can be a phone or card number.
_SHORT_NUMBERS = re.compile(rb"\d{1,9}(?::\d{1,9}){0,2}")


def reveal(key: bytes, pattern: str = "") -> str:
    if len(key) <= MAX_NAME_BYTES:
        return escape(key)
    return f"{escape(key[: MAX_NAME_BYTES // 2])}... ({len(key):,} bytes)"


def mask(key: bytes, pattern: str = "") -> str:
    """The escaped name, with `<ip>`, `<email>` or `<hidden>` for what must not be shared.

    That is whatever a `*` of its family's `pattern` stands for, and any id that its spelling shows.
    """
    shape = canonical(shape_of(squeeze([key])[0]))
    secret = has_secret_marker(shape) or any(row.secret for row in candidates(shape))
    spans = _spans(key, shape)
    if spans is None:
        shape = globs.to_shape(pattern) if pattern and len(key) > MAX_NAME_BYTES else shape
        return escape(shape.replace(ID, _HIDDEN))
    if match := pattern and re.fullmatch(globs.to_regex(pattern, capture=True), key):
        spans += filter(lambda span: span[0] < span[1], match.regs[1:])
    shown, at = b"", 0
    for start, end in _joined(spans):
        shown, at = shown + key[at:start] + _label(key[start:end], secret), end
    shown = _RUN.sub(_doubtful_run, _TOKEN_TAIL.sub(_HIDDEN, shown + key[at:]))
    return escape(words.WORD.sub(_long_word, shown))


def _spans(key: bytes, shape: bytes) -> list[tuple[int, int]] | None:
    """Where each wildcard of the key's own shape lies."""
    if len(key) > MAX_NAME_BYTES:
        return None
    literals = shape.split(ID)
    spans, at = [], len(literals[0])
    for number, literal in enumerate(literals[1:], 2):
        end = len(key) - len(literal) if number == len(literals) else key.find(literal, at + 1)
        if end < at:
            return None
        spans.append((at, end))
        at = end + len(literal)
    return spans


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _label(value: bytes, secret: bool) -> bytes:
    if words.EMAIL.search(value):
        return b"<email>"
    if _IPV4.search(value) or words.IPV6.search(value):
        return b"<ip>"
    # A Java-serialized name starts with its length.
    plain = _SHORT_NUMBERS.fullmatch(value) or (len(value) == 2 and value[0] == 0)
    return value if plain and not secret else _HIDDEN


def _doubtful_run(run: re.Match[bytes]) -> bytes:
    """Grouping can give a doubtful word the benefit of the doubt. A report cannot."""
    ordinary = rb"[A-Z0-9]+|[a-z0-9]*(?:[A-Z][a-z]{2,}|By|Id|Of|To|ID|URL)*[0-9]*"
    pieces = re.split(rb"[_+-]", run[0])
    return run[0] if all(re.fullmatch(ordinary, piece) for piece in pieces) else _HIDDEN


def _long_word(match: re.Match[bytes]) -> bytes:
    word = match[0]
    readable = re.fullmatch(rb"[a-z]{0,15}(?:[A-Z][a-z]{1,14})*|[A-Z]{1,15}", word)
    return _HIDDEN if len(word) >= 12 and word.isalpha() and not readable else word
