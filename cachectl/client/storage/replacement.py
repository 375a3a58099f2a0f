"""Chooses the in-process copies to give up: ARC (Megiddo and Modha, 2003), counted in bytes.

Keys that were read once and keys that were read again are kept apart, so a scan cannot push out the
hot ones. Ghosts of the keys given up show which of the two deserves more room.
"""

from collections import OrderedDict, deque

_HITS_BUFFERED = 4096


class _Queue:
    def __init__(self) -> None:
        self.sizes: OrderedDict[str, int] = OrderedDict()
        self.bytes = 0

    def push(self, key: str, size: int) -> None:
        self.sizes[key] = size
        self.bytes += size

    def remove(self, key: str) -> int:
        size = self.sizes.pop(key, 0)
        self.bytes -= size
        return size

    def pop_oldest(self) -> tuple[str, int]:
        key = next(iter(self.sizes))
        return key, self.remove(key)


class Arc:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._once, self._again = _Queue(), _Queue()
        self._once_ghosts, self._again_ghosts = _Queue(), _Queue()
        self._lapsed = _Queue()  # hot keys that went for another reason than room
        self._once_target = 0.0
        # A hit only appends here, which needs no lock.
        self.hits: deque[str] = deque(maxlen=_HITS_BUFFERED)

    @property
    def bytes(self) -> int:
        return self._once.bytes + self._again.bytes

    def admit(self, key: str, size: int) -> list[str]:
        """For a key that is not held, and that fits. Returns the keys that make room for it."""
        self._count_hits()
        once, again = self._once_ghosts, self._again_ghosts
        known = bool(self._lapsed.remove(key))
        if key in once.sizes:
            step = size * max(again.bytes / once.bytes, 1)
            self._once_target = min(self._once_target + step, self._capacity)
            known = bool(once.remove(key))
        elif key in again.sizes:
            step = size * max(once.bytes / again.bytes, 1)
            self._once_target = max(self._once_target - step, 0)
            known = bool(again.remove(key))
        gone = []
        while self.bytes + size > self._capacity:
            crowded = self._once.bytes > self._once_target or not self._again.sizes
            held, ghosts = (self._once, once) if crowded else (self._again, again)
            oldest, oldest_size = held.pop_oldest()
            ghosts.push(oldest, oldest_size)
            gone.append(oldest)
        (self._again if known else self._once).push(key, size)
        while once.sizes and self._once.bytes + once.bytes > self._capacity:
            once.pop_oldest()
        while again.sizes and self.bytes + once.bytes + again.bytes > 2 * self._capacity:
            again.pop_oldest()
        return gone

    def remove(self, key: str) -> None:
        """It has expired or changed. If it was hot, its next copy is too."""
        self._count_hits()
        self._once.remove(key)
        if size := self._again.remove(key):
            self._lapsed.push(key, size)
            while self._lapsed.bytes > self._capacity:
                self._lapsed.pop_oldest()

    def _count_hits(self) -> None:
        for _ in range(len(self.hits)):
            key = self.hits.popleft()
            if key in self._again.sizes:
                self._again.sizes.move_to_end(key)
            elif size := self._once.remove(key):
                self._again.push(key, size)
