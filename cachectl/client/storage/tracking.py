"""Hears from each server of changes that the bus does not carry: a DEL, an EXPIRE, a flush.

The server names every changed key under the prefixes that have copies, our own stores among them.
So a named key's copy is checked against its entry, and not simply dropped.
"""

import contextlib
from time import perf_counter
from typing import Any

from cachectl.client.runtime import Runtime, Signal
from cachectl.client.storage.bus import Subscription
from cachectl.client.storage.local import LocalState
from cachectl.client.storage.store import Store
from cachectl.client.transport.pool import Pool
from cachectl.client.transport.router import Router
from cachectl.protocol.faults import Refusal
from cachectl.protocol.settings import Settings

_CHANNEL = b"__redis__:invalidate"
_IDLE_POLL_S, _BUSY_POLL_S = 0.05, 0.005
_FIRST_RETRY_S, _LAST_RETRY_S = 0.2, 30


class Tracker:
    def __init__(
        self, settings: Settings, runtime: Runtime, router: Router, store: Store, local: LocalState
    ) -> None:
        self._settings, self._runtime, self._router = settings, runtime, router
        self._store, self._local = store, local
        self._ended: dict[Pool, Signal] = {}
        self._heard: set[Pool] = set()

    @property
    def active(self) -> bool:
        return bool(self._heard) and self._heard >= set(self._router.pools)

    def start_due(self, stop: Signal) -> None:
        """A listener for each server, once there is a copy to keep true."""
        for pool in self._router.pools if self._local.prefixes else ():
            if pool not in self._ended:
                self._ended[pool] = self._runtime.signal()
                self._runtime.spawn(self._listen(pool, stop))

    async def finish(self, timeout_s: float) -> None:
        for ended in list(self._ended.values()):
            await ended.wait(timeout_s)

    async def _listen(self, pool: Pool, stop: Signal) -> None:
        retry_s = _FIRST_RETRY_S
        try:
            while not pool.closed:
                began = perf_counter()
                with contextlib.suppress(Exception):  # an outage, which reads and the bus report
                    async with Subscription(pool, self._settings, stop) as subscription:
                        if not await self._track(pool, subscription):
                            return
                lasted = perf_counter() - began > _LAST_RETRY_S
                retry_s = _FIRST_RETRY_S if lasted else min(2 * retry_s, _LAST_RETRY_S)
                if await stop.wait(retry_s):
                    return
        finally:
            self._ended[pool].set()

    async def _track(self, pool: Pool, subscription: Subscription) -> bool:
        """Whether the server allows it."""
        connection, local = subscription.connection, self._local
        (own_id,) = await connection.exchange([(b"CLIENT", b"ID")])
        if isinstance(own_id, Refusal):
            return False
        tracked, changed = 0, set[str]()
        try:
            while subscription.is_live():
                if new := local.prefixes[tracked:]:
                    names = map(local.namespace.name, new)
                    words = (word for name in names for word in (b"PREFIX", name.encode()))
                    track = (b"CLIENT", b"TRACKING", b"ON", b"REDIRECT", own_id, b"BCAST", *words)
                    # A subscriber can run no other command. Sent together, these leave no gap.
                    commands = [(b"UNSUBSCRIBE",), track, (b"SUBSCRIBE", _CHANNEL)]
                    await connection.send(commands[0 if tracked else 1 :])
                    tracked += len(new)
                reply = await subscription.receive(_BUSY_POLL_S if changed else _IDLE_POLL_S)
                if isinstance(reply, Refusal):
                    return reply.code in ("LOADING", "BUSY")
                if isinstance(reply, list):
                    self._note(pool, reply, changed)
                if changed:
                    changed = await self._store.check_copies(changed)
        finally:
            self._heard.discard(pool)
        return True

    def _note(self, pool: Pool, reply: list[Any], changed: set[str]) -> None:
        if reply[0] == b"subscribe":  # whatever happened before now went unheard
            self._heard.add(pool)
            changed.update(self._local.keys_in_use())
        elif reply[0] == b"message" and reply[2] is None:
            self._local.reset()
        elif reply[0] == b"message":
            names = (name.decode(errors="replace") for name in reply[2])
            changed.update(self._local.namespace.keys_among(names))
