"""Overlaps waiting for a server with work on its previous answer."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
_DEPTH = 2


def ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """The same items, none of them None, made in a thread while earlier ones are in use."""
    worker = ThreadPoolExecutor(1)
    try:
        pending = deque(worker.submit(next, items, None) for _ in range(_DEPTH))
        while (item := pending.popleft().result()) is not None:
            pending.append(worker.submit(next, items, None))
            yield item
    finally:
        worker.shutdown(cancel_futures=True)
