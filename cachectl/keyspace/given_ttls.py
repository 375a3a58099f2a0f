"""The record of families whose TTLs rejitter gave, so that they are no evidence of cache.

It is a sorted set of patterns, each scored with its last deadline, and expires with the latest.
"""

from collections.abc import Sequence

from cachectl.errors import CannotFinish
from cachectl.keynames import globs
from cachectl.protocol.faults import Refusal
from cachectl.protocol.names import OWN_PREFIX
from cachectl.servers.topology import Deployment

KEY = OWN_PREFIX + b"given-ttls:1"
_MOST_PATTERNS = 1000


def _read(deployment: Deployment) -> dict[str, int]:
    try:
        if not deployment.may_hold(KEY):
            return {}
        link = deployment.node_for(KEY).link
        reply = link.attempt("ZREVRANGE", KEY, 0, _MOST_PATTERNS - 1, "WITHSCORES")
    except CannotFinish:
        return {}
    pairs = zip(reply[::2], reply[1::2], strict=True) if isinstance(reply, list) else ()
    return {name.decode(errors="replace"): int(float(until_ms)) for name, until_ms in pairs}


def patterns(deployment: Deployment) -> list[str]:
    now_ms = deployment.nodes[0].now_ms()
    return [pattern for pattern, until_ms in _read(deployment).items() if until_ms > now_ms]


def record(deployment: Deployment, given: Sequence[str], until_ms: int) -> bool:
    """A server that refuses, being full, does not stop the change that would relieve it."""
    last_ms = max([until_ms, *_read(deployment).values()])
    scored = (word for pattern in given for word in (until_ms, pattern))
    commands = [("ZADD", KEY, "GT", *scored), ("PEXPIREAT", KEY, last_ms)]
    return not isinstance(deployment.node_for(KEY).link.pipeline(commands)[0], Refusal)


def forget(deployment: Deployment, lasting_again: Sequence[bytes]) -> None:
    """Of the families of these keys."""
    for pattern in _read(deployment):
        if any(map(globs.first_match([pattern]), lasting_again)):
            deployment.node_for(KEY).link.attempt("ZREM", KEY, pattern)
