"""What a name says about its key: cache may be dropped, state and index may not."""

import re
from enum import StrEnum
from functools import lru_cache
from typing import Literal

Kind = Literal["cache", "state", "index"]
OWN_PREFIX = b"cachectl:"


class Role(StrEnum):
    CACHE = "cache"
    INDEX = "index"
    STATE = "state"  # a sequence, or whatever the config file declares
    LOCK = "lock"
    SESSION = "session"
    SESSION_COPY = "session-copy"  # can be evicted, but must not be extended
    QUEUE = "queue"
    RESULT = "result"
    LIMIT = "limit"
    TOKEN = "token"
    OWN = "cachectl"

    @property
    def kind(self) -> Kind:
        return "cache" if self is Role.CACHE else "index" if self is Role.INDEX else "state"


def _word(alternatives: str) -> str:
    return rf"(?<![a-z])(?:{alternatives})(?![a-z])"


# The first match wins, so a queue's lock is a lock. `*` is what a wildcard looks like here.
_MARKERS = {
    Role.RESULT: r"celery-task(?:set)?-meta-|chord-unlock-",
    Role.LOCK: _word(
        "(?:[a-z]{2,}(?<![bcf])(?<!un)(?<!hem)(?<!pad)(?<!sher)(?<!war)(?<!dead))?locks?"
        "(?!_queue:|_timeout:)|locked|mutex|semaphore|lease"
    )
    + r"|laravel_unique_job|laravel-queue-overlap|framework/schedule-",
    Role.SESSION_COPY: r"django\.contrib\.sessions\.cached_|" + _word("api_?keys?"),
    Role.SESSION: _word("sess|[a-z]*(?<!ob)(?<!pos)sessions?|sessionid|phpsessid|sid")
    + r"|^sf_[s*]",
    Role.QUEUE: _word("[a-z]*queues?|bull|bullmq|sidekiq|resque|kombu|unacked|asynq|dramatiq|huey")
    + r"|^(?:celery(?![a-z])|rq:|arq:|it-\*$|stat:(?:processed|failed)|redisson_)"
    + r"|^(?:schedule|retry|dead|processes|messages)$|\x06\x16",
    Role.LIMIT: _word("rl|rlflx|rate.?limit(?:s|er|ing)?|throttled?|limiter|attempts|rack::attack")
    + r"|(?:^|:)(?<!tax:)(?<!fx:)(?<!exchange:)(?<!currency:)(?<!shipping:)rate:"
    + r"|:timer$|^\{.*\}:(?:permits|value)$",
    Role.TOKEN: _word(
        "t?otp|reset|[a-z]*tokens?|jwt|jti|idempotency|nonce|csrf|revoked|mfa|2fa|blacklist"
        "|denylist|verify|verification|invite|oauth2?.state"
    ),
    Role.STATE: _word("seq|sequence|next_?id") + "$",
    Role.INDEX: r"(?<![a-z])tag:.+:(?:entries|key)$|:(?:standard|forever)_ref$|\x01tags\x01"
    + r"|(?:^|:)zc:(?:ti:|tags$|ids$)",
}
_ROLES = [(role, re.compile(marker.encode())) for role, marker in _MARKERS.items()]
_HUMP = re.compile(rb"(?<=[a-z]{2})(?=[A-Z][a-z]{2})")
# The first letters of an id can run on from its prefix, as in `lockab12...`.
_MARKED_STEM = re.compile(rb"(?i)(?<![a-z])(lock|mutex|sess|token|otp|queue|reset)[a-z]*\xfd")
_WILDCARDS = bytes.maketrans(b"\xfd\xfe\xff", b"***")
_SECRET_MARKER = re.compile(
    _word(
        "sess|[a-z]*(?<!ob)(?<!pos)sessions?|session_?id|sid|t?otp|reset|[a-z]*tokens?|jwt|jti"
        "|nonce|csrf|secret|password|api_?keys?|verify|verification|invite|blacklist|denylist|magic"
    ).encode()
)


def _lowered(name: bytes) -> bytes:
    return (name if name.islower() else _HUMP.sub(b"_", name).lower()).translate(_WILDCARDS)


@lru_cache(maxsize=4096)
def role_of(shape: bytes) -> Role:
    """Give it a shape, not a key: a random token can spell `rl` by chance."""
    if shape.startswith(OWN_PREFIX):
        return Role.OWN
    name = _lowered(_MARKED_STEM.sub(rb"\1*", shape))
    return next((role for role, marker in _ROLES if marker.search(name)), Role.CACHE)


def has_secret_marker(name: bytes) -> bool:
    """Whether the name's ids open something, however short or plain they look."""
    return _SECRET_MARKER.search(_lowered(name)) is not None


@lru_cache(maxsize=4096)
def ends_in_secret_marker(segment: bytes) -> bool:
    name = _lowered(segment)
    return any(match.end() == len(name) for match in _SECRET_MARKER.finditer(name))
