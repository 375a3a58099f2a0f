"""Reads and swaps deadlines on one node, in short atomic calls."""

import secrets
from collections.abc import Callable, Iterable
from enum import IntEnum
from itertools import islice, pairwise
from typing import Any

import numpy as np

from cachectl.errors import CannotFinish
from cachectl.keyspace.forecast import Integers
from cachectl.keyspace.inner_expiry import ValueLook
from cachectl.protocol import entries
from cachectl.protocol.cluster import slots_of
from cachectl.protocol.faults import Refusal
from cachectl.protocol.names import OWN, script, step
from cachectl.servers.link import Link, pack
from cachectl.servers.scan import bulk_strings, for_each
from cachectl.servers.throttle import Throttle
from cachectl.servers.topology import Node

NO_TTL, GONE, DENIED, MOVED = -1, -2, -3, -4
LEAST_TTL_MS = 1000
_KEYS_A_CALL = 250
_KEYS_A_TURN = 1000


class Outcome(IntEnum):
    """All but the first are reasons for a skip."""

    CHANGED = 0
    VANISHED = 1
    REWRITTEN = 2
    EXPIRING = 3
    LEASE = 4
    STATE = 5
    NO_TTL = 6
    HAS_TTL = 7
    ALREADY_SPREAD = 8
    INDEX = 9
    CACHECTL = 10
    EXCEPTED = 11
    DENIED = 12
    MOVED = 13
    UNKNOWN = 14
    FIELDS_EXPIRE = 15
    UNCHANGED = 16

    @property
    def reason(self) -> str:
        return self.name.lower().replace("_", "-")


_SCRIPT = script(
    __package__,
    "deadlines.lua",
    MAGIC=entries.MAGIC,
    LOCK_OFFSET=entries.LOCK_OFFSET,
    FREE=entries.FREE,
    LONGEST_LOCK_MS=entries.LONGEST_LOCK_S * 1000,
    LEAST_TTL_MS=LEAST_TTL_MS,
    **{outcome.name: outcome.value for outcome in Outcome},
)
_READ, _SWAP = step("read"), step("swap")


class Deadlines:
    """Checks at once that the server allows everything that a swap will need."""

    def __init__(self, node: Node, max_load: float, *, clustered: bool) -> None:
        self.node = node
        self.throttle = Throttle(max_load, node.round_trips_s[0])
        self._link = link = node.open_link()
        link.redirects = None  # its script is on this node alone, and it tells of keys that moved
        self._reading_link = node.open_link()  # so that another thread can read ahead
        self._values: ValueLook | None = None
        self._clustered = clustered
        self.keeps_usage = not isinstance(link.attempt("CLIENT", "NO-TOUCH", "ON"), Refusal)
        self._sha = link.call("SCRIPT", "LOAD", _SCRIPT)
        link.call("TIME")
        self.require("PTTL")
        # Some servers refuse a script that names no key.
        reply = link.attempt("EVALSHA", self._sha, 1, _absent_key(), _READ, "PTTL")
        link.expect("EVALSHA", _of_the_command(reply))
        self._reader = "PTTL" if self._refusal("PEXPIRETIME") else "PEXPIRETIME"
        self.require(self._reader)
        self.require("PEXPIREAT", 1)

    def _refusal(self, command: str, *arguments: int) -> Refusal | None:
        return _of_the_command(self._link.attempt(command, _absent_key(), *arguments))

    def require(self, command: str, *arguments: int) -> None:
        self._link.expect(command, self._refusal(command, *arguments))

    def read(self, names: list[bytes]) -> Integers:
        """Each key's deadline, or NO_TTL, GONE, DENIED or MOVED."""
        link = self._reading_link
        if self._reader == "PTTL":  # it takes a script to read the clock at the same moment
            return self._run(link, names, lambda _: (_READ, self._reader))
        replies: list[Any] = []
        for start in range(0, len(names), turn := self._turn(len(names))):
            encoded = bulk_strings(names[start : start + turn])
            with self.throttle.turn():
                link.renew_login()
                link.send(for_each(self._reader, encoded))
                replies += link.read(len(encoded))
        try:
            return np.fromiter(replies, np.int64, len(names))
        except TypeError:
            return np.array([self._skip(r) if isinstance(r, Refusal) else r for r in replies])

    def read_inner(self, names: list[bytes]) -> Integers:
        """The expiry that each key's value holds."""
        self._values = self._values or ValueLook(self.node, self.throttle)
        return np.array(self._values.expiries_ms(names), np.int64)

    def swap(
        self, names: list[bytes], old_ms: Integers, new_ms: Integers, *, spare_streams: bool
    ) -> Integers:
        """The `Outcome` of giving each key its new deadline, if it still has the old one."""
        pairs = np.column_stack([old_ms, new_ms]).astype("<f8")
        outcomes = self._run(
            self._link,
            names,
            lambda rows: (
                _SWAP,
                self._reader,
                pairs.take(rows, axis=0).tobytes(),
                int(spare_streams),
            ),
        )
        outcomes[outcomes == DENIED] = Outcome.DENIED
        outcomes[outcomes == MOVED] = Outcome.MOVED
        return outcomes

    def _turn(self, keys: int) -> int:
        return max(keys, 1) if self.throttle.unlimited else _KEYS_A_TURN

    def _skip(self, refusal: Refusal) -> int:
        if (marker := _marker(refusal)) is None:
            raise CannotFinish(f"{self.node.endpoint} answered {refusal}")
        return marker

    def _run(
        self, link: Link, names: list[bytes], arguments: Callable[[Integers], tuple[Any, ...]]
    ) -> Integers:
        """A call's keys must share a slot in a cluster, whose SCAN mostly gives them together."""
        slots = np.array(slots_of(names)) if self._clustered else np.zeros(len(names))
        order, results = np.argsort(slots, kind="stable"), np.zeros(len(names), np.int64)
        ordered = [names[row] for row in order.tolist()] if self._clustered else names

        def call(bounds: Iterable[int]) -> None:
            spans = list(pairwise(bounds))
            calls = (
                pack("EVALSHA", self._sha, end - at, *ordered[at:end], *arguments(order[at:end]))
                for at, end in spans
            )
            # With no load limit, the server starts on the first while the rest are packed.
            first = b"".join(islice(calls, len(spans) // 4 if self.throttle.unlimited else None))
            with self.throttle.turn():
                link.renew_login()
                link.send(first)
                link.send(b"".join(calls))
                replies = link.read(len(spans))
            for (at, end), reply in zip(spans, replies, strict=True):
                if not isinstance(reply, Refusal):
                    if reply:
                        results[order[at:end]] = reply
                elif end - at > 1 and (_marker(reply) or reply.code in ("CROSSSLOT", "TRYAGAIN")):
                    call(range(at, end + 1))  # refused before it ran, for one key's sake
                else:
                    results[order[at]] = self._skip(reply)

        for start in range(0, len(names), turn := self._turn(len(names))):
            stop = min(start + turn, len(names))
            new_slots = np.flatnonzero(np.diff(slots[order[start:stop]])) + start + 1
            call(sorted({*range(start, stop, _KEYS_A_CALL), *new_slots.tolist(), stop}))
        return results


def _absent_key() -> str:
    return f"{OWN}{secrets.token_hex(16)}"


def _of_the_command(reply: object) -> Refusal | None:
    return reply if isinstance(reply, Refusal) and _marker(reply) is None else None


def _marker(refusal: Refusal) -> int | None:
    """Whether the refusal is about the key, and not the command."""
    if refusal.denies_key:
        return DENIED
    return MOVED if refusal.code in ("MOVED", "ASK") else None
