"""URLs for reports: enough to tell which page is meant, and no login, token or address."""

import re
from urllib.parse import unquote_to_bytes

from cachectl.keynames.masking import mask
from cachectl.text import printable

_HIDDEN = "<hidden>"
_PARTS = re.compile(r"(?s)(\w+://)?(?:[^/?#]*@)?([^/?#]*)([^?#]*)(\??)([^#]*)")
_SECRET_NAME = re.compile(
    r"(?i)token|key|sig|secret|pass|pw|auth|sess|sid|code|otp|pin|user|name|jwt|cred|ticket|hash"
    r"|nonce|invit|access|login|mail|reset|verif|confirm"
)
_MIXED = re.compile(r"(?=\w*\d)(?=\w*[a-z])(?=\w*[a-z\d][A-Z])[A-Za-z\d]{8,}")
_PLAIN_VALUE = re.compile(r"\d{0,9}|[a-z_-]{1,12}|\{id\}|<\w+>|\w{0,12}\*")
_SHORTEST_TOKEN = 16
_LONGEST = 300


def shown_url(text: str) -> str:
    """Showing it twice changes nothing."""
    parts = _PARTS.match(text.strip())
    assert parts  # each part may be empty
    scheme, host, path, mark, query = parts.groups("")
    if "@" in path + query and not re.fullmatch(r"[^:]*(:\d*)?|\[.*", host):
        return f"{scheme}{_HIDDEN}"  # a password with a slash in it
    path = "/".join(map(_segment, path.split("/")))
    query = "&".join(map(_parameter, query.split("&")))
    return printable(f"{scheme}{host}{path}{mark}{query}"[:_LONGEST])


def _segment(text: str) -> str:
    text, semicolon, _ = text.partition(";")  # as in ;jsessionid=
    raw = unquote_to_bytes(text.encode(errors="replace"))
    is_words = re.fullmatch(r"(?:(?:[a-z]{1,15}\d{0,4}|\d{1,9})(?:[._-]|\*?$))+", text)
    if _MIXED.fullmatch(text):
        text = _HIDDEN
    elif b"@" in raw or (len(raw) >= _SHORTEST_TOKEN and not is_words):
        text = masked if "<" in (masked := mask(raw)) else text
    return text + (f";{_HIDDEN}" if semicolon else "")


def _parameter(text: str) -> str:
    name, equals, value = text.partition("=")
    if not equals:
        return name if _PLAIN_VALUE.fullmatch(name) else _HIDDEN
    plain = value == "{id}" or (_PLAIN_VALUE.fullmatch(value) and not _SECRET_NAME.search(name))
    return f"{_segment(name)}={value if plain else _HIDDEN}"
