"""Asks a node about keys, using only commands that read no value and leave LRU and LFU alone."""

from collections import Counter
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
        self._asked: list[list[str]] = []  # the parts of each request not yet answered
        self.missing: dict[str, str] = {}
        if node.saved_at_ms:
            self.missing["usage"] = "a dump does not show this"
        self.skipped: Counter[str] = Counter()
        self.refusal: str | None = None

    def request(self, names: list[bytes]) -> tuple[bytes, int]:
        encoded = bulk_strings(names)
        parts = [part for part in self._commands if part not in self.missing]
        self._asked.append(parts)
        # PTTL goes last, so that it catches a key that vanished under the other commands.
        calls = [(self._commands[part], encoded[:: self._stride(part)]) for part in parts]
        calls.append(("PEXPIRETIME" if self._node.saved_at_ms else "PTTL", encoded))
        return b"".join(for_each(*call) for call in calls), sum(len(keys) for _, keys in calls)

    def _stride(self, part: str) -> int:
        return self._usage_stride if part == "usage" else 1

    def interpret(self, names: list[bytes], replies: list[Any]) -> Probed:
        now_ms, count = self._node.now_ms(), len(names)
        ttl_ms = self._ttls(replies[-count:])
        alive = ttl_ms != _GONE
        answers, at = {}, 0
        for part in self._asked.pop(0):
            stride = self._stride(part)
            answers[part] = column = replies[at : at + len(range(0, count, stride))]
            at += len(column)
            readable = np.flatnonzero(alive[::stride])
            if len(readable) and isinstance(reply := column[readable[0]], Refusal):
                self._note_refusal(part, reply)
        sizes, usage = np.full((2, count), UNKNOWN, np.int64)
        if "sizes" in answers:
            sizes = _integers(answers["sizes"], UNKNOWN)
        if "usage" in answers:
            usage[:: self._usage_stride] = _integers(answers["usage"], UNKNOWN)
        types = answers.get("types", [])
        kinds = set(types)
        if set(map(type, kinds)) != {bytes}:
            types = [t if isinstance(t, bytes) else b"unknown" for t in types or [None] * count]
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
            elif reply.code == "NOPERM" and "to access" in str(reply):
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
