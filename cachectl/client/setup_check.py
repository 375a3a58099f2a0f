"""Tries everything that the library needs of a server, on keys of its own that it removes."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from cachectl.client.published import ANNOUNCE
from cachectl.client.runtime import Runtime
from cachectl.client.storage.bus import bus_denied
from cachectl.client.storage.store import SCRIPT
from cachectl.client.telemetry import Telemetry, describe
from cachectl.client.transport.connections import Command
from cachectl.client.transport.pool import is_read_only
from cachectl.client.transport.router import ON_A_REPLICA, Router
from cachectl.client.transport.target import Target
from cachectl.errors import RedisUnavailable, SetupError
from cachectl.protocol import bus, names
from cachectl.protocol.entries import Step
from cachectl.protocol.faults import Refusal, SetupFault
from cachectl.protocol.settings import Settings

_KEYS = 16  # enough that some belong to another shard, if there is one
_LIFE_MS = 5000


async def check_setup(
    target: Target, settings: Settings, runtime: Runtime, example_keys: Iterable[str]
) -> None:
    """With connections of its own, so that an open breaker does not hide the cause."""
    telemetry = Telemetry(quiet=True)
    # With a function for a new primary, it dials as the cache does.
    router = Router(target, settings, runtime, telemetry, on_new_primary=lambda: None)

    def require(replies: Sequence[Any]) -> None:
        faults = [
            ON_A_REPLICA if is_read_only(r) else r for r in replies if isinstance(r, Exception)
        ]
        if faults and (fault := telemetry.setup_fault() or faults[0]):
            error = SetupError if isinstance(fault, SetupFault) else RedisUnavailable
            raise error(describe(fault), getattr(fault, "hint", ""))

    own = [b"%bcheck:%b" % (names.OWN_PREFIX, secrets.token_hex(8).encode()) for _ in range(_KEYS)]
    key, channel, token = own[0], names.bus_channel(target.address.db), secrets.token_bytes(8)
    writes: list[Command] = [(b"SET", key, b"", b"PX", _LIFE_MS), (b"PEXPIRE", key, _LIFE_MS)]
    writes += [(b"SETRANGE", key, 0, b""), (b"EVAL", "return 1", 1, key), (b"DEL", key)]
    try:
        require(await router.execute([(b"GET", each) for each in own] + [(b"PTTL", key)]))
        for pool in router.pools:
            require(await pool.execute([(b"PING",)]))
        require(await router.execute(writes))
        # Renewing a lock that nobody holds changes nothing, but needs the rights to the key.
        theirs = [key, *(each.encode() for each in example_keys)]
        require(
            await SCRIPT.run(router, [(k, names.step(Step.RENEW), token, 1, 1) for k in theirs])
        )
        if settings.publish_interval:
            require(await ANNOUNCE.run(router, [(key, names.step("announce"), token, _LIFE_MS)]))
            require(await router.execute([(b"ZREM", key, token)]))
        if settings.bus:
            replies = [await router.publish(channel, bus.message("loaded"), key)]
            replies += await router.pools[0].execute([(b"SUBSCRIBE", channel)])
            require([bus_denied(r) if isinstance(r, Refusal) else r for r in replies])
    finally:
        await router.close()
