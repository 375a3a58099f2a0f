"""One named filter on a deployment: read it, look values up, add to it, drop it."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from cachectl.errors import CannotFinish, UsageError, did_you_mean
from cachectl.protocol.faults import Refusal
from cachectl.protocol.filters import commands
from cachectl.protocol.filters.commands import Argument, Generations
from cachectl.protocol.filters.hashing import Shape
from cachectl.protocol.filters.layout import HEADER_BYTES, PREFIX, Filter, FilterKeys
from cachectl.protocol.names import FILTERS_KEY, step
from cachectl.servers.link import Command, Link, pack
from cachectl.servers.throttle import Throttle
from cachectl.servers.topology import Deployment, Node

PIECE_BYTES = 256 * 1024
_SHA = hashlib.sha1(commands.SCRIPT, usedforsecurity=False).hexdigest()
_ATTEMPTS = 10
_MOST_UNREAD = 64
_TRY_AGAIN_S = 0.02
Speller = Callable[[Filter], Sequence[bytes]]
Offsets = Callable[[Shape, Sequence[bytes]], list[int]]


class OutOfMemory(CannotFinish):
    """Redis is at its limit and refuses writes."""


class Moving(CannotFinish):
    """A cluster runs no script on several keys of a slot that is on its way to another node."""


class FilterStore:
    """It waits up to `patience_s` for its slot to finish moving."""

    def __init__(self, deployment: Deployment, keys: FilterKeys, patience_s: float = 3) -> None:
        self.deployment = deployment
        self.keys = keys
        self._patience_s = patience_s
        self._seen: Generations | None = None

    @property
    def node(self) -> Node:
        return self.deployment.node_for(self.keys.live)

    def step(self, name: str, *arguments: Argument, link: Link | None = None) -> Any:
        """Run a step of filter.lua."""
        link, call = link or self.node.link, self._call(name, arguments)
        deadline = time.monotonic() + self._patience_s
        while True:
            command, reply = "EVALSHA", link.attempt("EVALSHA", _SHA, *call)
            if _code(reply) == "NOSCRIPT":
                command, reply = "EVAL", link.attempt("EVAL", commands.SCRIPT, *call)
            if _code(reply) != "TRYAGAIN" or time.monotonic() >= deadline:
                return self._expected(command, reply)
            time.sleep(_TRY_AGAIN_S)

    def _start_steps(
        self, name: str, each_arguments: Iterable[Sequence[Argument]]
    ) -> Callable[[], bool]:
        """Returns what waits for the last of them, and says whether all succeeded.

        The first teaches the server the script; the rest do not wait.
        """
        link, calls = self.node.link, iter(each_arguments)
        if (first := next(calls, None)) is not None and not self.step(name, *first):
            return lambda: False
        unread: list[Command] = []
        for arguments in calls:
            unread.append(("EVALSHA", _SHA, *self._call(name, arguments)))
            link.send(pack(*unread[-1]))
            if len(unread) == _MOST_UNREAD:
                if not self._all_succeeded(link.replies_to(unread)):
                    return lambda: False
                unread = []
        return lambda: self._all_succeeded(link.replies_to(unread))

    def _all_succeeded(self, replies: Sequence[Any]) -> bool:
        passing = any(_code(reply) in ("NOSCRIPT", "TRYAGAIN") for reply in replies)
        return not passing and all(self._expected("EVALSHA", reply) for reply in replies)

    def _call(self, name: str, arguments: Sequence[Argument]) -> tuple[Argument, ...]:
        live = self.keys.live
        keys = [*self.keys.for_script, *([live + b":a", live + b":b"] if name == "upload" else [])]
        return (len(keys), *keys, step(name), *arguments)

    def _expected(self, command: str, reply: Any) -> Any:
        link = self.node.link
        if isinstance(reply, Refusal) and "OOM " in str(reply):
            raise OutOfMemory(f"{link.endpoint} is out of memory", "Raise its maxmemory.")
        if _code(reply) == "TRYAGAIN":
            raise Moving(
                f"the slot of the filter '{self.keys.name}' is moving to another node",
                "Try again when it has arrived.",
            )
        return link.expect(command, reply)

    def reconnect(self) -> None:
        """After a long wait for Postgres, in which a server may have closed an idle connection."""
        for node in self.deployment.nodes:
            node.link.close()
            node.link = node.open_link()

    def read(self) -> Generations:
        self._seen = Generations.parse(self.step("read"))
        return self._seen

    def require(self) -> Filter:
        live = self.read().live
        if isinstance(live, Filter):
            return live
        name = self.keys.name
        if live == "unknown-version":
            raise CannotFinish(f"the filter '{name}' is in a newer format", "Upgrade cachectl.")
        if live == "damaged":
            raise CannotFinish(f"the filter '{name}' is damaged", "Build it again.")
        known = indexed_names(self.deployment)
        hint = "It was evicted or deleted. Build it again." if name in known else ""
        raise UsageError(
            f"there is no filter '{name}' on {self.deployment.address}",
            hint or did_you_mean(name, known),
        )

    def look_up(self, live: Filter, spelled: Sequence[bytes]) -> list[bool] | None:
        """Whether each value's bits are set; None if `live` was replaced or spoiled meanwhile."""
        found: list[bool] = []
        for share in commands.chunks(len(spelled), [live]):
            command = commands.lookup_command(self.keys.live, live, spelled[share])
            reply = self.node.link.expect("BITFIELD_RO", self.node.link.attempt(*command))
            lookup = commands.parse_lookup(live, reply)
            if lookup is None or lookup.spoiled != live.spoiled:
                return None
            found += lookup.found
        return found

    def add(self, spell_for: Speller, offsets_of: Offsets = commands.offsets_of) -> Generations:
        """Add to the filter and to any draft, as each spells the values. Creates no key."""
        return self.start_adding(spell_for, offsets_of)()

    def start_adding(self, spell_for: Speller, offsets_of: Offsets) -> Callable[[], Generations]:
        """`add`, short of the wait for the server. Finish it before any other use of the node."""

        def send(seen: Generations) -> Callable[[], bool]:
            spelled = [(each, spell_for(each)) for each in seen.usable]
            # Even with nothing to add: what was last seen may be out of date.
            most = max([1, *(len(values) for _, values in spelled)])
            shares = (
                {each.generation: offsets_of(each.shape, values[share]) for each, values in spelled}
                for share in commands.chunks(most, seen.usable)
            )
            return self._start_steps("add", (commands.add_arguments(seen, s) for s in shares))

        first_seen = self._seen or self.read()
        succeeded = send(first_seen)

        def finish() -> Generations:
            if succeeded():
                return first_seen
            for _ in range(_ATTEMPTS):
                if send(seen := self.read())():
                    return seen
            raise CannotFinish(f"the filter '{self.keys.name}' keeps being replaced")

        return finish

    def remove(self, live: Filter, spelled: Sequence[bytes], offsets_of: Offsets) -> None:
        """Lower the counters of values that this generation has counted. Never call it twice."""
        shares = (spelled[share] for share in commands.chunks(len(spelled), [live]))
        token = commands.token(live)
        self._start_steps("remove", ([token, *offsets_of(live.shape, s)] for s in shares))()

    def count_set(self, live: Filter, throttle: Throttle) -> int:
        """How many of its bits are set, or of its counters are above zero."""
        if not live.shape.counting:
            return sum(count for _, count in self.pieces("BITCOUNT", live, throttle))
        digits = (piece.hex() for _, piece in self.pieces("GETRANGE", live, throttle))
        return sum(len(text) - text.count("0") for text in digits)

    def pieces(self, command: str, live: Filter, throttle: Throttle) -> Iterator[tuple[int, Any]]:
        """GETRANGE or BITCOUNT of each piece of the bits, with the piece's place among them."""
        for start in range(HEADER_BYTES, live.end_offset, PIECE_BYTES):
            last = min(start + PIECE_BYTES, live.end_offset) - 1
            with throttle.turn():
                reply = self.node.link.call(command, self.keys.live, start, last)
            yield start - HEADER_BYTES, reply

    def require_still(self, live: Filter) -> Filter:
        now = self.require()
        if now.generation != live.generation:
            raise CannotFinish(f"the filter '{self.keys.name}' was rebuilt meanwhile", "Try again.")
        return now

    def enlist(self) -> None:
        if self.keys.prefix == PREFIX:
            self.deployment.node_for(FILTERS_KEY).link.call("SADD", FILTERS_KEY, self.keys.name)

    def drop(self) -> bool:
        """Whether there was anything to drop. A build under way fails."""
        deleted = self.node.link.call("DEL", *self.keys.for_script)
        if self.keys.prefix == PREFIX:
            index = self.deployment.node_for(FILTERS_KEY).link
            deleted += index.call("SREM", FILTERS_KEY, self.keys.name)
        return bool(deleted)


def _code(reply: Any) -> str | None:
    return reply.code if isinstance(reply, Refusal) else None


def indexed_names(deployment: Deployment) -> list[str]:
    names = deployment.node_for(FILTERS_KEY).link.call("SMEMBERS", FILTERS_KEY)
    return sorted(name.decode(errors="replace") for name in names)
