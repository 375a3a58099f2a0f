"""Plain values under plain keys, as Django's own Redis backend stores them."""

import math
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cachectl.client import Cache, RedisUnavailable
from cachectl.client.reads.reading import Request
from cachectl.client.runtime import run_blocking
from cachectl.client.telemetry import describe
from cachectl.client.transport.connections import Command
from cachectl.client.transport.pool import has_code
from cachectl.client.transport.script import Script
from cachectl.client.values.forms import Form
from cachectl.protocol import names
from cachectl.protocol.entries import ANY_SHAPE, LOCK_OFFSET, MAGIC
from cachectl.protocol.faults import Refusal

_SCRIPT = Script(
    names.script("cachectl.django", "values.lua", MAGIC=MAGIC, LOCK_OFFSET=LOCK_OFFSET)
)
_BATCH = 500


class _Pickles:
    """An int is its digits, so that the server can add to it."""

    def encode(self, value: Any) -> bytes:
        return b"%d" % value if type(value) is int else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def decoder(self, type: Any) -> Callable[[bytes], Any]:
        return _decode


def _decode(raw: bytes) -> Any:
    return pickle.loads(raw) if raw[0] == 0x80 else int(raw)


_PICKLES = _Pickles()
_FORM = Form(_PICKLES, _decode, ANY_SHAPE, bare=True)


def _life(ttl_s: float | None) -> int | bytes:
    return b"" if ttl_s is None else math.ceil(ttl_s * 1000)


def _confirmed(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise RedisUnavailable(f"the cache cannot answer: {describe(reply)}")
    return reply


class PlainValues:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def _execute(self, commands: Sequence[Command]) -> list[Any]:
        router, replies = self._cache._running_core().router, []
        for start in range(0, len(commands), _BATCH):
            replies += run_blocking(router.execute(commands[start : start + _BATCH]))
        return replies

    def _step(self, step: str, key: str, *arguments: Any) -> Any:
        call: Command = (key.encode(), names.step(step), *arguments)
        return run_blocking(_SCRIPT.run(self._cache._running_core().router, [call]))[0]

    def get(self, keys: Sequence[str], *, counts_misses: bool = True) -> dict[str, Any]:
        """What cannot be had, or no longer unpickles, is a miss."""
        core, found = self._cache._running_core(), {}
        encoded = [key.encode() for key in keys]
        replies = core.router.is_standalone and len(keys) > 1 and self._many(encoded)
        for key, raw in zip(
            keys, replies or self._execute([(b"GET", n) for n in encoded]), strict=True
        ):
            family = core.telemetry.family_for(key, None)
            if isinstance(raw, Exception):
                core.telemetry.redis_failed(family, raw)
            elif raw and not raw.startswith(MAGIC) and key not in core.local.distrusted:
                try:
                    found[key] = _decode(raw)
                except Exception:
                    family.unreadable += 1
            family.redis_hits += key in found
            family.misses += counts_misses and key not in found
        return found

    def _many(self, keys: list[bytes]) -> list[Any] | None:
        """None where one command cannot take several keys, as on a cluster."""
        chunks = [(b"MGET", *keys[at : at + _BATCH]) for at in range(0, len(keys), _BATCH)]
        replies = self._execute(chunks)
        if any(isinstance(reply, Refusal) for reply in replies):
            return None
        pairs = zip(chunks, replies, strict=True)
        return [r for c, got in pairs for r in (got if type(got) is list else [got] * (len(c) - 1))]

    def has(self, key: str) -> bool:
        (head,) = self._execute([(b"GETRANGE", key.encode(), 0, len(MAGIC) - 1)])
        doubted = key in self._cache._running_core().local.distrusted
        return isinstance(head, bytes) and head not in (b"", MAGIC) and not doubted

    def set(self, values: Mapping[str, Any], ttl_s: float | None) -> list[str]:
        """Returns the keys that Redis did not take. Their older values are evicted later."""
        life = () if ttl_s is None else (b"PX", _life(ttl_s))
        commands: list[Command] = [
            (b"DEL", k.encode()) if ttl_s == 0 else (b"SET", k.encode(), _PICKLES.encode(v), *life)
            for k, v in values.items()
        ]
        core, failed = self._cache._running_core(), []
        for key, reply in zip(values, self._execute(commands), strict=True):
            if isinstance(reply, Exception):
                core.telemetry.redis_failed(core.telemetry.family_for(key, None), reply)
                failed.append(key)
            else:
                core.invalidator.forget(key)
        core.invalidator.queue(failed)
        return failed

    def add(self, key: str, value: Any, ttl_s: float | None) -> bool:
        return bool(_confirmed(self._step("add", key, _PICKLES.encode(value), _life(ttl_s))))

    def touch(self, key: str, ttl_s: float | None) -> bool:
        return bool(_confirmed(self._step("touch", key, _life(ttl_s))))

    def incr(self, key: str, amount: int) -> int | None:
        reply = self._step("incr", key, amount)
        if has_code(reply, "ERR") and re.search("not an integer|overflow", str(reply)):
            raise TypeError("incr needs a value and an amount that are ints of up to 64 bits")
        return None if _confirmed(reply) is None else int(reply)

    def delete(self, keys: Sequence[str]) -> bool:
        """Whether any had a value. What Redis does not confirm is tried again, and raises."""
        core, replies = self._cache._running_core(), []
        for start in range(0, len(keys), _BATCH):
            calls = [(key.encode(), names.step("remove")) for key in keys[start : start + _BATCH]]
            replies += run_blocking(_SCRIPT.run(core.router, calls, "eviction"))
        pairs = zip(keys, replies, strict=True)
        core.invalidator.queue([key for key, reply in pairs if isinstance(reply, Exception)])
        core.local.evict(keys)
        return any(list(map(_confirmed, replies)))

    def load(self, key: str, loader: Callable[[], Any], ttl_s: float | None) -> Any:
        timeout_s = self._cache.settings.load_timeout
        request = Request(
            loader, _FORM, math.inf if ttl_s is None else ttl_s, timeout_s, None, None
        )
        request.has_missed = True
        return run_blocking(self._cache._running_core().reader.read_one(key, request))

    def clear(self, glob: str, is_own: Callable[[bytes], object]) -> None:
        router = self._cache._running_core().router
        for pool in _confirmed(run_blocking(router.primaries())):
            cursor = None
            while cursor != b"0":
                scan = (b"SCAN", cursor or 0, b"MATCH", glob, b"COUNT", _BATCH)
                cursor, found = _confirmed(run_blocking(pool.execute([scan]))[0])
                for reply in self._execute([(b"UNLINK", key) for key in found if is_own(key)]):
                    _confirmed(reply)
