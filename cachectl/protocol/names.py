"""The keys, channels and script arguments that cachectl uses on a server."""

import functools
import hashlib
from importlib.resources import files

OWN = "cachectl:"
OWN_PREFIX = OWN.encode()
# Indexes, so that nobody need SCAN: the running processes' reports, and the filters' names.
CLIENTS_KEY = OWN_PREFIX + b"clients"
FILTERS_KEY = OWN_PREFIX + b"blooms"
TAG_PREFIX, COUNTER_PREFIX = f"{OWN}tag:", OWN_PREFIX + b"counter:"
BUS_GRANT = f"grant +publish +subscribe &{OWN}bus:*"


def bus_channel(db: int) -> bytes:
    """Channels are shared by all databases, so the name says which."""
    return b"%bbus:%d" % (OWN_PREFIX, db)


def confirm_channel(db: int) -> bytes:
    return bus_channel(db) + b":confirm"


@functools.lru_cache(maxsize=4096)
def tag_key(tag: str) -> str:
    """A digest, since a tag can be long or hold a user's text."""
    text = tag.encode(errors="surrogatepass")
    return TAG_PREFIX + hashlib.blake2b(text, digest_size=16).hexdigest()


def totals_key(prefix: str) -> bytes:
    return f"{OWN}{prefix}totals:1".encode()


def counter_keys(name: str) -> tuple[bytes, ...]:
    parts = (b"totals", b"batch", b"flusher", b"pushes")
    return tuple(b"%b{%b}:%b" % (COUNTER_PREFIX, name.encode(), part) for part in parts)


def step(name: str) -> str:
    """A script's first argument, by which MONITOR tells it from the application's."""
    return OWN + name


def script(package: str, file_name: str, **constants: bytes | int) -> bytes:
    """A Lua file, after a line that gives it `step` and these constants."""
    literals = (
        "'" + "".join(f"\\{byte}" for byte in value) + "'" if isinstance(value, bytes) else value
        for value in constants.values()
    )
    names = ", ".join(["step", *constants])
    values = ", ".join([f"string.sub(ARGV[1], {len(OWN) + 1})", *map(str, literals)])
    return f"local {names} = {values}\n".encode() + files(package).joinpath(file_name).read_bytes()
