"""Sends the few GET requests that show how one URL is cached."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from urllib.parse import urljoin

import aiohttp

from cachectl.edge.page import Effect, HeaderTrial, Page
from cachectl.edge.reply import Reply
from cachectl.errors import UsageError
from cachectl.keynames.urls import shown_url
from cachectl.servers.http import Header, HttpOptions, login_in, open_session, parse_url, why_failed

MOST_URLS, MOST_BYTES = 100, 2 << 20
_BODY_S = 2  # a stream of events never ends
_AT_ONCE = 4
_WORD = re.compile(rb"""[^\s"'<>,]+""")
_PART_OF_THE_CONTENT = ("location", "content-language", "access-control-allow-origin")
_FOR_EVERY_REQUEST = "host"


@dataclass(frozen=True)
class _Answer:
    reply: Reply
    content: bytes = field(repr=False)
    whole: bool

    @property
    def words(self) -> set[bytes]:
        return set(_WORD.findall(self.content))


def probe_all(
    urls: Sequence[str], options: HttpOptions, progress: Callable[[int, int], None]
) -> list[Page]:
    urls = list(dict.fromkeys(url.strip() for url in urls))
    if len(urls) > MOST_URLS:
        raise UsageError(f"at most {MOST_URLS} URLs can be checked at once")
    options.check(*urls)

    async def run() -> list[Page]:
        turns, pages = asyncio.Semaphore(_AT_ONCE), dict[str, Page]()

        async def one(url: str) -> None:
            async with turns:
                try:
                    pages[url] = await _Probe(session, url, options.headers).page()
                except (aiohttp.ClientError, OSError) as error:
                    pages[url] = Page(shown_url(url), failure=why_failed(error))
            progress(len(pages), len(urls))

        async with open_session(options) as session:
            await asyncio.gather(*map(one, urls))
        return [pages[url] for url in urls]

    return asyncio.run(run())


class _Probe:
    def __init__(self, session: aiohttp.ClientSession, url: str, given: Sequence[Header]) -> None:
        self._session, self._url, self._shown = session, parse_url(url), shown_url(url)
        self._always = [each for each in given if each[0].lower() == _FOR_EVERY_REQUEST]
        self._always += login_in(url)
        self._tried = [each for each in given if each not in self._always]

    async def page(self) -> Page:
        # The plain requests come first, so that a cache in front fills with what anyone may see.
        plain = [await self._get(), await self._get()]
        last = plain[-1]
        compressed = await self._get(("Accept-Encoding", "gzip, br, zstd"))
        condition = _condition(last.reply)
        conditional = await self._get(condition) if condition else None
        trial = await self._try_headers(plain) if self._tried else None
        return Page(
            self._shown,
            [each.reply for each in plain],
            compressed.reply,
            conditional.reply if conditional else None,
            bool(conditional and conditional.content != last.content),
            trial,
            self._redirect(last.reply),
        )

    def _redirect(self, reply: Reply) -> str | None:
        if not (300 <= reply.status < 400 and (location := reply.get("location"))):
            return None
        with contextlib.suppress(ValueError):
            location = urljoin(self._shown, location)
        return shown_url(location)

    async def _try_headers(self, plain: list[_Answer]) -> HeaderTrial:
        """They take turns with a plain request, so that the time of day makes no difference."""
        unstored = ("Cache-Control", "no-store")  # asks a cache not to keep the user's own page
        own = [await self._get(unstored, *self._tried)]
        plain.append(await self._get())
        own.append(await self._get(unstored, *self._tried))
        effect = _effect(plain, own)
        names = list(dict.fromkeys(name.lower() for name, _ in self._tried))
        if effect == "differs" and len(names) > 1:
            deciding = []
            for name in names:
                alone = [each for each in self._tried if each[0].lower() == name]
                others = [each for each in self._tried if each not in alone]
                # Two logins can stand in for each other, and one can need another header.
                if (
                    _effect(plain, [await self._get(unstored, *alone)]) == "differs"
                    or _effect(own, [await self._get(unstored, *others)]) == "differs"
                ):
                    deciding.append(name)
            names = deciding or names
        return HeaderTrial([each.reply for each in own], effect, names)

    async def _get(self, *more: Header) -> _Answer:
        headers = [*self._always, *more]
        names = {name.lower() for name, _ in headers}
        headers += [("Accept-Encoding", "identity")] * ("accept-encoding" not in names)
        body, whole = bytearray(), False
        async with self._session.get(self._url, headers=headers, allow_redirects=False) as response:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BODY_S):
                    while len(body) <= MOST_BYTES and (piece := await response.content.readany()):
                        body += piece
                    whole = len(body) <= MOST_BYTES
        reply = Reply(response.status, response.raw_headers, authorized="authorization" in names)
        head = " ".join([str(reply.status), *map(reply.get, _PART_OF_THE_CONTENT), ""])
        return _Answer(reply, head.encode() + body[:MOST_BYTES], whole)


def _condition(reply: Reply) -> Header | None:
    if reply.status != 200 or not reply.has_validator:
        return None
    etags = reply.all("etag")
    value = (etags or reply.all("last-modified"))[0]
    if not (value.isascii() and value.isprintable()):  # it could not be sent back as it came
        return None
    return "If-None-Match" if etags else "If-Modified-Since", value


def _effect(usual: Sequence[_Answer], others: Sequence[_Answer]) -> Effect:
    """On a page with a clock or a nonce, only a word that is always on one side counts."""
    contents = {each.content for each in usual}
    whole = all(each.whole for each in (*usual, *others))
    if len(contents) == 1 and any(each.content in contents for each in others):
        return "same" if whole else "cut short"
    if len(contents) == 1 and whole:
        return "differs"
    first, second = ([each.words for each in side] for side in (usual, others))
    only_first = set.intersection(*first).difference(*second)
    only_second = set.intersection(*second).difference(*first) if len(second) > 1 else set()
    cut_by_time = any(
        not each.whole and len(each.content) < MOST_BYTES for each in (*usual, *others)
    )
    if (only_first or only_second) and not cut_by_time:
        return "differs"
    return "unsteady" if whole else "cut short"
