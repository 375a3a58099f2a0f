"""Sends a command on to the node that a cluster names, while its slot moves or after it has."""

from collections.abc import Callable, Sequence
from typing import Any

from cachectl.protocol.address import Endpoint
from cachectl.protocol.cluster import announced
from cachectl.protocol.faults import ConnectionFault, Refusal
from cachectl.servers.link import Command, Link

_MOST_HOPS = 5


class Redirects:
    """Of one connection, with connections of its own to the other nodes.

    A node that cannot be reached leaves the refusal as the reply.
    """

    def __init__(self, origin: Endpoint, open_link: Callable[[Endpoint], Link]) -> None:
        self._origin, self._open_link = origin, open_link
        self._links: dict[Endpoint, Link] = {}
        self._watching: Endpoint | None = None  # where a WATCH was sent on to

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def follow(self, commands: Sequence[Command], replies: list[Any]) -> list[Any]:
        if self._watching and commands and commands[-1][0] == "UNWATCH":
            self._send(self._watching, [("UNWATCH",)])
            self._watching = None
        if commands and commands[0][0] == "MULTI":
            return self._follow_a_transaction(commands, replies)
        for _ in range(_MOST_HOPS):
            shares: dict[Endpoint, list[int]] = {}
            for place, reply in enumerate(replies):
                if isinstance(reply, Refusal) and (target := self._target(reply)):
                    shares.setdefault(target, []).append(place)
            if not shares:
                break
            for target, places in shares.items():
                asking = [each for p in places for each in _asking(commands[p], replies[p])]
                if (answers := self._send(target, asking)) is None:
                    return replies
                for place, answer in zip(places, answers[1::2], strict=True):
                    replies[place] = answer
                    if commands[place][0] == "WATCH" and not isinstance(answer, Refusal):
                        self._watching = target
        return replies

    def _follow_a_transaction(self, commands: Sequence[Command], replies: list[Any]) -> list[Any]:
        """Only to where its WATCH went. Elsewhere it ends as if the watched key had changed."""
        watching, self._watching = self._watching, None
        moved = next((r for r in replies if isinstance(r, Refusal) and self._target(r)), None)
        if moved and watching == self._target(moved) and watching:
            answers = self._send(watching, [*_asking(commands[0], moved), *commands[1:]])
            if answers and not any(isinstance(a, Refusal) and self._target(a) for a in answers[1:]):
                return answers[1:]
        if watching:
            self._send(watching, [("UNWATCH",)])
        return [b"OK", *[b"QUEUED"] * (len(commands) - 2), None] if moved else replies

    def _target(self, refusal: Refusal) -> Endpoint | None:
        if refusal.code not in ("MOVED", "ASK"):
            return None
        host, _, port = str(refusal).split()[-1].rpartition(":")
        return announced(host, port, self._origin)

    def _send(self, target: Endpoint, commands: Sequence[Command]) -> list[Any] | None:
        if target not in self._links:
            try:
                self._links[target] = self._open_link(target)
            except ConnectionFault:
                return None
        return self._links[target].pipeline(commands)


def _asking(command: Command, redirect: Refusal) -> tuple[Command, Command]:
    """Two commands in either case, so that their replies line up."""
    return ("ASKING",) if redirect.code == "ASK" else ("PING",), command
