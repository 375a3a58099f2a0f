"""One line of progress on stderr, for work that turns out to be long."""

import shutil
import sys
import time
from typing import Self

from cachectl.text import printable

_FIRST_AFTER_S = 0.5
_TERMINAL_EVERY_S = 0.1
_LOG_EVERY_S = 10


class ProgressLine:
    def __init__(self, doing: str, unit: str = "keys") -> None:
        self._doing, self._unit = doing, unit
        self._terminal = sys.stderr.isatty()
        self._started = time.monotonic()
        self._next_at = self._started + (_FIRST_AFTER_S if self._terminal else _LOG_EVERY_S)
        self._width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()

    def _clear(self) -> None:
        if self._width:
            sys.stderr.write("\r" + " " * self._width + "\r")
            sys.stderr.flush()

    def notice(self, text: str) -> None:
        self._clear()
        sys.stderr.write(printable(text) + "\n")

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now < self._next_at:
            return
        line = f"{self._doing}: {done:,} {self._unit}"
        if 0 < done < total:
            left_s = (now - self._started) * (total - done) / done
            line = f"{self._doing}: {done:,} of {total:,} {self._unit}, {left_s:.0f} s left"
        if self._terminal:
            line = line.ljust(self._width)[: shutil.get_terminal_size().columns - 1]
            self._width = len(line)
        sys.stderr.write(f"\r{line}" if self._terminal else f"{line}\n")
        sys.stderr.flush()
        self._next_at = now + (_TERMINAL_EVERY_S if self._terminal else _LOG_EVERY_S)
