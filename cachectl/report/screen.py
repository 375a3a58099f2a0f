"""A full terminal screen that reads single keys, and is put back as it was."""

import contextlib
import os
import select
import shutil
import signal
import sys
import termios
import tty
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size

from cachectl.text import printable

_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[0m\x1b[?25h\x1b[?1049l"
_CONTROL_CHARACTERS = 6  # their place among a terminal's attributes


class Line(NamedTuple):
    text: str
    style: str = "0"  # an SGR code


def is_available() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def size() -> tuple[int, int]:
    columns, lines = shutil.get_terminal_size()
    return columns, lines


def draw(lines: Sequence[Line]) -> None:
    width, height = size()
    drawn = []
    for text, style in lines[:height]:
        text = printable(text)
        # Erasing from the last column would take its character too.
        text = set_cell_size(text, width) if cell_len(text) >= width else f"{text}\x1b[K"
        drawn.append(f"\x1b[{style}m{text}\x1b[0m")
    sys.stdout.write("\x1b[H" + "\r\n".join(drawn))
    sys.stdout.flush()


def keys() -> str:
    """Those that have been pressed. An arrow key's sequence is none."""
    if not (sys.stdin.isatty() and select.select([sys.stdin], [], [], 0)[0]):
        return ""
    typed = os.read(sys.stdin.fileno(), 64).decode(errors="ignore") or "q"
    return typed.partition("\x1b")[0].lower()


@contextlib.contextmanager
def taken_over() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP):
            undo.callback(signal.signal, number, signal.signal(number, lambda *_: sys.exit(0)))
        if sys.stdin.isatty():
            undo.callback(_restore, termios.tcgetattr(sys.stdin))
            tty.setcbreak(sys.stdin)
            # Ctrl-Z and Ctrl-\ would hand the shell a terminal with no echo.
            mode = termios.tcgetattr(sys.stdin)
            for key in (termios.VSUSP, termios.VQUIT):
                mode[_CONTROL_CHARACTERS][key] = bytes(
                    [os.fpathconf(sys.stdin.fileno(), "PC_VDISABLE")]
                )
            termios.tcsetattr(sys.stdin, termios.TCSANOW, mode)
        undo.callback(_write, _LEAVE)
        _write(_ENTER)
        yield


def _restore(mode: list[Any]) -> None:
    with contextlib.suppress(termios.error):  # the terminal has gone
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, mode)


def _write(text: str) -> None:
    with contextlib.suppress(OSError):
        sys.stdout.write(text)
        sys.stdout.flush()
