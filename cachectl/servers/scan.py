"""Walks a node's key names in bounded batches, and sends commands about them."""

import operator
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cachectl.protocol.faults import Refusal
from cachectl.servers.link import Link, pack
from cachectl.servers.throttle import Throttle

BATCH = 1000
_SMALLEST_BATCH = 50
_SLOW_CALL_S = 0.01
_BATCHES_REMEMBERED = 4


class _LengthLines(dict[int, bytes]):
    def __missing__(self, length: int) -> bytes:
        line = b"$%d\r\n" % length
        return self.setdefault(length, line) if len(self) < 4096 else line


_LENGTH_LINES = _LengthLines()


def _next_size(size: int, throttle: Throttle) -> int:
    """Calls slow down where keys have expired, since the server deletes those that it meets."""
    if throttle.last_busy_s > _SLOW_CALL_S and not throttle.unlimited:
        return max(size // 2, _SMALLEST_BATCH)
    return min(size * 2, BATCH)


def scan(
    link: Link, throttle: Throttle, match: bytes | None = None, most: int = BATCH
) -> Iterator[list[bytes]]:
    """Every name, once. A batch can be empty.

    It may leave a reply unread, so it needs a connection of its own.
    """
    # When its table shrinks, the server repeats names that it has only just returned.
    recent: deque[set[bytes]] = deque(maxlen=_BATCHES_REMEMBERED)
    for names in _pages(link, throttle, match, most):
        fresh = set(names)
        for earlier in recent:
            fresh -= earlier
        if fresh:
            recent.append(fresh)
        yield names if len(fresh) == len(names) else [n for n in dict.fromkeys(names) if n in fresh]


def _pages(link: Link, throttle: Throttle, match: bytes | None, most: int) -> Iterator[list[bytes]]:
    matching: tuple[str | bytes, ...] = () if match is None else ("MATCH", match)
    cursor, size, asked = b"0", _SMALLEST_BATCH, False
    while True:
        with throttle.turn():
            if not asked:
                link.send(pack("SCAN", cursor, "COUNT", size, *matching))
            cursor, names = link.expect("SCAN", link.read(1)[0])
        size = min(_next_size(size, throttle), most)
        # With no load limit, the server finds the next names while the caller works on these.
        if asked := throttle.unlimited and cursor != b"0":
            link.send(pack("SCAN", cursor, "COUNT", size, *matching))
        yield names
        if cursor == b"0":
            return


def thinned(batches: Iterable[list[bytes]], share: float) -> Iterator[list[bytes]]:
    """A random `share` of the names."""
    salt, limit = random.getrandbits(32), share * 2**32
    for names in batches:
        # The multiplication breaks up CRC's patterns on sequential ids.
        yield [n for n in names if (zlib.crc32(n, salt) * 2_654_435_761) & 0xFFFFFFFF < limit]


def random_names(link: Link, throttle: Throttle, wanted: int) -> Iterator[list[bytes]]:
    """About `wanted` distinct names. Efficient while that is well under the number of keys."""
    seen: set[int] = set()
    size, draws_left = _SMALLEST_BATCH, 3 * wanted + _SMALLEST_BATCH
    while len(seen) < wanted and draws_left > 0:
        count = min(size, wanted - len(seen))
        draws_left -= count
        with throttle.turn():
            link.send(pack("RANDOMKEY") * count)
            replies = link.read(count)
        size = _next_size(size, throttle)
        drawn = {hash(name): name for name in replies if not isinstance(name, Refusal | None)}
        yield [name for digest, name in drawn.items() if digest not in seen]
        seen.update(drawn)


def bulk_strings(names: list[bytes]) -> list[bytes]:
    """Each name as the protocol spells it, short of the final CRLF."""
    return list(map(operator.add, map(_LENGTH_LINES.__getitem__, map(len, names)), names))


def for_each(command: str, encoded_names: list[bytes]) -> bytes:
    """`command`, such as "MEMORY USAGE", once for each of `bulk_strings`."""
    head = pack(*command.split(), "").removesuffix(b"$0\r\n\r\n")
    return head + (b"\r\n" + head).join(encoded_names) + b"\r\n" if encoded_names else b""


def exchange(
    link: Link,
    throttle: Throttle,
    batches: Iterable[list[bytes]],
    request: Callable[[list[bytes]], tuple[bytes, int]],
) -> Iterator[tuple[list[bytes], list[Any]]]:
    """Each batch with its replies. `request` gives a batch's commands and their number.

    With no load limit the server works on one batch while the caller handles the one before,
    so `batches` must come from another connection.
    """
    waiting: tuple[list[bytes], int] | None = None
    for names in batches:
        payload, count = request(names) if names else (b"", 0)
        if throttle.unlimited:
            # Reading first leaves the reader empty, which is its fast case.
            answered = (waiting[0], link.read(waiting[1])) if waiting else ([], [])
            link.send(payload)
            waiting = names, count
            yield answered
        elif count:
            with throttle.turn():
                link.send(payload)
                replies = link.read(count)
            yield names, replies
        else:
            yield names, []
    if waiting:
        yield waiting[0], link.read(waiting[1])
