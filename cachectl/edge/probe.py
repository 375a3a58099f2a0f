"""Learns how each URL is cached: first as a stranger, then, where that is safe, as the user."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from urllib.parse import urljoin

import aiohttp

from cachectl.edge import front
from cachectl.edge.asking import Asker, condition, new_mark
from cachectl.edge.page import Page
from cachectl.edge.reply import Reply
from cachectl.edge.trial import Trial
from cachectl.errors import UsageError
from cachectl.keynames.urls import shown_url
from cachectl.servers.http import Header, HttpOptions, login_in, open_session, parse_url, why_failed

MOST_URLS = 100
_AT_ONCE = 4
_TWINS = 3  # one may reach a node of the cache that has no copy yet
_FOR_EVERY_REQUEST = "host"


def probe_all(
    urls: Sequence[str],
    options: HttpOptions,
    progress: Callable[[int, int], None],
    *,
    agreed: bool = False,
) -> list[Page]:
    """`agreed` sends the user's headers also where a visitor could be given the answer."""
    urls = list(dict.fromkeys(url.strip() for url in urls))
    if len(urls) > MOST_URLS:
        raise UsageError(f"at most {MOST_URLS} URLs can be checked at once")
    options.check(*urls)

    async def run() -> list[Page]:
        turns, done = asyncio.Semaphore(_AT_ONCE), list[str]()

        async def one(url: str) -> Page:
            async with turns:
                try:
                    page = await _Probe(session, url, options.headers).page(agreed)
                except (aiohttp.ClientError, OSError) as error:
                    page = Page(shown_url(url), failure=why_failed(error))
            done.append(url)
            progress(len(done), len(urls))
            return page

        async with open_session(options) as session:
            return await asyncio.gather(*map(one, urls))

    return asyncio.run(run())


class _Probe:
    def __init__(self, session: aiohttp.ClientSession, url: str, given: Sequence[Header]) -> None:
        always = [each for each in given if each[0].lower() == _FOR_EVERY_REQUEST]
        self._asker = Asker(session, parse_url(url), always)
        self._home = Asker(session, parse_url(url).origin() / "", always)
        self._tried = [*(each for each in given if each not in always), *login_in(url)]
        self._shown = shown_url(url)

    async def page(self, agreed: bool) -> Page:
        page = await self._as_a_stranger()
        if not self._tried:
            return page
        usual = [await self._asker.get(mark=new_mark()) for _ in range(_TWINS)]
        twins = [each.reply for each in usual]
        if (risk := await self._risk(page, twins)) and not agreed:
            return replace(page, withheld=risk)
        marks: Callable[[], str | None] = new_mark
        if _refusal(page, twins):
            marks, usual = lambda: None, [await self._asker.get(), await self._asker.get()]
        # Few caches obey this. It is left out where it is not needed, since it can hide a leak.
        caution = [] if page.was_hit and not risk else [("Cache-Control", "no-store")]
        return replace(page, trial=await Trial(self._asker, self._tried, marks, caution).run(usual))

    async def _as_a_stranger(self) -> Page:
        get = self._asker.get
        first, second = await get(), await get()
        compressed = await get(("Accept-Encoding", "gzip, br, zstd"))
        asked = condition(second.reply)
        conditional = await get(asked) if asked else None
        return Page(
            self._shown,
            [first.reply, second.reply],
            compressed.reply,
            conditional.reply if conditional else None,
            bool(conditional and conditional.content != second.content),
            redirect=self._redirect(second.reply),
        )

    async def _risk(self, page: Page, twins: Sequence[Reply]) -> str | None:
        """Why a URL with one more parameter may not keep the user's page from visitors."""
        if any(_taken_for(page.reply, twin) for twin in twins):
            return "the cache in front ignores an added parameter"
        if status := _refusal(page, twins):
            return f"it answers {status} once a parameter is added"
        if page.was_hit or not (page.front or page.from_a_cache):
            return None
        # A cache that stores nothing of this page for strangers cannot show its key here.
        if not page.front:
            return "an unknown cache is in front, and may ignore an added parameter"
        if careless := [cache.name for cache in page.front if not cache.keys_on_query]:
            return f"{careless[0]} is in front, and by default ignores an added parameter"
        with contextlib.suppress(aiohttp.ClientError, OSError):
            home = await self._home.get()
            if _taken_for(home.reply, (await self._home.get(mark=new_mark())).reply):
                return "the cache in front ignores a parameter that is added to the home page"
        return None

    def _redirect(self, reply: Reply) -> str | None:
        if not (300 <= reply.status < 400 and (location := reply.get("location"))):
            return None
        with contextlib.suppress(ValueError):
            location = urljoin(self._shown, location)
        return shown_url(location)


def _taken_for(page: Reply, twin: Reply) -> bool:
    """Nobody has asked for the twin before, so a cache that has it has the page's copy."""
    return front.had_a_copy(twin) or front.are_one_copy(page, twin)


def _refusal(page: Page, twins: Sequence[Reply]) -> int | None:
    """The status with which an added parameter is turned away, as it is on a signed URL."""
    return next((twin.status for twin in twins if twin.status != page.reply.status), None)
