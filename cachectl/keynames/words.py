"""Tells the words in key names from the ids, tokens and addresses."""

import re

# No UTF-8 text holds these bytes, so they can stand for wildcards inside a name.
ID = b"\xff"  # an id, known from its spelling
OPEN = b"\xfe"  # words that grouping found to be values
STEM = b"\xfd"  # an id; the letters before it are either a prefix or its own start
TEXT = OPEN + b" " + OPEN  # words with spaces, such as a search

WORD = re.compile(rb"([0-9A-Za-z\x80-\xff]+)")
EMAIL = re.compile(
    rb"(?<![\w.+'\x80-\xff-])[\w.+'\x80-\xff-]++(?:@|%40)[\w\x80-\xff-]++(?:\.[\w\x80-\xff-]+)*"
)
HOST = re.compile(
    rb"(?:[a-z0-9\xff-]+\.)+(?:com|net|org|io|co|dev|info|edu|gov|uk|de|fr|nl|jp|cn|ru|br|au|ca|eu)"
)
# `cache2` is a name. Only grouping can tell that `tenant2` is one of many.
NUMBERED_NAME = re.compile(rb"(?<![0-9A-Za-z])([a-z]{2,12})\d(?![0-9A-Za-z])")
URL = re.compile(rb"(?<![a-z])[a-z]++://.*?(?=:[a-z]+\Z|\Z)", re.DOTALL)
# The first group must hold a digit or be a local prefix, to leave `feed::42` alone.
IPV6 = re.compile(
    rb"(?i)(?<![0-9a-z])(?:(?:(?=[a-f]{0,3}[0-9\xff]|f[cdef][0-9a-f]{2}:)G(?::G){0,5}|(?<!\w))"
    rb"::(?:G(?::G){0,5})?|G(?::G){7})(?![0-9a-z])".replace(b"G", rb"[0-9a-f\xff]{1,4}")
)

_TERMS = re.compile(
    rb"(?i)v\d{1,2}|s3|ec2|h[23]|i18n|l10n|a11y|k8s|[bcep]2[bcep]|2fa|oauth[12]|auth0|md5"
    rb"|sha\d{1,3}|utf8|ipv[46]|base64|mp[34]|m3u8|ga4|web3|3ds?"
)
_HUMP = re.compile(rb"[a-z][A-Z]")
_NOT_VOWELS = bytes(set(range(256)) - set(b"aeiouyAEIOUY"))
_NOT_UPPER = bytes(byte for byte in range(256) if not 65 <= byte <= 90)
_NOT_LOWER = bytes(byte for byte in range(256) if not 97 <= byte <= 122)
_ODD_CAPITAL = re.compile(
    rb"[a-z0-9](?!(?:By|Id|Of|To|In|On|All|And|Api|For|Get|Key|Map|Set|Top|Url)(?![a-z]))"
    rb"[A-Z](?![a-z]{3})|[A-Z][A-Z0-9][a-z]|(?!Id)[A-Z][a-z][0-9_-]"
)
_HEX_LETTERS = re.compile(rb"[a-f]*|[A-F]*")


def is_term(word: bytes) -> bool:
    """A word that has digits and is no id: `v2`, `oauth2`."""
    return _TERMS.fullmatch(word) is not None


def is_hex(letters: bytes) -> bool:
    return _HEX_LETTERS.fullmatch(letters) is not None


def vowel_share(letters: bytes) -> float:
    """About 0.4 in words, and 0.23 in random letters."""
    return len(letters.translate(None, _NOT_VOWELS)) / len(letters)


def mixes_cases(run: bytes) -> bool:
    """base64 has as many capitals as small letters, anywhere. Names have few, or whole words."""
    if len(run) < 14:
        return False
    capitals, small = (len(run.translate(None, others)) for others in (_NOT_UPPER, _NOT_LOWER))
    odd_places = len(_ODD_CAPITAL.findall(run))
    return min(capitals, small) >= 0.15 * len(run) and odd_places * 12 >= len(run) + 10


def looks_random(letters: bytes) -> bool:
    if len(letters) < 6:
        return False
    if mixes_cases(letters):
        return True
    if len(letters) > 6 and is_hex(letters):
        return True
    humps = len(_HUMP.findall(letters))
    if humps >= 4 and humps * 4.5 > len(letters):
        return True
    if len(letters) >= 28 and not humps:
        return True
    return (humps >= 2 or len(letters) >= 20) and vowel_share(letters) < 0.27
