"""The pub/sub channel on which processes hear of evictions and of finished loads."""

import secrets
from time import perf_counter

from cachectl.client.local import LocalState
from cachectl.client.runtime import Runtime, Signal
from cachectl.client.telemetry import Telemetry, describe
from cachectl.client.transport.connections import RedisConnection
from cachectl.client.transport.pool import Pool
from cachectl.client.transport.router import Router
from cachectl.protocol import bus, names
from cachectl.protocol.faults import ConnectionFault, Refusal, SetupFault
from cachectl.protocol.settings import Settings

_POLL_S = 0.05
_RECONNECT_S = 0.2


def bus_denied() -> SetupFault:
    return SetupFault("the ACL denies the bus", f"Set bus=False, or {names.BUS_GRANT}.")


class Bus:
    """Copies are kept only while the subscription is known to be alive."""

    def __init__(
        self, db: int, settings: Settings, runtime: Runtime, local: LocalState, telemetry: Telemetry
    ) -> None:
        self.channel = names.bus_channel(db)
        self.origin = secrets.token_hex(8)
        self.connected = False
        self.tried = runtime.signal()
        self._settings = settings
        self._local = local
        self._telemetry = telemetry

    async def listen(self, router: Router, stop: Signal) -> None:
        while True:
            if pool := await router.any_pool():
                connection, generation = None, pool.generation
                try:
                    connection = await pool.dial()
                    await self._subscribe(pool, generation, connection, stop)
                except Exception as error:
                    fault = pool.explain(error, answered=self.connected)
                    self._telemetry.warn(f"The in-process tier is off for now: {fault}")
                finally:
                    self.connected = False
                    self._local.reset(trusted=False)
                    if connection:
                        await connection.close()
            self.tried.set()
            if await stop.wait(_RECONNECT_S):
                return

    async def _subscribe(
        self, pool: Pool, generation: int, connection: RedisConnection, stop: Signal
    ) -> None:
        (reply,) = await connection.exchange([(b"SUBSCRIBE", self.channel)])
        if isinstance(reply, Refusal):
            raise bus_denied() if reply.barred("SUBSCRIBE") else ConnectionFault(describe(reply))
        self._local.reset(trusted=True)
        self.connected = True
        self.tried.set()
        interval_s = self._settings.health_check_interval
        heard_at, pinged_at = perf_counter(), None
        while not pool.closed and pool.generation == generation and not await stop.wait(0):
            # Read before the clock is judged: after a pause of ours the answer is already there.
            now = perf_counter()
            if (reply := await connection.receive(_POLL_S)) is not None:
                heard_at, pinged_at = now, None
                if reply[0] == b"message":
                    self._apply(reply[2])
            elif pinged_at is not None:
                if now - pinged_at > self._settings.redis_timeout:
                    raise TimeoutError
            elif interval_s and now - heard_at > interval_s:
                await connection.send([(b"PING",)])
                pinged_at = perf_counter()

    def _apply(self, raw: bytes) -> None:
        heard = bus.parse(raw)
        if heard.op == "clear":
            self._local.reset(trusted=True)
        elif heard.op == "loaded":
            self._local.wake(heard.keys)
        elif heard.origin != self.origin:
            self._local.evict(heard.keys)
