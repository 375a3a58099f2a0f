"""How to reach each server behind an address: which login, and which name on its certificate."""

import ipaddress
import ssl
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from cachectl.errors import UsageError
from cachectl.protocol.address import Endpoint, RedisAddress, Tls


def of_member(address: RedisAddress, member: Endpoint, entry: Endpoint) -> RedisAddress:
    """Nodes announce IP addresses, while their certificates carry the name that was typed."""
    if address.tls and not address.tls.sni and _is_ip(member.host) and not _is_ip(entry.host):
        return replace(address, tls=replace(address.tls, sni=entry.host))
    return address


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def may_lie_beyond_a_tunnel(address: RedisAddress, endpoint: Endpoint) -> bool:
    """Whether it was announced by a server that is reached on this machine, and is not mapped."""
    if endpoint in address.endpoints or address.route(endpoint) != endpoint:
        return False
    host = address.endpoints[0].host
    is_local = host == "localhost" or (_is_ip(host) and ipaddress.ip_address(host).is_loopback)
    return is_local or bool(address.tunnels)


def of_sentinel(address: RedisAddress) -> RedisAddress:
    """With its own login, or else none until it asks for one: often it shares the server's."""
    spare = None if address.sentinel_password else (address.username, address.password)
    login = address.sentinel_username, address.sentinel_password
    return replace(address, db=0, username=login[0], password=login[1], spare_login=spare)


def after_refusal(address: RedisAddress, text: str) -> RedisAddress | None:
    """The address to try next, given the error reply to its login."""
    if "without any password" in text and address.password:
        return replace(address, password=None)  # it needs none, or needs none yet
    if address.spare_login and address.spare_login[1] and "uthentication required" in text:
        username, password = address.spare_login
        return replace(address, username=username, password=password, spare_login=None)
    return None


def primary_query(address: RedisAddress) -> tuple[bytes, bytes, str]:
    return b"SENTINEL", b"GET-MASTER-ADDR-BY-NAME", address.service or ""


def verifying_context(
    cafile: str | None, capath: str | None = None, cadata: str | None = None
) -> ssl.SSLContext:
    """It checks the chain, the dates and the name, alike on every version of Python."""
    context = ssl.create_default_context(cafile=cafile, capath=capath, cadata=cadata)
    # From 3.13 Python also wants extensions that Memorystore's and other authorities leave out.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def tls_context(tls: Tls) -> ssl.SSLContext:
    """Made again when a file changes, since a service outlives its certificates."""
    paths = [Path(path) for path in (tls.cacert, tls.capath, tls.cert, tls.key) if path]
    for path in paths:
        if not path.exists():
            raise UsageError(f"there is no file {path}, which TLS needs")
    return _context(tls, tuple(path.stat().st_mtime_ns for path in paths))


@lru_cache(maxsize=32)
def _context(tls: Tls, _changed_at: tuple[int, ...]) -> ssl.SSLContext:
    if tls.key and not tls.cert:
        raise UsageError("a TLS key needs its certificate")
    problem = "the TLS authority is not a readable PEM certificate"
    try:
        context = verifying_context(tls.cacert, tls.capath, tls.cadata)
        context.check_hostname = tls.check_hostname and not tls.insecure
        context.verify_mode = ssl.CERT_NONE if tls.insecure else ssl.CERT_REQUIRED
        problem = "the TLS client files are not a PEM certificate and its key"
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, tls.key_password or "")
        problem = "ssl_ciphers or ssl_min_version names nothing that OpenSSL has"
        if tls.ciphers:
            context.set_ciphers(tls.ciphers)
        context.minimum_version = ssl.TLSVersion(tls.min_version or context.minimum_version)
    except (OSError, ValueError) as error:
        raise UsageError(problem) from error
    return context
