"""Whether a socket has something to read, asked without reading it."""

import ctypes
import functools
import select
import struct
import weakref
from collections.abc import Callable

# The `select` module gives up the GIL, and beside a busy thread it takes 5 ms to get it back. An
# in-process hit cannot afford that, so it calls the same functions in a way that keeps the GIL.
_libc = ctypes.PyDLL(None)


def readiness_of(descriptor: int) -> Callable[[], int]:
    """A function that never waits, and returns 0 unless there is data or the socket has ended."""
    if descriptor < 0 or not hasattr(select, "epoll"):  # macOS, or gevent has removed it
        watched = ctypes.create_string_buffer(struct.pack("ihh", descriptor, select.POLLIN, 0))
        return functools.partial(_libc.poll, watched, 1, 0)
    poller, event = select.epoll(), ctypes.create_string_buffer(16)  # it is a third quicker
    poller.register(descriptor, select.EPOLLIN)
    is_ready = functools.partial(_libc.epoll_wait, poller.fileno(), ctypes.byref(event), 1, 0)
    weakref.finalize(is_ready, poller.close).atexit = False
    return is_ready


def wait_until_ready(descriptor: int, timeout_s: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(timeout_s * 1000))
