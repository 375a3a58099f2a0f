"""Asks a node about keys, using only commands that read no value and leave LRU and LFU alone."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from cachectl.errors import CannotFinish
from cachectl.keyspace.forecast import Integers
from cachectl.keyspace.tally import UNKNOWN, Probed
from cachectl.protocol.faults import Refusal
from cachectl.servers.scan import bulk_strings, for_each
from cachectl.servers.topology import Node

_GONE = -2


class Prober:
    """Drops a command that the server turns out to refuse, and says why in `missing`."""

    def __init__(
        self, node: Node, *, lfu: bool = False, usage_stride: int = 1, only_types: bool = False
    ) -> None:
        self._node = node
        self._usage_stride = usage_stride
        self._commands = {"types": "TYPE"}
        if not only_types:
            self._commands["sizes"] = "MEMORY USAGE"
            self._commands["usage"] = "OBJECT FREQ" if lfu else "OBJECT IDLETIME"
        # Of each request not yet answered: its parts, and the rows whose types it asked for.
        self._asked: list[tuple[list[str], Sequence[int]]] = []
        self._strings: list[bytes] = []
        self.missing: dict[str, str] = {}
        if node.saved_at_ms:
            self.missing["usage"] = "a dump does not show this"
        elif (provider := node.address.provider) and provider.idle_times_are_zero:
            self.missing["usage"] = f"{provider.name} says that every key was just used"
        self.skipped: Counter[str] = Counter()
        self.refusal: str | None = None

    def note_strings(self, names: list[bytes]) -> None:
        """The next request need not ask for their type."""
        self._strings = names

    def _untyped(self, names: list[bytes]) -> Sequence[int]:
        strings, self._strings = self._strings, []
        if not strings or strings == names:
            return range(0 if strings else len(names))
        known = set(strings)
        return [row for row, name in enumerate(names) if name not in known]

    def request(self, names: list[bytes]) -> tuple[bytes, int]:
        encoded, untyped = bulk_strings(names), self._untyped(names)
        parts = [part for part in self._commands if part not in self.missing]
        self._asked.append((parts, untyped))
        keys = {"types": [encoded[row] for row in untyped], "usage": encoded[:: self._usage_stride]}
        # PTTL goes last, so that it catches a key that vanished under the other commands.
        calls = [(self._commands[part], keys.get(part, encoded)) for part in parts]
        calls.append(("PEXPIRETIME" if self._node.saved_at_ms else "PTTL", encoded))
        return b"".join(for_each(*call) for call in calls), sum(len(keys) for _, keys in calls)

    def interpret(self, names: list[bytes], replies: list[Any]) -> Probed:
        now_ms, count = self._node.now_ms(), len(names)
        ttl_ms = self._ttls(replies[-count:])
        alive = ttl_ms != _GONE
        (parts, untyped), answers, at = self._asked.pop(0), {}, 0
        asked = {"types": untyped, "usage": range(0, count, self._usage_stride)}
        for part in parts:
            rows = asked.get(part, range(count))
            answers[part] = column = replies[at : at + len(rows)]
            at += len(column)
            readable = (reply for row, reply in zip(rows, column, strict=True) if alive[row])
            if isinstance(reply := next(readable, None), Refusal):
                self._note_refusal(part, reply)
        sizes, usage = np.full((2, count), UNKNOWN, np.int64)
        if "sizes" in answers:
            sizes = _integers(answers["sizes"], UNKNOWN)
        if "usage" in answers:
            usage[:: self._usage_stride] = _integers(answers["usage"], UNKNOWN)
        types = answers.get("types", [None] * len(untyped))
        if len(types) < count:
            found, types = types, [b"string"] * count
            for row, name in zip(untyped, found, strict=True):
                types[row] = name
        kinds = set(types)
        if set(map(type, kinds)) != {bytes}:
            types = [t if isinstance(t, bytes) else b"unknown" for t in types]
        if b"none" in kinds:  # gone, and perhaps written again since
            reborn = alive & np.array([name == b"none" for name in types])
            self.skipped["vanished"] += int(reborn.sum())
            alive &= ~reborn
        if alive.all():
            return Probed(names, types, ttl_ms, sizes, usage, now_ms)
        rows = np.flatnonzero(alive).tolist()
        names, types = [names[row] for row in rows], [types[row] for row in rows]
        return Probed(names, types, ttl_ms[alive], sizes[alive], usage[alive], now_ms)

    def _note_refusal(self, part: str, refusal: Refusal) -> None:
        if refusal.code in ("ERR", "NOPERM"):
            self.missing[part] = refusal.reason(self._commands[part])

    def _ttls(self, replies: list[Any]) -> Integers:
        ttl_ms = _integers(replies, _GONE)
        if saved_at_ms := self._node.saved_at_ms:  # they are deadlines, and some had passed by then
            left_ms = np.where(ttl_ms < saved_at_ms, _GONE, ttl_ms - saved_at_ms)
            ttl_ms = np.where(ttl_ms < 0, ttl_ms, left_ms)
        for row in np.flatnonzero(ttl_ms == _GONE).tolist():
            reply = replies[row]
            if not isinstance(reply, Refusal):
                self.skipped["vanished"] += 1
            elif reply.denies_key:
                self.skipped["denied"] += 1
            elif reply.code in ("NOPERM", "ERR"):
                raise CannotFinish(f"{self._node.endpoint}: {reply.reason('PTTL')}")
            elif reply.code in ("MOVED", "ASK"):
                self.skipped["moved"] += 1
            else:
                self.skipped["refused"] += 1
                self.refusal = f"{self._node.endpoint} answered {reply}"
        return ttl_ms


def _integers(replies: list[Any], otherwise: int) -> Integers:
    try:
        return np.fromiter(replies, np.int64, len(replies))
    except TypeError:
        return np.array([r if isinstance(r, int) else otherwise for r in replies], np.int64)
