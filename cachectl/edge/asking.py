"""Sends one GET request, to a page's own URL or to a twin that no visitor asks for."""

import asyncio
import contextlib
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

import aiohttp
from yarl import URL

from cachectl.edge.reply import Reply
from cachectl.servers.http import Header

MOST_BYTES = 2 << 20
_BODY_S = 2  # a stream of events never ends
_WORD = re.compile(rb"""[^\s"'<>,]+""")
_PART_OF_THE_CONTENT = ("location", "content-language", "access-control-allow-origin")


@dataclass(frozen=True)
class Answer:
    reply: Reply
    content: bytes = field(repr=False)
    whole: bool

    @property
    def words(self) -> set[bytes]:
        return set(_WORD.findall(self.content))


def new_mark() -> str:
    """It cannot be guessed, since whoever has it can ask for what a cache stored under it."""
    return secrets.token_hex(16)


class Asker:
    def __init__(self, session: aiohttp.ClientSession, url: URL, always: Sequence[Header]) -> None:
        self._session, self._url, self._always = session, url, always

    async def get(self, *more: Header, mark: str | None = None) -> Answer:
        """With a mark, it asks for the twin that has this mark as a parameter."""
        url, headers = self._url, [*self._always, *more]
        if mark:
            joint = "&" if url.raw_query_string else "?"
            url = URL(f"{str(url).removesuffix('?')}{joint}cachectl={mark}", encoded=True)
        if "accept-encoding" not in {name.lower() for name, _ in headers}:
            headers.append(("Accept-Encoding", "identity"))
        body, whole = bytearray(), False
        async with self._session.get(url, headers=headers, allow_redirects=False) as response:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BODY_S):
                    while len(body) <= MOST_BYTES and (piece := await response.content.readany()):
                        body += piece
                    whole = len(body) <= MOST_BYTES
        reply = Reply(response.status, response.raw_headers)
        head = " ".join([str(reply.status), *map(reply.get, _PART_OF_THE_CONTENT), ""])
        content = head.encode() + body[:MOST_BYTES]
        if mark:  # a page may quote its own URL, as a link to the login does
            content = content.replace(mark.encode(), b"0" * len(mark))
        return Answer(reply, content, whole)


def condition(reply: Reply) -> Header | None:
    """The header that asks whether a copy of this reply still holds."""
    if reply.status != 200 or not reply.has_validator:
        return None
    etags = reply.all("etag")
    value = (etags or reply.all("last-modified"))[0]
    if not (value.isascii() and value.isprintable()):  # it could not be sent back as it came
        return None
    return "If-None-Match" if etags else "If-Modified-Since", value
