"""Runs a Lua script by its hash, and sends the text only to a server that lacks it."""

import hashlib
from collections.abc import Sequence
from typing import Any

from cachectl.client.transport.connections import Command
from cachectl.client.transport.pool import Lane, has_code
from cachectl.client.transport.router import Router


class Script:
    """A script whose `keys` share a slot."""

    def __init__(self, source: bytes, keys: int = 1) -> None:
        self._source = source
        self._keys = keys
        self._sha = hashlib.sha1(self._source, usedforsecurity=False).hexdigest()

    async def run(
        self, router: Router, calls: Sequence[Command], lane: Lane = "normal"
    ) -> list[Any]:
        """Each call is the keys, then the arguments."""
        commands: list[Command] = [(b"EVALSHA", self._sha, self._keys, *call) for call in calls]
        replies: list[Any] = [None] * len(calls)
        todo = list(range(len(calls)))
        while todo:
            answers = await router.execute([commands[index] for index in todo], lane)
            for index, answer in zip(todo, answers, strict=True):
                replies[index] = answer
            todo = [index for index in todo if has_code(replies[index], "NOSCRIPT")]
            if todo:  # one copy of the text teaches that server the hash for the rest
                commands[todo[0]] = (b"EVAL", self._source, self._keys, *calls[todo[0]])
        return replies
