"""Where a Redis is and how to log in, read from a URL. Each option is obeyed or refused."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from cachectl.errors import UsageError, did_you_mean
from cachectl.protocol.providers import PROVIDERS, Provider
from cachectl.protocol.tokens import Password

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
    check_hostname: bool = True
    capath: str | None = None
    cadata: str | None = field(default=None, repr=False)
    key_password: str | None = field(default=None, repr=False)
    ciphers: str | None = None
    min_version: int | None = None


@dataclass(frozen=True)
class RedisAddress:
    """With `service`, the endpoints are Sentinels. Otherwise there is one, the server."""

    endpoints: tuple[Endpoint, ...]
    db: int = 0
    username: str | None = None
    password: Password | None = field(default=None, repr=False)
    tls: Tls | None = None
    service: str | None = None
    sentinel_username: str | None = None
    sentinel_password: str | None = field(default=None, repr=False)
    spare_login: tuple[str | None, Password | None] | None = field(default=None, repr=False)
    client_name: str | None = None
    keepalive: bool = True
    timeout_s: float | None = None
    connect_timeout_s: float | None = None
    provider_id: str | None = None
    # Addresses that a cluster or a Sentinel announces, each with the tunnel that leads to it.
    tunnels: tuple[tuple[Endpoint, Endpoint], ...] = ()
    # For the library's pool. The commands keep none.
    max_connections: int | None = None
    health_check_interval_s: float | None = None

    @property
    def provider(self) -> Provider | None:
        return PROVIDERS.get(self.provider_id or "")

    @property
    def name(self) -> str:
        """The host name that its owner knows it by, even through a tunnel."""
        return (self.tls and self.tls.sni) or self.endpoints[0].host

    def route(self, endpoint: Endpoint) -> Endpoint:
        """Where to connect, to reach `endpoint`."""
        return dict(self.tunnels).get(Endpoint(endpoint.host.lower(), endpoint.port), endpoint)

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
    query = parse_qsl(query_text, keep_blank_values=True)
    sentinel = scheme.endswith("+sentinel")
    service = None
    if scheme == "unix":
        if hosts or not path:
            raise UsageError("a unix URL needs an absolute path, as in unix:///run/redis.sock")
        endpoints: tuple[Endpoint, ...] = (Endpoint("/" + unquote(path)),)
        path = ""
    elif "@" in path or "@" in "".join(name for name, _ in query):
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
    secure = scheme.partition("+")[0] in ("rediss", "valkeys")
    given, tls = _options(query, secure=secure, sentinel=sentinel)
    db = given.pop("db", None) or path.rstrip("/") or "0"
    if not re.fullmatch(r"[0-9]{1,9}", db):
        raise UsageError("the database in the Redis URL is not a number", _EXAMPLE)
    given["username"] = unquote(username) or given.get("username")
    given["password"] = unquote(password) or given.get("password")
    named = unquote(service) if service else None
    return RedisAddress(
        endpoints, int(db), tls=Tls(**tls) if secure else None, service=named, **given
    )


def _endpoint(text: str, default_port: int) -> Endpoint:
    match = _HOST.fullmatch(text)
    if not match or not 0 < int(match[3] or default_port) < 65_536:
        raise UsageError("the Redis URL has a bad host or port", _EXAMPLE)
    return Endpoint(match[1] or match[2] or "127.0.0.1", int(match[3] or default_port))


def parse_tunnels(text: str) -> tuple[tuple[Endpoint, Endpoint], ...]:
    """Such as `10.0.0.2:6379=127.0.0.1:7002,10.0.0.3:6379=7003`."""
    tunnels: dict[Endpoint, Endpoint] = {}
    for pair in text.split(","):
        far, _, near = (side.strip() for side in pair.lower().partition("="))
        near = f":{near}" if near.isdigit() else near
        try:
            if not far or ":" not in near:
                raise ValueError
            announced, tunnel = _endpoint(far, 6379), _endpoint(near, 0)
        except ValueError:
            raise UsageError(
                "each map entry must be ANNOUNCED_ADDRESS=TUNNEL_ADDRESS",
                "It looks like 10.0.0.2:6379=127.0.0.1:7002.",
            ) from None
        if tunnels.setdefault(announced, tunnel) != tunnel:
            raise UsageError(f"{announced} is mapped to two places")
    if len(set(tunnels.values())) < len(tunnels):
        raise UsageError("two addresses are mapped to one place", "Each needs a tunnel of its own.")
    return tuple(tunnels.items())


def _seconds(text: str) -> float:
    if not 0 <= float(text) <= 86_400:
        raise ValueError
    return float(text)


def _one_of(meanings: dict[str, Any]) -> Callable[[str], Any]:
    return lambda text: meanings[text.lower().removeprefix("cert_")]


_NO = dict.fromkeys(("false", "f", "no", "n", "0"), False)
_switch = _one_of(_NO | dict.fromkeys(("true", "t", "yes", "y", "1"), True))
# redis-py's names, so that an application's URL works as it is: each one's field and reader.
_Options = dict[str, tuple[str | None, Callable[[str], Any]]]
_TLS_OPTIONS: _Options = {
    "ssl_ca_certs": ("cacert", str),
    "ssl_ca_path": ("capath", str),
    "ssl_ca_data": ("cadata", str),
    "ssl_certfile": ("cert", str),
    "ssl_keyfile": ("key", str),
    "ssl_password": ("key_password", str),
    "ssl_ciphers": ("ciphers", str),
    "ssl_min_version": ("min_version", int),
    # For a client, OpenSSL takes "optional" to mean "required".
    "ssl_cert_reqs": ("insecure", _one_of({"none": True, "optional": False, "required": False})),
    "ssl_check_hostname": ("check_hostname", _switch),
    "sni": ("sni", str),
}
_OPTIONS: _Options = {
    **{name: (name, str) for name in ("db", "username", "password", "client_name")},
    **{name: (name, str) for name in ("sentinel_username", "sentinel_password")},
    "socket_timeout": ("timeout_s", _seconds),
    "socket_connect_timeout": ("connect_timeout_s", _seconds),
    "socket_keepalive": ("keepalive", _switch),
    "max_connections": ("max_connections", int),
    "health_check_interval": ("health_check_interval_s", _seconds),
    "provider": ("provider_id", _one_of({id_: id_ for id_ in PROVIDERS})),
    "map": ("tunnels", parse_tunnels),
    # These hold already: no raw reply is returned, and nothing is retried.
    "decode_responses": (None, _switch),
    "protocol": (None, _one_of({"2": 2})),
    "retry_on_timeout": (None, _one_of(_NO)),
}
URL_OPTIONS = (*_OPTIONS, *_TLS_OPTIONS)


def _options(
    query: list[tuple[str, str]], *, secure: bool, sentinel: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of the address, and those of its TLS."""
    fields: tuple[dict[str, Any], dict[str, Any]] = {}, {}
    known = _OPTIONS | _TLS_OPTIONS
    for name, text in query:
        if name not in known:
            plain = re.fullmatch("[a-z_]{1,40}", name) and "@" not in text  # or it is a password
            what = f"the option '{name}'" if plain else "an option"
            hint = did_you_mean(name, known) if plain else _EXAMPLE
            raise UsageError(f"the Redis URL has {what}, which cachectl cannot obey", hint)
        if name in _TLS_OPTIONS and not secure:
            raise UsageError(f"'{name}' needs a URL that starts with rediss")
        if name.startswith("sentinel_") and not sentinel:
            raise UsageError(f"'{name}' needs a URL that starts with redis+sentinel")
        if any(other == name and value != text for other, value in query):
            raise UsageError(f"the Redis URL gives '{name}' twice")
        field_name, read = known[name]
        try:
            value = read(text) if text else None
        except UsageError:
            raise
        except (KeyError, ValueError):
            raise UsageError(
                f"cachectl cannot obey this value of '{name}' in the Redis URL"
            ) from None
        if field_name and text:
            fields[name in _TLS_OPTIONS][field_name] = value
    return fields
