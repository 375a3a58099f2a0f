"""The short way to evict: one script for all the keys and their announcement."""

import hashlib
from collections.abc import Sequence

from cachectl.client.transport.connections import Command
from cachectl.client.transport.pool import Lane, has_code
from cachectl.client.transport.router import Router
from cachectl.protocol import names
from cachectl.protocol.entries import LOCK_OFFSET, MAGIC, Step
from cachectl.protocol.faults import ConnectionFault

MOST_AT_ONCE = 5000  # about 3 ms of the server's time
_SOURCE = names.script("cachectl.client.storage", "evict.lua", MAGIC=MAGIC, LOCK_OFFSET=LOCK_OFFSET)
_SHA = hashlib.sha1(_SOURCE, usedforsecurity=False).hexdigest()


async def evict_at_once(
    router: Router, keys: Sequence[str], lane: Lane, announcement: Command = ()
) -> bool | ConnectionFault:
    """False if the keys must go one by one: on a cluster, past a mark, or after a refusal."""
    if not router.is_one_server or not 0 < len(keys) <= MOST_AT_ONCE:
        return False
    call: Command = (len(keys), *map(str.encode, keys), names.step(Step.EVICT), *announcement)
    # See `Router.publish` for the PING.
    _, reply = await router.on_the_primary([(b"PING",), (b"EVALSHA", _SHA, *call)], lane)
    if has_code(reply, "NOSCRIPT"):
        _, reply = await router.on_the_primary([(b"PING",), (b"EVAL", _SOURCE, *call)], lane)
    return reply if isinstance(reply, ConnectionFault) else reply == []
