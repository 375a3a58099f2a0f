"""A user's URLs and headers, and a client that sends them nowhere else."""

import base64
import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from cachectl import __version__
from cachectl.errors import UsageError
from cachectl.keynames.urls import shown_url
from cachectl.protocol.connecting import verifying_context

Header = tuple[str, str]
_HEADER = re.compile(r"([!#$%&'*+.^_`|~0-9A-Za-z-]+)[ \t]*:([^\0-\x08\n-\x1f\x7f\ud800-\udfff]*)")
QUOTE_IT = "Put each header in quotes: --header 'Name: value'."
_MOST_HEADERS, _LONGEST_FIELD = 20, 1 << 16
_MOST_BODY_BYTES = 8 << 20
GONE = (404, 410)
# They would give a GET a body, or make it something else.
_REFUSED = re.compile(
    r"(?i)content-length|transfer-encoding|upgrade|expect|x-(http-)?method(-override)?"
)


@dataclass(frozen=True)
class HttpOptions:
    headers: tuple[Header, ...] = field(default=(), repr=False)
    timeout_s: float = 10
    cacert: str | None = None
    insecure: bool = False

    def tls(self) -> ssl.SSLContext | bool:
        try:
            return not self.insecure and verifying_context(self.cacert)
        except OSError as error:
            raise UsageError(f"cannot read a certificate from {self.cacert}") from error

    def check(self, *urls: str) -> None:
        self.tls()
        for number, url in enumerate(urls, 1):
            if self.headers and not re.match(r"(?i)\s*https?://", url):
                # It may be the rest of a header that the shell split, so it is not shown.
                raise UsageError(f"URL {number} does not begin with http:// or https://", QUOTE_IT)
            if login_in(url) and any(name.lower() == "authorization" for name, _ in self.headers):
                raise UsageError("give a login in the URL or an Authorization header, not both")


def parse_url(text: str) -> URL:
    """Without its login, which `login_in` makes a header of."""
    return _parsed(text).with_user(None)


def login_in(text: str) -> list[Header]:
    url = _parsed(text)
    login = unquote_to_bytes(f"{url.raw_user or ''}:{url.raw_password or ''}")
    return [("Authorization", f"Basic {base64.b64encode(login).decode()}")] if login != b":" else []


def _parsed(text: str) -> URL:
    """Escapes stay as they were typed, since a signature may cover them."""
    text = text.strip().partition("#")[0]
    try:
        url = URL(text)
        if url.scheme in ("http", "https") and url.host and url.port:
            return URL(text, encoded=True) if re.fullmatch(r"[!-~]*", text) else url
    except ValueError:
        pass
    raise UsageError(
        f"'{shown_url(text)}' is not a URL", "It looks like https://shop.example/page."
    )


def read_headers(given: Sequence[str]) -> tuple[Header, ...]:
    """Each is `Name: value`, or `@FILE` with one on each line. No error quotes one."""
    lines = [line for each in given for line in (_lines(each[1:]) if each[:1] == "@" else [each])]
    if len(lines) > _MOST_HEADERS:
        raise UsageError(f"--header can be given at most {_MOST_HEADERS} times")
    headers = []
    for number, line in enumerate(lines, 1):
        if not (match := _HEADER.fullmatch(line.strip())):
            raise UsageError(f"header {number} is not of the form 'Name: value', on one line")
        if not match[2].strip():
            raise UsageError(f"header {number} has no value", QUOTE_IT)
        if _REFUSED.fullmatch(match[1]):
            raise UsageError(f"the header {match[1]} cannot go with a plain GET")
        headers.append((match[1], match[2].strip()))
    return tuple(headers)


def _lines(path: str) -> list[str]:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_FIELD + 1)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", "it is not UTF-8")
        raise UsageError(f"--header: cannot read {path}: {why}") from error
    if len(text) > _LONGEST_FIELD:
        raise UsageError(f"--header: {path} is larger than 64 KiB")
    return [line for line in text.split("\n") if line.strip()]


def open_session(options: HttpOptions) -> aiohttp.ClientSession:
    """It keeps no cookie, uses no proxy and unpacks no body. Pass `allow_redirects=False` to it."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=options.tls()),
        headers={"User-Agent": f"cachectl/{__version__}"},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=options.timeout_s, ceil_threshold=float("inf")),
        auto_decompress=False,
        max_field_size=_LONGEST_FIELD,
    )


def visitors_headers(options: HttpOptions, url: str) -> tuple[Header, ...]:
    """The user's own, the URL's login, and the encoding that any browser asks for."""
    own = (*options.headers, *login_in(url))
    asks = any(name.lower() == "accept-encoding" for name, _ in own)
    return own if asks else (*own, ("Accept-Encoding", "gzip"))


async def status_of(session: aiohttp.ClientSession, url: URL, headers: Sequence[Header]) -> int:
    """It reads the body too, since a service may still be loading while it sends that."""
    async with session.get(url, headers=headers, allow_redirects=False) as response:
        left = _MOST_BODY_BYTES
        while left > 0 and (piece := await response.content.readany()):
            left -= len(piece)
    return response.status


def why_failed(error: Exception) -> str:
    """Not the error's own text, which can quote the URL and the reply."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            why = getattr(error.certificate_error, "verify_message", "").rstrip(".")
            return f"its certificate is not trusted ({why})"
        case aiohttp.ClientSSLError():
            return "TLS could not be set up"
        case aiohttp.ClientConnectorDNSError():
            return "its host is not known"
        case aiohttp.ClientConnectorError() if error.errno:
            return f"no connection ({os.strerror(error.errno).lower()})"
        case TimeoutError():
            return "no answer in time"
        case aiohttp.ClientResponseError():
            return "its answer is not valid HTTP"
    return "the connection was lost"
