"""Words in a key's name that mark it as state, or its ids as secrets, in any framework."""

import re
from functools import lru_cache

from cachectl.keynames.kinds import Role


def _word(alternatives: str) -> str:
    return rf"(?<![a-z])(?:{alternatives})(?![a-z])"


_LOCK = _word(
    "(?:[a-z]{2,}(?<![bcf])(?<!un)(?<!hem)(?<!pad)(?<!sher)(?<!war)(?<!dead))?locks?"
    "|locked|mutex|semaphore|lease"
)
_SESSION = "sess|[a-z]*(?<!ob)(?<!pos)sessions?|sessionid|phpsessid|sid"
# The first match wins, so a queue's lock is a lock. `*` is what a wildcard looks like here.
_MARKERS = {
    Role.LOCK: _LOCK,
    Role.DENYLIST: _word("blacklist(?:ed)?|denylist|revoked|revocations?"),
    Role.SESSION_COPY: _word("api_?keys?"),
    Role.SESSION: _word(_SESSION),
    Role.QUEUE: _word("[a-z]*queues?|bull|bullmq|celery|sidekiq|resque|unacked|dramatiq|huey")
    + r"|^(?:schedule|retry|dead|processes|messages)$",
    Role.LIMIT: _word("rl|rlflx|rate.?limit(?:s|er|ing)?|throttled?|limiter|attempts")
    + r"|(?:^|:)(?<!tax:)(?<!fx:)(?<!exchange:)(?<!currency:)(?<!shipping:)rate:",
    Role.TOKEN: _word(
        "t?otp|reset|[a-z]*tokens?|jwt|jti|idempotency|nonce|csrf|mfa|2fa|verify|verification"
        "|invite|oauth2?.state"
    ),
    Role.STATE: _word("seq|sequence|next_?id") + "$",
}
_ROLES = [(role, re.compile(marker.encode())) for role, marker in _MARKERS.items()]
_LOCK_AT_AN_END = re.compile(rf"^[^a-z]*{_LOCK}|{_LOCK}$".encode())
_HUMP = re.compile(rb"(?<=[a-z]{2})(?=[A-Z][a-z]{2})")
# The first letters of an id can run on from its prefix, as in `lockab12...`.
_MARKED_STEM = re.compile(rb"(?i)(?<![a-z])(lock|mutex|sess|token|otp|queue|reset)[a-z]*\xfd")
_WILDCARDS = bytes.maketrans(b"\xfd\xfe\xff", b"***")
_SECRET_MARKER = re.compile(
    _word(
        f"{_SESSION}|session_id|t?otp|reset|[a-z]*tokens?|jwt|jti|nonce|csrf|secret|password"
        "|api_?keys?|verify|verification|invite|blacklist|denylist|magic|revoked|revocations?"
        "|blacklisted|idempotency|mfa|2fa|oauth2?.state"
    ).encode()
)


def _lowered(name: bytes) -> bytes:
    return (name if name.islower() else _HUMP.sub(b"_", name).lower()).translate(_WILDCARDS)


def marker_in(shape: bytes) -> tuple[Role, str] | None:
    """A role and the word for it. Give it a shape, not a key: a token can spell `rl` by chance."""
    name = _lowered(_MARKED_STEM.sub(rb"\1*", shape))
    for role, marker in _ROLES:
        if found := marker.search(name):
            return role, found[0].strip(b":").decode(errors="replace")
    return None


def is_lock_of_a_name(shape: bytes) -> bool:
    """Locks are often named by adding a word to the key that they guard."""
    return _LOCK_AT_AN_END.search(_lowered(shape)) is not None


def has_secret_marker(name: bytes) -> bool:
    """Whether the name's ids open something, however short or plain they look."""
    return _SECRET_MARKER.search(_lowered(name)) is not None


@lru_cache(maxsize=4096)
def ends_in_secret_marker(segment: bytes) -> bool:
    name = _lowered(segment)
    return any(match.end() == len(name) for match in _SECRET_MARKER.finditer(name))
