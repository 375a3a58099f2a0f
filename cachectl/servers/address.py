"""Where a Redis is and how to log in, read from a URL."""

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote

from cachectl.errors import UsageError, did_you_mean

DEFAULT_URL = "redis://127.0.0.1:6379/0"
_SCHEMES = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel", "valkey", "valkeys")
_HOST = re.compile(r"(?:\[([0-9A-Za-z:.%]+)\]|([\w.-]*))(?::(\d{1,5}))?")
_EXAMPLE = (
    "A URL looks like redis://user:password@host:6379/0. "
    "In a password, write / ? # and % as %2F %3F %23 and %25."
)


@dataclass(frozen=True)
class Endpoint:
    """A host and port, or with port 0 the path of a unix socket."""

    host: str
    port: int = 0

    def __str__(self) -> str:
        if not self.port:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Tls:
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None
    sni: str | None = None
    insecure: bool = False


@dataclass(frozen=True)
class RedisAddress:
    """With `service`, the endpoints are Sentinels. Otherwise there is one, the server."""

    endpoints: tuple[Endpoint, ...]
    db: int = 0
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: Tls | None = None
    service: str | None = None
    sentinel_username: str | None = None
    sentinel_password: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        """The URL without its passwords."""
        user = f"{quote(self.username, safe='')}@" if self.username else ""
        first = self.endpoints[0]
        if not first.port:
            return f"unix://{user}{quote(first.host)}" + (f"?db={self.db}" if self.db else "")
        scheme = "rediss" if self.tls else "redis"
        if self.service is None:
            return f"{scheme}://{user}{first}/{self.db}"
        hosts = ",".join(map(str, self.endpoints))
        return f"{scheme}+sentinel://{user}{hosts}/{quote(self.service, safe='')}/{self.db}"


def parse_url(url: str) -> RedisAddress:
    """No error quotes the URL, because a mistyped one can hold a password anywhere."""
    scheme, found, rest = url.strip().partition("://")
    scheme = scheme.lower()
    if not found or not re.fullmatch(r"[a-z+]{1,20}", scheme):
        raise UsageError("the Redis URL has no scheme", _EXAMPLE)
    if scheme not in _SCHEMES:
        raise UsageError(f"'{scheme}' is not a Redis URL scheme", did_you_mean(scheme, _SCHEMES))
    rest, _, query_text = rest.partition("?")
    authority, _, path = rest.partition("/")
    login, _, hosts = authority.rpartition("@")
    username, _, password = login.partition(":")
    query = dict(parse_qsl(query_text))
    sentinel = scheme.endswith("+sentinel")
    service = None
    if scheme == "unix":
        if hosts or not path:
            raise UsageError("a unix URL needs an absolute path, as in unix:///run/redis.sock")
        endpoints: tuple[Endpoint, ...] = (Endpoint("/" + unquote(path)),)
        path = ""
    elif "@" in path or ("@" in query_text and not query):
        raise UsageError("the Redis URL has an unescaped character in its password", _EXAMPLE)
    else:
        names = hosts.split(",") if sentinel else [hosts]
        endpoints = tuple(_endpoint(name, 26379 if sentinel else 6379) for name in names)
    if sentinel:
        service, _, path = path.partition("/")
        if not service:
            raise UsageError(
                "the Sentinel URL names no service",
                "It looks like redis+sentinel://host:26379,host:26379/service/0.",
            )
    db = query.get("db") or path.rstrip("/") or "0"
    if not re.fullmatch(r"[0-9]{1,9}", db):
        raise UsageError("the database in the Redis URL is not a number", _EXAMPLE)
    return RedisAddress(
        endpoints,
        int(db),
        unquote(username) or query.get("username"),
        unquote(password) or query.get("password"),
        _tls(query) if scheme.partition("+")[0] in ("rediss", "valkeys") else None,
        unquote(service) if service else None,
        query.get("sentinel_username"),
        query.get("sentinel_password"),
    )


def _endpoint(text: str, default_port: int) -> Endpoint:
    match = _HOST.fullmatch(text)
    if not match or not 0 < int(match[3] or default_port) < 65_536:
        raise UsageError("the Redis URL has a bad host or port", _EXAMPLE)
    return Endpoint(match[1] or match[2] or "127.0.0.1", int(match[3] or default_port))


def _tls(query: dict[str, str]) -> Tls:
    """redis-py's parameter names, so that an application's URL works as it is."""
    return Tls(
        cacert=query.get("ssl_ca_certs"),
        cert=query.get("ssl_certfile"),
        key=query.get("ssl_keyfile"),
        insecure=query.get("ssl_cert_reqs", "").lower() in ("none", "cert_none"),
    )
