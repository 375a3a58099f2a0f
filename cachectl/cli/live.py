"""Takes one sample of traffic after another, and shows each: `top` and `hitrate --watch`."""

import contextlib
import io
import sys
import time
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import click

from cachectl.cli.collect import Observing
from cachectl.cli.invocation import Invocation
from cachectl.errors import CannotFinish, Exit
from cachectl.report import screen, terminal
from cachectl.report.model import Document
from cachectl.report.screen import Line
from cachectl.servers.topology import Deployment
from cachectl.traffic.measure import Session
from cachectl.traffic.result import Traffic

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)
Observe = Callable[[Deployment], Traffic]


class View(Protocol[T_contra]):
    def update(self, sample: T_contra, /) -> None: ...
    def press(self, key: str) -> None: ...
    def keys(self) -> str: ...
    def lines(self, width: int, height: int) -> list[Line]: ...


class DocumentView(Generic[T]):
    """As much of a report as fits."""

    def __init__(self, document: Callable[[T], Document]) -> None:
        self._document, self._first = document, 0
        self._lines: list[str] = []

    def update(self, sample: T) -> None:
        terminal.render(self._document(sample), text := io.StringIO())
        self._lines = text.getvalue().splitlines()

    def press(self, key: str) -> None:
        step = {"j": 5, "k": -5}.get(key, 0)
        self._first = max(min(self._first + step, len(self._lines) - 5), 0)

    def keys(self) -> str:
        return "q quit  p pause  j k scroll"

    def lines(self, width: int, height: int) -> list[Line]:
        return list(map(Line, self._lines[self._first :][:height]))


class _Live(Generic[T]):
    def __init__(self, view: View[T]) -> None:
        self.view = view
        self.quit = self.paused = False
        self.status = "measuring"
        self._size = (0, 0)

    def draw(self) -> None:
        width, height = self._size = screen.size()
        lines = self.view.lines(width, height - 1)[: height - 1]
        status = "PAUSED" if self.paused else self.status
        footer = Line(f"{status}  {self.view.keys()}".strip(), "1" if status else "2")
        screen.draw([*lines, *[Line("")] * (height - 1 - len(lines)), footer])

    def stopped(self) -> bool:
        """It also answers keys, and a change of the terminal's size."""
        for key in (keys := screen.keys()):
            self.quit |= key == "q"
            self.paused ^= key in "p "
            self.view.press(key)
        if keys or screen.size() != self._size:
            self.draw()
        return self.quit or self.paused

    def rest(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (not self.stopped() and time.monotonic() < until) or (self.paused and not self.quit):
            time.sleep(0.02)


def show_live(
    run: Invocation,
    observing: Observing,
    sample: Callable[[Deployment, Observe], T],
    view: View[T],
    document: Callable[[T], Document],
) -> Exit:
    """On a screen until q or Ctrl-C. Into a pipe, one report after another."""
    with run.connect() as deployment:
        observing.settle_consent(deployment)
    live = _Live(view) if screen.is_available() else None
    # The watchdog ends last, so that what it may say is on the ordinary screen.
    with (
        Session(live.stopped if live else lambda: False) as session,
        contextlib.ExitStack() as stack,
    ):

        def observe(deployment: Deployment) -> Traffic:
            traffic = observing(deployment, session)
            if traffic.interrupted:
                raise KeyboardInterrupt
            return traffic

        def take() -> T:
            with run.connect() as deployment:
                return sample(deployment, observe)

        while not live:
            terminal.render(document(take()), sys.stdout)
            click.echo()
        stack.enter_context(screen.taken_over())
        worked = False
        while not live.quit:
            live.draw()
            try:
                taken = take()
            except CannotFinish as error:
                if not worked:
                    raise
                live.status = f"Trying again: {error}."
                live.draw()
                live.rest(1)
                continue
            if not (live.quit or live.paused):  # or it was cut short
                view.update(taken)
                live.status, worked = "", True
            live.rest(0)
    return Exit.DONE
