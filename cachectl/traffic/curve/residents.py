"""Watches a sample of the stored keys, to see how often the coldest of them are used.

A smaller server would have evicted those, so each such use would be a miss there. A batch of keys
is probed twice, with commands that leave LRU and LFU state alone.
"""

import itertools
import math
import random
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from cachectl.keynames.shapes import shape_of, squeeze
from cachectl.protocol.faults import Refusal
from cachectl.servers import scan
from cachectl.servers.link import Link
from cachectl.servers.throttle import Throttle
from cachectl.servers.topology import Node
from cachectl.traffic.curve.ghosts import Lfu

BATCH = 500
_COLD, _COLDEST = 2 / 3, 0.85  # of the order of eviction; the coldest stand for evicted keys
_EXAMPLES, _MOST_SHAPES = 200, 500
# Redis evicts the coldest of a few keys, so a key's chance to be gone rises over this much of the
# order, in units of the memory. Fitted to a simulation of its policies on three workloads.
_BLUR = 0.4


@dataclass(frozen=True)
class ResidentSample:
    db: int
    names: list[bytes]  # the last to be evicted first
    usage: list[int]  # idle seconds, or the LFU counter
    lives_s: list[float]
    depths: list[float]  # the share of memory that is kept longer than the key
    at_s: float
    evicted: set[bytes] = field(default_factory=set)
    missed: set[bytes] = field(default_factory=set)


@dataclass
class Extra:
    """Misses that a smaller server would add, among the watched keys."""

    misses: float = 0
    variance: float = 0
    too_fast: int = 0  # batches in which its keys had been idle for less than the clock's step


class Residents:
    def __init__(
        self,
        node: Node,
        keys_by_db: dict[int, int],
        lfu: Lfu | None,
        shares: Sequence[float],
        max_load: float,
    ) -> None:
        """`shares` are the parts of today's data that each smaller server would hold."""
        self._node, self._keys_by_db, self._lfu = node, keys_by_db, lfu
        self._volatile = node.info.text("maxmemory_policy").startswith("volatile")
        self._throttle = Throttle(max_load, node.round_trips_s[0])
        self._walks: dict[int, tuple[Link, Iterator[list[bytes]]]] = {}
        self._usage = "OBJECT FREQ" if lfu else "OBJECT IDLETIME"
        # An audit takes these out of the server's hits, which it cannot do for PTTL.
        self._old = node.info.text("redis_version").startswith("6.")
        self._rng = random.Random()
        self.waiting: deque[ResidentSample] = deque()
        self.watched: dict[tuple[int, bytes], ResidentSample] = {}
        self.extra = {share: Extra() for share in shares}
        self.batches, self.key_seconds = 0, 0.0
        self.own_lookups: Counter[bool] = Counter()  # by whether they were hits
        self.own_misses: set[tuple[int, bytes]] = set()  # whose notifications are yet to come
        self.problem: str | None = None
        self._examples: dict[bytes | None, deque[tuple[int, float]]] = {}
        self._sizes = self._sized = self._deleted = 0
        self._cold_seconds = 0.0
        self._bursts = self._reads_in_bursts = 1.0

    @property
    def mean_bytes(self) -> float:
        return self._sizes / self._sized if self._sized else 1

    def like(self, name: bytes) -> tuple[float, float]:
        """The size, and the seconds left to live, of a cold key of the same family."""
        examples = self._examples.get(shape_of(squeeze([name])[0])) or self._examples.get(None)
        size, life_s = self._rng.choice(examples) if examples else (1, math.inf)
        if self._deleted:  # no notification says so of a key that is already gone
            life_s = min(life_s, self._rng.expovariate(self._deleted / self._cold_seconds))
        return size, life_s

    def start_batch(self) -> None:
        (db,) = self._rng.choices(list(self._keys_by_db), list(self._keys_by_db.values()))
        link, walk = self._walk(db)
        drawn = (name for names in itertools.islice(walk, 8) for name in names)
        names = [
            n for n in dict.fromkeys(itertools.islice(drawn, BATCH)) if (db, n) not in self.watched
        ]
        usage, sizes, ends = self._ask(
            link, names, self._usage, "MEMORY USAGE", "PTTL" if self._old else "PEXPIRETIME"
        )
        if len(self.own_misses) > 10 * BATCH:  # nobody listens
            self.own_misses.clear()
        self.own_misses.update(
            (db, name) for name, end in zip(names, ends, strict=True) if end == -2
        )
        now_ms = 0 if self._old else self._node.now_ms()
        rows = [
            (
                name,
                use,
                size if type(size) is int else 1,
                (end - now_ms) / 1000 if end > 0 else math.inf,
            )
            for name, use, size, end in zip(names, usage, sizes, ends, strict=True)
            if type(use) is int and type(end) is int and end != -2 and size is not None
        ]
        total = sum(size for _, _, size, _ in rows)
        self._sizes, self._sized = self._sizes + total, self._sized + len(rows)
        if self._volatile:
            rows = [row for row in rows if row[3] < math.inf]
        if not rows:
            return
        self._rng.shuffle(rows)  # ties are many
        rows.sort(key=lambda row: row[1], reverse=bool(self._lfu))
        names, usage, sizes, lives_s = map(list, zip(*rows, strict=True))
        depths = [kept / total for kept in itertools.accumulate(sizes, initial=total - sum(sizes))]
        self.waiting.append(
            batch := ResidentSample(db, names, usage, lives_s, depths[:-1], time.monotonic())
        )
        self.watched.update(((db, name), batch) for name in names)
        self._keep_examples(rows[int(len(rows) * _COLDEST) :])

    def _keep_examples(self, rows: Sequence[tuple[bytes, int, int, float]]) -> None:
        for squeezed, (_, _, size, life_s) in zip(squeeze([r[0] for r in rows]), rows, strict=True):
            for shape in (None, shape_of(squeezed)):
                if shape in self._examples or len(self._examples) < _MOST_SHAPES:
                    self._examples.setdefault(shape, deque(maxlen=_EXAMPLES)).append((size, life_s))

    def probe_again(self) -> tuple[ResidentSample, list[Any], float]:
        """For `conclude`, once the notifications up to now have been read."""
        batch = self.waiting.popleft()
        (usage,) = self._ask(self._walk(batch.db)[0], batch.names, self._usage)
        return batch, usage, time.monotonic() - batch.at_s

    def conclude(self, batch: ResidentSample, usage: list[Any], seconds: float) -> None:
        for name in batch.names:
            del self.watched[batch.db, name]
        count, cold = len(batch.names), int(len(batch.names) * _COLD)
        pairs = list(zip(batch.usage, usage, strict=True))
        # What the clock alone did to a key that nobody used.
        steps = Counter(new - old for old, new in pairs[cold:] if type(new) is int and old)
        step = steps.most_common(1)[0][0] if steps else 0 if self._lfu else int(seconds)
        uses, gone = [], 0
        for place, (name, (old, new)) in enumerate(zip(batch.names, pairs, strict=True)):
            if type(new) is not int or name in batch.missed or name in batch.evicted:
                gone += 1
                by_itself = name in batch.evicted or batch.lives_s[place] <= seconds
                self._deleted += place >= cold and not by_itself
            elif self._lfu and new > (expected := max(old + step, 0)):
                uses.append((batch.depths[place], self._first_reads(self._lfu, expected, new)))
            elif not self._lfu and new < old + step and new <= seconds + 1:
                uses.append((batch.depths[place], 1.0))
        self._cold_seconds += (count - cold) * seconds
        # Under a volatile policy the keys without a TTL were left out, and stand for no miss.
        self.key_seconds += count / max(1 - batch.depths[0], 1e-9) * seconds
        self.batches += 1
        for share, extra in self.extra.items():
            # While we waited, keys that came in pushed the others down the order.
            drift = (gone + sum(weight for depth, weight in uses if depth > share)) / count / 2
            for depth, weight in uses:
                absent = min(
                    max(0.5 + (depth + min(drift, 0.25) - share) / (2 * _BLUR * share), 0), 1
                )
                extra.misses += absent * weight
                extra.variance += (absent * weight) ** 2
            edge = next(
                (u for u, d in zip(batch.usage, batch.depths, strict=True) if d >= share), 1
            )
            extra.too_fast += not self._lfu and edge == 0

    def _first_reads(self, lfu: Lfu, counter: int, now: int) -> float:
        """How many keys a rise of one's counter stands for. Only a burst's first read would miss.

        A new key's counter rises at its first read, so those keys show how long a burst is.
        """
        if (reads := lfu.reads_for_a_step(counter)) == 1:
            self._bursts += 1
            self._reads_in_bursts += sum(map(lfu.reads_for_a_step, range(counter, now)))
        return max(reads * self._bursts / self._reads_in_bursts, 1)

    def _walk(self, db: int) -> tuple[Link, Iterator[list[bytes]]]:
        if db not in self._walks:
            link, scanning = self._node.open_link(), self._node.open_link()
            for each in (link, scanning) if db != self._node.address.db else ():
                each.call("SELECT", db)
            self._walks[db] = link, self._names(scanning)
        return self._walks[db]

    def _names(self, link: Link) -> Iterator[list[bytes]]:
        while True:
            # In a cluster SCAN goes slot by slot, which is no fair sample.
            if self._node.slots and (self._node.info.number("expired_stale_perc") or 0) < 25:
                yield from scan.random_names(link, self._throttle, BATCH)
            else:
                yield from scan.scan(link, self._throttle, most=BATCH // 4)
            yield []

    def _ask(self, link: Link, names: list[bytes], *commands: str) -> list[list[Any]]:
        encoded = scan.bulk_strings(names)
        with self._throttle.turn():
            link.renew_login()
            link.send(b"".join(scan.for_each(command, encoded) for command in commands))
            columns = [link.read(len(names)) for _ in commands]
        for command, replies in zip(commands, columns, strict=True):
            if command != "MEMORY USAGE":
                answers = (reply for reply in replies if not isinstance(reply, Refusal))
                self.own_lookups.update(reply not in (None, -2) for reply in answers)
                if replies and all(isinstance(reply, Refusal) for reply in replies):
                    self.problem = replies[0].reason(command)
        return columns
