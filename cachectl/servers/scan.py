"""Walks a node's key names in bounded batches, and sends commands about them."""

import itertools
import operator
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cachectl.errors import CannotFinish
from cachectl.protocol.faults import BEHIND_A_PROXY, Refusal
from cachectl.servers.link import Argument, Link, pack
from cachectl.servers.throttle import DEFAULT_MAX_LOAD, Throttle
from cachectl.servers.topology import Node

BATCH = 1000
_SMALLEST_BATCH = 50
# Keys for a distant server to look through, where few of them match. It takes about 3 ms.
_FAR_BATCH, _FAR_S = 4000, 0.01
_SLOW_CALL_S = 0.01
_NAMES_REMEMBERED = 4 * BATCH


class _LengthLines(dict[int, bytes]):
    def __missing__(self, length: int) -> bytes:
        line = b"$%d\r\n" % length
        return self.setdefault(length, line) if len(self) < 4096 else line


_LENGTH_LINES = _LengthLines()


def _next_size(size: int, throttle: Throttle, most: int = BATCH) -> int:
    """Calls slow down where keys have expired, since the server deletes those that it meets."""
    if throttle.last_busy_s > _SLOW_CALL_S and not throttle.unlimited:
        return min(max(size // 2, _SMALLEST_BATCH), most)
    return min(size * 2, most)


def scan(
    link: Link,
    throttle: Throttle,
    match: bytes | None = None,
    most: int = BATCH,
    strings: Callable[[list[bytes]], None] | None = None,
) -> Iterator[list[bytes]]:
    """Every name, once. A batch can be empty.

    While most keys are strings, `strings` is first given those of each batch. Asking for a page
    again with TYPE takes the server half the time of a TYPE for each key.

    It may leave a reply unread, so it needs a connection of its own.
    """
    # When its table shrinks, the server repeats names that it has only just returned.
    older, newer = set[bytes](), set[bytes]()
    for names in _pages(link, throttle, match, most, strings):
        fresh = set(names)
        if len(fresh) < len(names) or not (fresh.isdisjoint(newer) and fresh.isdisjoint(older)):
            names = [n for n in dict.fromkeys(names) if n not in newer and n not in older]
        if len(newer) >= _NAMES_REMEMBERED:
            older, newer = newer, set()
        newer |= fresh
        yield names


def _pages(
    link: Link,
    throttle: Throttle,
    match: bytes | None,
    most: int,
    strings: Callable[[list[bytes]], None] | None,
) -> Iterator[list[bytes]]:
    def ask() -> None:
        page: list[Argument] = ["SCAN", cursor, "COUNT", size]
        page += [] if match is None else ["MATCH", match]
        link.renew_login()
        link.send(pack(*page) + (pack(*page, "TYPE", "string") if strings else b""))

    cursor, size, asked = b"0", _SMALLEST_BATCH, False
    while True:
        with throttle.turn():
            if not asked:
                ask()
            reply, *typed = link.read(2 if strings else 1)
        if len(link.expect("SCAN", reply)) != 2:  # Envoy joins the answers of all its shards
            raise CannotFinish(
                f"{link.endpoint} has no SCAN that walks all its shards", BEHIND_A_PROXY
            )
        cursor, names = reply
        if strings:
            found = [] if isinstance(typed[0], Refusal) else typed[0][1]
            strings(found)
            strings = strings if 2 * len(found) >= len(names) else None
        few_match = match is not None and len(names) * _FAR_BATCH <= most * size
        is_far = throttle.round_trip_s >= _FAR_S
        size = _next_size(size, throttle, _FAR_BATCH if few_match and is_far else min(most, BATCH))
        # With no load limit, the server finds the next names while the caller works on these.
        if asked := throttle.unlimited and cursor != b"0":
            ask()
        yield names
        if cursor == b"0":
            return


def why_no_scan(link: Link) -> str | None:
    try:
        next(_pages(link, Throttle(DEFAULT_MAX_LOAD, 0), None, 1, None))
    except CannotFinish as error:
        return str(error)
    return None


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
        link.renew_login()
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
    node: Node,
    throttle: Throttle,
    batches: Iterable[list[bytes]],
    request: Callable[[list[bytes]], tuple[bytes, int]],
) -> Iterator[tuple[list[bytes], list[Any]]]:
    """Each batch with its replies. `request` gives a batch's commands and their number.

    With no load limit the server works on two batches while the caller handles an earlier one.
    Each has a connection of its own, since a reader that starts empty is much faster.
    """
    links = [node.open_link() for _ in range(1 + throttle.unlimited)]
    waiting: deque[tuple[Link, list[bytes], tuple[bytes, int]]] = deque()
    for link, names in zip(itertools.cycle(links), batches):
        payload, count = request(names) if names else (b"", 0)
        if throttle.unlimited:
            is_busy = len(waiting) == len(links)
            _, asked, sent = waiting.popleft() if is_busy else (link, [], (b"", 0))
            answered = asked, link.replies_to_packed(*sent)
            link.renew_login()
            link.send(payload)
            waiting.append((link, names, (payload, count)))
            yield answered
        elif count:
            link.renew_login()
            with throttle.turn():
                link.send(payload)
                answered = names, link.replies_to_packed(payload, count)
            yield answered
        else:
            yield names, []
    yield from ((names, link.replies_to_packed(*sent)) for link, names, sent in waiting)
    for link in links:
        node.close_link(link)
