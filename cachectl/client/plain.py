"""Values with no header, under the caller's own keys: what a framework's cache API needs."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cachectl.client.cache import Cache
from cachectl.client.reads.request import Request, Spec
from cachectl.client.runtime import run_blocking
from cachectl.client.storage.evicting import MOST_AT_ONCE, evict_at_once
from cachectl.client.telemetry import describe
from cachectl.client.transport.connections import Command
from cachectl.client.transport.pool import Lane, has_code
from cachectl.client.transport.script import Script
from cachectl.client.values.codec import Codec
from cachectl.client.values.forms import Form
from cachectl.errors import RedisUnavailable
from cachectl.protocol import names
from cachectl.protocol.entries import ANY_SHAPE, LOCK_OFFSET, MAGIC
from cachectl.protocol.faults import Refusal
from cachectl.protocol.reasons import Reason

_SCRIPT = Script(names.script("cachectl.client", "plain.lua", MAGIC=MAGIC, LOCK_OFFSET=LOCK_OFFSET))
_BATCH = 500
_SCANNED = 4000  # keys that one SCAN looks through, in about 3 ms
_UNREADABLE = object()


def _life(ttl_s: float | None) -> int | bytes:
    return b"" if ttl_s is None else math.ceil(ttl_s * 1000)


def _confirmed(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise RedisUnavailable(f"the cache cannot answer: {describe(reply)}")
    return reply


class PlainValues:
    """What `codec` cannot read is absent.

    A value may be the only copy of something, such as a login. So a call waits for a stalled
    server, and raises if it has no answer; and nothing is ever sent twice or later. With
    `disposable`, the values can be made again: a call gives up soon, a failed read is a miss,
    and a failed write is followed by an eviction.
    """

    def __init__(self, cache: Cache, codec: Codec, *, disposable: bool) -> None:
        self._cache, self._disposable = cache, disposable
        self._lane: Lane = "normal" if disposable else "patient"
        self._form = Form(codec, codec.decoder(Any), {}, ANY_SHAPE, bare=True)

    def get(self, keys: Sequence[str]) -> dict[str, Any]:
        return self._get(keys, before_a_load=False)

    def set(self, values: Mapping[str, Any], ttl_s: float | None) -> list[str]:
        """Returns the keys that Redis did not take."""
        life, encode = () if ttl_s is None else (b"PX", _life(ttl_s)), self._form.codec.encode
        name = self._name
        commands: list[Command] = [
            (b"DEL", name(key)) if ttl_s == 0 else (b"SET", name(key), encode(value), *life)
            for key, value in values.items()
        ]
        core, faults = self._cache._running_core(), {}
        for key, reply in zip(values, self._execute(commands), strict=True):
            if isinstance(reply, Exception):
                faults[key] = reply
            else:
                core.invalidator.forget(key)
        for key, fault in faults.items():
            self._failed(key, fault)
        core.invalidator.queue([*faults])
        return [*faults]

    def add(self, key: str, value: Any, ttl_s: float | None) -> bool:
        arguments = self._form.codec.encode(value), _life(ttl_s)
        reply = _confirmed(self._step("add", key, *arguments))
        if isinstance(reply, bytes) and self._decoded(reply) is _UNREADABLE:
            _confirmed(self._step("purge", key, reply))
            reply = _confirmed(self._step("add", key, *arguments))
        if reply == 1:
            self._cache._running_core().invalidator.forget(key)
        return bool(reply == 1)

    def touch(self, key: str, ttl_s: float | None) -> bool:
        return bool(self.get([key]) and _confirmed(self._step("touch", key, _life(ttl_s))))

    def incr(self, key: str, amount: int) -> int | None:
        reply = self._step("incr", key, amount, lane="patient")
        if has_code(reply, "ERR") and re.search("not an integer|overflow", str(reply)):
            if not self.get([key]):
                return None
            raise TypeError("incr needs a value and an amount that are ints of up to 64 bits")
        return None if _confirmed(reply) is None else int(reply)

    def delete(self, keys: Sequence[str]) -> list[bytes]:
        """The first bytes of each value that there was."""
        core, replies = self._cache._running_core(), []
        lane: Lane = "eviction" if self._disposable else "patient"
        for start in range(0, len(keys), _BATCH):
            calls = [
                (self._name(key), names.step("remove")) for key in keys[start : start + _BATCH]
            ]
            replies += run_blocking(_SCRIPT.run(core.router, calls, lane))
        if self._disposable:
            pairs = zip(keys, replies, strict=True)
            core.invalidator.queue([key for key, reply in pairs if isinstance(reply, Exception)])
        core.local.evict(keys)
        return [head for head in map(_confirmed, replies) if head]

    def delete_many(self, keys: Sequence[str]) -> None:
        core, prefix = self._cache._running_core(), self._cache.settings.prefix
        for start in range(0, len(keys), MOST_AT_ONCE):
            batch = keys[start : start + MOST_AT_ONCE]
            whole = [prefix + key for key in batch]
            outcome = run_blocking(evict_at_once(core.router, whole, self._lane))
            if outcome is True:
                core.local.evict(batch)
            elif outcome and not self._disposable:
                _confirmed(outcome)
            else:
                self.delete(keys[start:])
                return

    def get_or_load(self, key: str, loader: Callable[[], Any], ttl_s: float | None) -> Any:
        if found := self._get([key], before_a_load=True):
            return found[key]
        request = Request(
            loader,
            Spec(self._form),
            math.inf if ttl_s is None else ttl_s,
            self._cache.settings.load_timeout,
            background=False,
            has_missed=True,
            always_answers=True,
        )
        return run_blocking(self._cache._running_core().reader.read_one(key, request))

    def clear(self, glob: str, is_own: Callable[[bytes], object]) -> None:
        router = self._cache._running_core().router
        for pool in _confirmed(run_blocking(router.primaries())):
            cursor = None
            while cursor != b"0":
                scan = (b"SCAN", cursor or 0, b"MATCH", glob, b"COUNT", _SCANNED)
                cursor, found = _confirmed(run_blocking(pool.execute([scan], self._lane))[0])
                for reply in self._execute([(b"UNLINK", key) for key in found if is_own(key)]):
                    _confirmed(reply)

    def _get(self, keys: Sequence[str], *, before_a_load: bool) -> dict[str, Any]:
        core, found = self._cache._running_core(), {}
        encoded = [*map(self._name, keys)]
        replies = self._get_many(encoded) if len(keys) > 1 and core.router.is_standalone else None
        replies = replies or self._execute([(b"GET", name) for name in encoded])
        for key, raw in zip(keys, replies, strict=True):
            family = core.telemetry.family_for(key, None)
            if isinstance(raw, Exception):
                if not has_code(raw, "WRONGTYPE"):
                    self._failed(key, raw)
            elif raw is not None and not raw.startswith(MAGIC) and key not in core.local.distrusted:
                if (value := self._decoded(raw)) is not _UNREADABLE:
                    found[key] = value
                else:
                    family.unreadable += 1
                    core.telemetry.not_stored(family, Reason.UNREADABLE)
                    if before_a_load:
                        self._step("purge", key, raw)
            if key in found:
                family.redis_hits += 1
            elif not before_a_load:  # which counts its own miss
                family.misses += 1
        return found

    def _get_many(self, keys: list[bytes]) -> list[Any] | None:
        """None where one command cannot take several keys, as on a cluster."""
        chunks = [keys[at : at + _BATCH] for at in range(0, len(keys), _BATCH)]
        values: list[Any] = []
        replies = self._execute([(b"MGET", *chunk) for chunk in chunks])
        for chunk, reply in zip(chunks, replies, strict=True):
            if isinstance(reply, Refusal):
                return None
            values += [reply] * len(chunk) if isinstance(reply, Exception) else reply
        return values

    def _name(self, key: str) -> bytes:
        return (self._cache.settings.prefix + key).encode()

    def _decoded(self, raw: bytes) -> Any:
        with contextlib.suppress(Exception):
            return self._form.decode(raw)
        return _UNREADABLE

    def _failed(self, key: str, fault: Exception) -> None:
        telemetry = self._cache._running_core().telemetry
        family = telemetry.family_for(key, None)
        if self._disposable:
            telemetry.redis_failed(family, fault)
        else:
            family.redis_errors += 1
            _confirmed(fault)

    def _execute(self, commands: Sequence[Command]) -> list[Any]:
        router, replies = self._cache._running_core().router, []
        for start in range(0, len(commands), _BATCH):
            replies += run_blocking(router.execute(commands[start : start + _BATCH], self._lane))
        return replies

    def _step(self, step: str, key: str, *arguments: Any, lane: Lane | None = None) -> Any:
        call: Command = (self._name(key), names.step(step), *arguments)
        router = self._cache._running_core().router
        return run_blocking(_SCRIPT.run(router, [call], lane or self._lane))[0]
