"""A family shows in a name's start and its end, so a long name loses its middle."""

import re
from functools import lru_cache

from cachectl.keynames.markers import marker_in
from cachectl.keynames.words import ID, URL

MAX_NAME_BYTES = 512
MORE_WORDS = ID + b" " + ID  # the rest of a list of words, whose shape is that of any text
_END_BYTES, _MOST_SEGMENTS, _FIRST_SEGMENTS = 64, 24, 6

_SEGMENTS = re.compile(rb"(?:[^:]*+:){1,12}+(?://)?")
_FIRST_WORDS = re.compile(rb"(?:[A-Za-z][a-z]{1,15}+[_./|#-]){1,2}")
# Four bytes at least, since base64 often starts with `rl/` by chance.
_WORDS = re.compile(rb"(?:[A-Za-z][a-z]{1,23}+[_./|#-]){1,8}+(?<=....)")
_WORD_END = re.compile(rb"[_./|#-]")
# Django's names start with :1:
_WORDS_BEFORE_AN_ID = re.compile(rb"(?::\d++:)?+[^:]*+:(?:(?:[^:\d]*+|v\d):){0,5}+(?=[^:\d]*+\d)")
_LAST_SEGMENTS = re.compile(rb"(?::[\w.-]*+){1,3}\Z")
_LAST_WORDS = re.compile(rb"(?:[_.~/|-][A-Za-z]++){1,2}\Z")


def abridged(keys: list[bytes]) -> list[bytes]:
    if max(map(len, keys), default=0) <= MAX_NAME_BYTES:
        return keys
    return [_abridged(key) if len(key) > MAX_NAME_BYTES else key for key in keys]


def segments_of(key: bytes) -> list[bytes]:
    """Each as a short name of its own, for a caller that must not miss a marker in the middle."""
    segments = set(URL.sub(ID, key).split(b":"))
    return [
        b":" + (each if len(each) <= 4 * _END_BYTES else each[:_END_BYTES] + each[-_END_BYTES:])
        for each in segments
    ]


def _abridged(key: bytes) -> bytes:
    head, tail = key[: MAX_NAME_BYTES - _END_BYTES - 1], key[-_END_BYTES:]
    if head.count(b":") > _MOST_SEGMENTS:
        return _start_of_list(head) + _end_of_list(tail)
    end = _LAST_SEGMENTS.search(tail)
    return _start(head) + ID + (end[0] if end else _marked_last_words(tail))


def _start(head: bytes) -> bytes:
    segments = _SEGMENTS.match(head)
    at = segments.end() if segments else 0
    if (words := _WORDS.match(head, at)) and (marked := _up_to_a_marker(words[0])):
        return head[:at] + marked
    start = segments or _FIRST_WORDS.match(head)
    return start[0] if start else b""


@lru_cache(maxsize=8192)
def _up_to_a_marker(words: bytes) -> bytes:
    starts = (words[: end.end()] for end in _WORD_END.finditer(words))
    return next(filter(_is_marker, starts), b"")


def _marked_last_words(tail: bytes) -> bytes:
    end = _LAST_WORDS.search(tail, _END_BYTES // 2)
    return end[0] if end and _is_marker(end[0]) else b""


def _start_of_list(head: bytes) -> bytes:
    """Each value that is kept will be compared with its siblings, so few are."""
    first = head.split(b":", _FIRST_SEGMENTS)[:_FIRST_SEGMENTS]
    if any(map(_is_marker, first)):
        return b":".join([*first, ID])
    if start := _WORDS_BEFORE_AN_ID.match(head):
        return start[0] + ID
    return b":".join([*first[: 2 if first[0] else 4], MORE_WORDS])


def _end_of_list(tail: bytes) -> bytes:
    last = tail.split(b":")[1:][-2:]  # the first is cut short
    for place, segment in enumerate(last):
        if _is_marker(segment):
            return b":".join([b"", *last[place:]])
    return _marked_last_words(tail)


@lru_cache(maxsize=8192)
def _is_marker(text: bytes) -> bool:
    return not text.isdigit() and marker_in(text) is not None
