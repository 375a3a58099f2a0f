"""Runs a Lua script by its hash, and sends the text only to a server that lacks it."""

import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from redis.exceptions import NoScriptError

from cachectl.client.transport.links import Command
from cachectl.client.transport.router import Router


class Script:
    """A single-key script in `cachectl.client`."""

    def __init__(self, file_name: str) -> None:
        self._source = files("cachectl.client").joinpath(file_name).read_bytes()
        self.sha = hashlib.sha1(self._source, usedforsecurity=False).hexdigest()

    async def run(self, router: Router, calls: Sequence[Command]) -> list[Any]:
        """Each call is the key, then the arguments."""
        if not calls:
            return []
        replies = await router.execute([(b"EVALSHA", self.sha, 1, *call) for call in calls])
        unknown = [i for i, reply in enumerate(replies) if isinstance(reply, NoScriptError)]
        if unknown:
            again = await router.execute([(b"EVAL", self._source, 1, *calls[i]) for i in unknown])
            for index, reply in zip(unknown, again, strict=True):
                replies[index] = reply
        return replies
