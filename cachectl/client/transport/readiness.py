"""Whether a socket has something to read, asked without reading it."""

import ctypes
import functools
import select
import struct
from collections.abc import Callable

# `select.poll` gives up the GIL, and beside a busy thread it takes 5 ms to get it back. An
# in-process hit cannot afford that, so it calls the same function in a way that keeps the GIL.
_poll = ctypes.PyDLL(None).poll


def readiness_of(descriptor: int) -> Callable[[], int]:
    """A function that never waits, and returns 0 unless there is data or the socket has ended."""
    watched = ctypes.create_string_buffer(struct.pack("ihh", descriptor, select.POLLIN, 0))
    return functools.partial(_poll, watched, 1, 0)


def wait_until_ready(descriptor: int, timeout_s: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(timeout_s * 1000))
