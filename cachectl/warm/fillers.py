"""The two ways to have the application fill a key: its cached function, and its URLs."""

import asyncio
import contextlib
import inspect
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from typing import Any, Protocol
from urllib.parse import quote

import aiohttp

from cachectl.client.decorator import Recipe
from cachectl.errors import UsageError, did_you_mean
from cachectl.keynames.templates import layout_of
from cachectl.keynames.urls import shown_url
from cachectl.servers import http
from cachectl.servers.application import TooSlow, alarm, import_cached
from cachectl.text import escape, unescape

TOO_SLOW = "no answer in time"
_OVERLOADED = (429, 502, 503, 504)
_CLOSES_WITHIN_S = 1
_FIELD = re.compile(r"\{([^{}]*)\}")


@dataclass(frozen=True)
class Attempt:
    seconds: float = 0
    problem: str | None = None
    overloaded: bool = False
    gone: bool = False  # the service says that there is no such row


class Callers:
    """Where the calls run. None of its threads can keep the command from ending."""

    def __init__(self, concurrency: int, timeout_s: float) -> None:
        self.concurrency, self.timeout_s = concurrency, timeout_s
        self._closing = contextlib.ExitStack()

    def close(self) -> None:
        self._closing.close()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for all calls, as the application's pools expect."""
        runner, ended = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
        loop = runner.get_loop()

        def serve() -> None:
            with runner:  # which ends by cancelling the application's own tasks
                runner.run(ended.wait())

        (thread := threading.Thread(target=serve, daemon=True)).start()
        self._closing.callback(thread.join, _CLOSES_WITHIN_S)
        self._closing.callback(loop.call_soon_threadsafe, ended.set)
        return loop

    @cached_property
    def _threads(self) -> ThreadPool:
        return self._closing.enter_context(ThreadPool(self.concurrency))

    def on_loop(self, call: Callable[[], Awaitable[Attempt]]) -> Future[Attempt]:
        async def limited() -> Attempt:
            try:
                async with asyncio.timeout(self.timeout_s):
                    return await call()
            except TimeoutError:
                return Attempt(self.timeout_s, TOO_SLOW, overloaded=True)

        return asyncio.run_coroutine_threadsafe(limited(), self._loop)

    def blocking(self, call: Callable[[], Attempt]) -> Future[Attempt]:
        future = Future[Attempt]()
        if self.concurrency > 1:
            self._threads.apply_async(call, callback=future.set_result)
            return future
        try:  # in this thread, since the application's connections may belong to it
            with alarm(self.timeout_s):
                attempt = call()
        except TooSlow:
            attempt = Attempt(self.timeout_s, TOO_SLOW, overloaded=True)
        future.set_result(attempt)
        return future

    def open_session(self, options: http.HttpOptions) -> aiohttp.ClientSession:
        """Call it on the loop."""
        session, loop = http.open_session(options), self._loop
        self._closing.callback(
            lambda: asyncio.run_coroutine_threadsafe(session.close(), loop).result()
        )
        return session


Start = Callable[[Callers], Future[Attempt]]


class Filler(Protocol):
    description: str
    template: str
    is_blocking: bool

    def start_for(self, key: bytes) -> Start | None:
        """None if the key is not one of its own."""


class FunctionFiller:
    def __init__(self, spec: str) -> None:
        self._function = import_cached(spec)
        self.recipe: Recipe = self._function.cachectl_recipe
        template = self.recipe.template
        self.description, self.template = spec, self.recipe.prefix + template.text
        self.is_blocking = not inspect.iscoroutinefunction(self._function)
        if missing := template.not_in_keys():
            why = f"which does not hold '{missing}'"
            if missing in template.context:
                why = f"since '{missing}' comes from context=, which only the application can set"
            raise UsageError(
                f"--app: {spec} cannot be called from a key alone, {why}",
                "Warm it through the service instead, with --key and --http.",
            )

    def start_for(self, key: bytes) -> Start | None:
        text, prefix = key.decode(errors="surrogateescape"), self.recipe.prefix
        if not text.startswith(prefix):
            return None
        arguments = self.recipe.template.arguments_in(text.removeprefix(prefix))
        if arguments is None:
            return None
        if self.is_blocking:
            return lambda callers: callers.blocking(partial(self._call, arguments))
        return lambda callers: callers.on_loop(partial(self._await, arguments))

    def _call(self, arguments: dict[str, Any]) -> Attempt:
        with self._attempting() as outcome:
            self._function(**arguments)
        return outcome[0]

    async def _await(self, arguments: dict[str, Any]) -> Attempt:
        with self._attempting() as outcome:
            await self._function(**arguments)
        return outcome[0]

    @contextlib.contextmanager
    def _attempting(self) -> Iterator[list[Attempt]]:
        """The list holds the attempt once the block has ended."""
        outcome, began, problem = list[Attempt](), time.monotonic(), None
        try:
            yield outcome
        except self.recipe.not_found:
            pass  # which is cached too
        except (Exception, SystemExit) as error:  # its text can quote values
            problem = f"the function raised {type(error).__name__}"
        outcome.append(Attempt(time.monotonic() - began, problem))


class UrlFiller:
    is_blocking = False

    def __init__(self, template: str, url: str, options: http.HttpOptions) -> None:
        self.template, self.description = template, shown_url(url)
        self._layout = layout_of(template)
        self._url, self._options = url.strip(), options
        self._check(self._layout.fields, _FIELD.findall(self._url))
        options.check(example := _FIELD.sub("1", self._url))
        self._headers = http.visitors_headers(options, example)
        self._session: aiohttp.ClientSession | None = None

    def _check(self, in_key: Sequence[str], in_url: Sequence[str]) -> None:
        if _FIELD.search(re.split("[/?]", self._url.partition("://")[2])[0]):
            raise UsageError("a field can be in the URL's path or query, not in its host")
        for name in in_url:
            if name not in in_key:
                raise UsageError(
                    f"{{{name}}} in --http is not a field of --key", did_you_mean(name, in_key)
                )
        if in_key and not in_url:
            raise UsageError(f"--http must hold {{{in_key[0]}}}, or each key would get one URL")

    def start_for(self, key: bytes) -> Start | None:
        parts = self._layout.parts_in(escape(key), escaped=False)
        # As a part of a path, dots would lead to another page.
        if parts is None or {".", ".."} & {*parts}:
            return None
        values = dict(zip(self._layout.fields, parts, strict=True))
        url = _FIELD.sub(lambda field: quote(unescape(values[field[1]]), safe=""), self._url)
        return lambda callers: callers.on_loop(partial(self._get, callers, url))

    async def _get(self, callers: Callers, url: str) -> Attempt:
        self._session = self._session or callers.open_session(self._options)
        began = time.monotonic()
        try:
            status = await http.status_of(self._session, http.parse_url(url), self._headers)
        except (aiohttp.ClientError, OSError) as error:
            return Attempt(time.monotonic() - began, http.why_failed(error), overloaded=True)
        took_s = time.monotonic() - began
        if status < 300 or status in http.GONE:
            return Attempt(took_s, gone=status in http.GONE)
        return Attempt(took_s, f"HTTP {status}", overloaded=status in _OVERLOADED)
