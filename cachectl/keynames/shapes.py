"""The shape of one key name: the name with wildcards where its spelling shows an id.

`grouping` finds the ids that only comparison with other names can show.
"""

import re
from functools import lru_cache

from cachectl.keynames import globs, words
from cachectl.keynames.long_names import abridged
from cachectl.keynames.markers import ends_in_secret_marker, marker_in
from cachectl.keynames.words import ID, OPEN, STEM, TEXT

# Digests come in multiples of eight digits, which keeps the `e` of `page<md5>` out of them.
# Spelled out, since a counted repeat makes the engine slower to give up on an ordinary word.
_COMMON_IDS = re.compile(
    rb"HHH(?:H{5}(?:-H{4}-H{4}-H{4}-H{12}|(?:H{8}){1,15}(?!H))|(?<=DDD)D*+(?![a-f]))".replace(
        b"H", b"[0-9a-f]"
    ).replace(b"D", b"[0-9]")
)
_UPPER_UUID = re.compile(rb"[0-9A-F\xff]+(?:-[0-9A-F\xff]{1,4}){3}-[0-9A-F\xff]+")
_JAVA_STRING = re.compile(rb"\xac\xed\x00\x05t..", re.DOTALL)
_SIMPLE = re.compile(rb"(?:[a-z_.-]{1,60}:){1,4}(?!//)[ -9;-~\xff]{1,250}")
# From the first word with a capital or a digit, to the last.
_BASE64_RUN = re.compile(rb"(?<![a-z])[a-z]*+[A-Z0-9\xff][\w+\xff-]*(?<=[A-Z0-9\xff])[a-z]*")
_NOT_PLAIN_ASCII = re.compile(rb"[^ -~\xff]")
_DJANGO_VERSION = re.compile(rb":\d{1,2}:")
_LETTERS_THEN_DIGITS = re.compile(rb"([A-Za-z\x80-\xf7]+)[0-9\xff]+")
_STEM = re.compile(rb"[A-Za-z][a-z]{2,11}")
_CLEAN = re.compile(
    rb"[a-z]{2,}|[A-Z][a-z]{2,}|(?:[a-z]{3,})?(?:[A-Z][a-z]{3,})+|[A-Z]{3,}|v\d+|[\x80-\xf7]+"
)
_PLAIN = re.compile(rb"[a-z]{1,8}(?:[_.-][a-z]{1,8})?")
# What may follow "session" or "token" without being the secret itself.
_AUTH_WORDS = re.compile(
    rb"(?:(?:sessions?|tokens?|expires|expirations|index|locks?|data|count|active|users?|store|keys?"
    rb"|access|refresh|blacklist|denylist|revoked|email|phone|password|reset|verification)[_.-]?)*"
)
_SECRET_WORD = re.compile(rb"(?<![a-z])(sess|session|token|reset|otp)([_.-])([a-z]{10,})\Z")
_GLUED_MARKER = re.compile(rb"(?:lock|mutex|session|token)(?=[A-Z0-9]|[a-z]++[A-Z0-9])")
_LOCK_SUFFIX = re.compile(rb"[_.~-](?:lock|mutex)\Z")
_STEMS = re.compile(rb"[A-Za-z]*\xfd")
_ADJACENT = re.compile(rb"[\xfe\xff](?:[^0-9A-Za-z\x80-\xff{}\[\]()]*[\xfe\xff])+")
_FACET_VALUE = re.compile(rb"(=(?<=[a-z]=)[\w-]++(?=[:&/|,;]|\Z))")
_CELERY_BINDING = b"_kombu.binding"
_TOKEN_DELIMITERS = b"-_+/="


def shortened(keys: list[bytes]) -> list[bytes]:
    """Without the middle of a long name, or the values in a list of facets such as `a=x:b=y`."""
    keys = abridged(keys)
    if b"=" not in b"".join(keys):
        return keys
    return [_without_facets(key) if key.count(b"=") > 1 else key for key in keys]


def _without_facets(key: bytes) -> bytes:
    parts = _FACET_VALUE.split(key)
    if len(parts) > 3:
        parts[1::2] = map(_facet_value, parts[1::2])
    return b"".join(parts)


@lru_cache(maxsize=16_384)
def _facet_value(value: bytes) -> bytes:
    """A marker stays, as in `kind=lock`."""
    return value if marker_in(value) else b"=" + ID


def squeeze(keys: list[bytes]) -> list[bytes]:
    """Replace the commonest ids in one pass, so that most names of a family become equal."""
    keys = shortened(keys)
    squeezed = _COMMON_IDS.sub(ID, b"\n".join(keys)).split(b"\n")
    if len(squeezed) == len(keys):
        return squeezed
    return [_COMMON_IDS.sub(ID, key) for key in keys]


def shape_of(squeezed: bytes) -> bytes:
    # An address, a URL or free text would take a lock's suffix along.
    if squeezed.endswith((b"lock", b"mutex")) and (lock := _LOCK_SUFFIX.search(squeezed[-6:])):
        name = squeezed.removesuffix(lock[0])
        if not (lock[0].startswith(b"-") and 32 in name):
            return _shape(name) + lock[0]
    return _shape(squeezed)


def _shape(squeezed: bytes) -> bytes:
    prefix, colon, last = squeezed.rpartition(b":")
    if colon and _SIMPLE.fullmatch(squeezed):  # a fast way to the same answer, for most tokens
        head, secret = _simple_prefix(prefix)
        return head + _later_segment(last, secret, True)
    head, name = b"", squeezed
    if name[:1] == b"\xac" and (java := _JAVA_STRING.match(name)):
        head, name = name[:5] + ID, name[java.end() :]
    elif name[:1] == b":" and (django := _DJANGO_VERSION.match(name)):
        head, name = django[0], name[django.end() :]
    elif name.startswith(_CELERY_BINDING):  # one for each queue and worker
        return _CELERY_BINDING + ID
    if _NOT_PLAIN_ASCII.search(name) and not _is_text(name):
        name = _cut_binary(name)
    if name.count(b"://"):
        name = words.URL.sub(ID, name)
    if name.count(b"::") or name.count(b":") >= 7:
        name = words.IPV6.sub(ID, name)
    return head + _segments(name)


def _segments(name: bytes, *, whole: bool = True) -> bytes:
    first, *rest = name.split(b":")
    segments = [_segment(first, True)]
    for place, segment in enumerate(rest, 1):
        secret = ends_in_secret_marker(segments[-1])
        segments.append(_later_segment(segment, secret, whole and place == len(rest)))
    return b":".join(segments)


@lru_cache(maxsize=1024)
def _simple_prefix(prefix: bytes) -> tuple[bytes, bool]:
    shape = _segments(prefix, whole=False)
    return shape + b":", ends_in_secret_marker(shape.rpartition(b":")[2])


def _later_segment(segment: bytes, after_secret_marker: bool, last: bool) -> bytes:
    if 32 in segment:
        return TEXT
    if after_secret_marker and not (
        _AUTH_WORDS.fullmatch(segment) or (not last and _is_plain(segment))
    ):
        return ID
    return ID if 46 in segment and words.HOST.fullmatch(segment) else _segment(segment, False)


def _is_text(name: bytes) -> bool:
    text = name.replace(ID, b"")
    controls = len(text) - len(text.translate(None, bytes(range(32))))
    # Celery and Symfony use two control bytes as delimiters.
    return controls <= 2 and 0 not in text and text.decode(errors="ignore").encode() == text


def _cut_binary(name: bytes) -> bytes:
    """A binary id can hold any byte, delimiters too, so it takes the rest of the name."""
    first, colon, _ = name.partition(b":")
    if colon and first.isascii() and 0 not in first:
        # Whole words only: the id's first bytes may happen to be printable.
        kept = re.match(rb"[^:]*:(?:[a-z_.-]{3,}:|[0-9\xff]+:)*", name)
    else:
        kept = re.match(rb"(?:[A-Za-z]{2,}[_./|#-])*", name)
    return (kept[0] if kept else b"") + ID


def _is_plain(segment: bytes) -> bool:
    return bool(_PLAIN.fullmatch(segment) and words.vowel_share(segment) >= 0.2)


@lru_cache(maxsize=4096)
def _segment(segment: bytes, first: bool) -> bytes:
    if segment.isalnum():
        return _word(segment)[0]
    if secret := _SECRET_WORD.search(segment):
        segment = segment if _AUTH_WORDS.fullmatch(secret[3]) else segment[: secret.start(3)] + ID
    if 64 in segment or b"%40" in segment:
        segment = words.EMAIL.sub(_prefixed_address if first else ID, segment)
    if segment.count(b"-") >= 4:
        segment = _UPPER_UUID.sub(ID, segment)
    segment = re.sub(rb"(?s)\?.+", b"?" + ID, segment) if 63 in segment else segment
    if len(segment) >= 14 and not segment.islower():
        segment = _BASE64_RUN.sub(_one_word_if_random, segment)
    parts = words.WORD.split(segment)  # delimiters at even places, words at odd ones
    judged = [_word(word) for word in parts[1::2]]
    parts[1::2] = [shape for shape, _ in judged]
    if any(random for _, random in judged):
        _swallow_token(parts, [2 * n + 1 for n, (_, random) in enumerate(judged) if random])
    shape = _collapse(b"".join(parts))
    if shape[:1] == ID and (marker := _GLUED_MARKER.match(segment)):
        return marker[0] + STEM + shape[1:]
    return shape[1:] if shape[:2] in (b"-" + ID, b"+" + ID) else shape  # a number's sign


def _one_word_if_random(run: re.Match[bytes]) -> bytes:
    """Its delimiters can cut a token into pieces that each look harmless."""
    return re.sub(rb"[_+-]", b"0", run[0]) if words.mixes_cases(run[0]) else run[0]


def _prefixed_address(email: re.Match[bytes]) -> bytes:
    prefix = re.match(rb"[a-z]{2,12}(?=[_-])", email[0])
    return prefix[0] + STEM if prefix else ID


def _word(word: bytes) -> tuple[bytes, bool]:
    """Its shape, and whether it is part of a random token."""
    if word.isalpha():
        if not words.looks_random(word):
            return word, False
    elif word.endswith(STEM) or words.is_term(word) or words.NUMBERED_NAME.fullmatch(word):
        return word, False
    elif numbered := _LETTERS_THEN_DIGITS.fullmatch(word):
        letters = numbered[1]
        if not letters.isascii() or (
            len(letters) >= 3
            and _CLEAN.fullmatch(letters)
            and words.vowel_share(letters) >= 0.2
            and not (words.is_hex(letters) or words.looks_random(letters))
        ):
            return letters + ID, False
        if len(letters) <= 12:
            return letters + STEM, False
    elif not word.translate(None, b"0123456789\xff"):
        return ID, False
    elif len(word.translate(None, b"0123456789\xff")) == len(word):
        return word, False  # letters of another alphabet
    stem = _STEM.match(word)
    return (stem[0] + STEM if stem else ID), len(word) >= 6


def _swallow_token(parts: list[bytes], random_at: list[int]) -> None:
    """base64 has delimiters of its own. Make one wildcard of the pieces that they separate."""

    def joins(delimiter: int, word: int) -> bool:
        if not 0 < word < len(parts) or parts[delimiter].strip(_TOKEN_DELIMITERS):
            return False
        return not _CLEAN.fullmatch(parts[word])

    start, end = random_at[0], random_at[-1]
    while joins(start - 1, start - 2):
        start -= 2
    while joins(end + 1, end + 2):
        end += 2
    if end > start and not any(len(w) > 5 and _CLEAN.fullmatch(w) for w in parts[start:end:2]):
        parts[start : end + 1] = [ID] + [b""] * (end - start)
    if not parts[start - 1].strip(_TOKEN_DELIMITERS):
        parts[start - 1] = parts[start - 1][:1] if start > 1 else b""
    if not parts[end + 1].strip(_TOKEN_DELIMITERS):
        parts[end + 1] = parts[end + 1][-1:] if end + 2 < len(parts) else b""


def _collapse(shape: bytes) -> bytes:
    return _ADJACENT.sub(lambda run: OPEN if OPEN in run[0] else ID, shape)


def drop_stems(shape: bytes) -> bytes:
    return _collapse(_STEMS.sub(ID, shape)) if STEM in shape else shape


def canonical(shape: bytes) -> bytes:
    """One spelling for all the shapes that have the same pattern."""
    return _collapse(drop_stems(shape).replace(OPEN, ID))


def to_pattern(shape: bytes) -> str:
    return globs.to_text(b"*".join(map(globs.quote, canonical(shape).split(ID))))


def pattern_of(key: bytes) -> str:
    """The glob of a key's family, as far as this one name shows it."""
    return _pattern_of_squeezed(squeeze([key])[0])


@lru_cache(maxsize=4096)
def _pattern_of_squeezed(squeezed: bytes) -> str:
    return to_pattern(shape_of(squeezed))
