"""One node's evictions, misses and cold keys, turned into what other sizes would gain or lose."""

import math
import random
import time
import zlib
from dataclasses import dataclass

from cachectl.servers.info import Info, to_number
from cachectl.servers.topology import Node
from cachectl.traffic.curve.ghosts import GhostTier, Lfu
from cachectl.traffic.curve.residents import Residents
from cachectl.traffic.curve.result import FACTORS

_MOST_DATABASES = 16
_MOST_SAMPLED_KEYS = 15_000  # for each multiple of the memory
_MOST_SAMPLED_EVICTIONS_PER_S = 4000
_ONE_ABSENCE_S, _MOST_MISSES_OF_ONE = 0.1, 5
_MOST_MARKS = 512
_LEAST_SEEN = 0.9  # of the server's evictions
_LEAST_COUNTED = 0.1  # of the window, after a tier has filled


@dataclass(frozen=True)
class Gain:
    """Hits a second, more or fewer than today's."""

    per_s: float = 0
    margin_per_s: float = 0
    needs_s: float | None = None  # if the margin is too wide, the window that would narrow it
    unknown: str | None = None


@dataclass(frozen=True)
class _Mark:
    at_s: float
    hits: float
    keys: int
    size_bytes: float
    filled: bool


def keys_by_db(info: Info) -> dict[int, int]:
    records = ((name, record) for name, record in info.records("db").items() if name.isdigit())
    counts = sorted(((int(r.get("keys", 0)), int(db)) for db, r in records), reverse=True)
    return {db: keys for keys, db in counts[:_MOST_DATABASES] if keys}


def _lfu_of(node: Node) -> Lfu | None:
    if "lfu" not in node.info.text("maxmemory_policy"):
        return None

    def setting(name: str, default: float) -> float:
        reply = node.link.attempt("CONFIG", "GET", name)
        return to_number(reply[1].decode()) if isinstance(reply, list) and reply else default

    return Lfu(setting("lfu-log-factor", 10), 60 * setting("lfu-decay-time", 1))


class NodeEstimate:
    def __init__(self, node: Node, evictions_per_s: float, max_load: float) -> None:
        info, by_db = node.info, keys_by_db(node.info)
        self.keys = sum(by_db.values())
        used = info.need("used_memory")
        self.limit_bytes = info.need("maxmemory") or used
        self._policy = info.text("maxmemory_policy")
        fixed = info.sum_of_shown("used_memory_startup") + info.buffer_bytes
        self._data_bytes = max(used - fixed, 1)
        fixed -= info.sum_of_shown("mem_not_counted_for_evict")
        self._shares = {
            f: (f * self.limit_bytes - fixed) / self._data_bytes for f in FACTORS if f < 1
        }
        self.lfu = lfu = _lfu_of(node)
        # A server that is far from full loses nothing.
        watched = [share for share in self._shares.values() if 0 < share < 1]
        self.residents = Residents(node, by_db, lfu, watched, max_load)
        # Keys are sampled by hash, and the memory is shrunk to match.
        self._sampled = min(
            _MOST_SAMPLED_KEYS / max(self.keys, 1),
            _MOST_SAMPLED_EVICTIONS_PER_S / max(evictions_per_s, 1),
            1,
        )
        self._hash_limit, rng = self._sampled * 2**32, random.Random()
        self._tiers = {
            f: GhostTier((f - 1) * self.limit_bytes * self._sampled, lfu, rng)
            for f in FACTORS
            if f > 1
        }
        self._hits = dict.fromkeys(self._tiers, 0.0)
        self._marks: dict[float, list[_Mark]] = {factor: [] for factor in self._tiers}
        self._absences: dict[int, int] = {}  # their misses; a pipeline can miss one key twice
        self._absences_since_s = 0.0
        self._misses = self._first_misses = self.evictions_seen = 0

    def hear(self, events: list[list[bytes]]) -> None:
        """Messages of the channels `keymiss` and `evicted`."""
        now_s, watched, limit = time.monotonic(), self.residents.watched, self._hash_limit
        if now_s - self._absences_since_s > _ONE_ABSENCE_S:
            self._absences, self._absences_since_s = {}, now_s
        own = self.residents.own_misses
        dbs: dict[bytes, tuple[int, bool]] = {}
        for kind, channel, name in events:
            if kind != b"message":
                continue
            if channel not in dbs:
                dbs[channel] = int(channel[11:].partition(b"_")[0]), channel.endswith(b"evicted")
            db, evicted = dbs[channel]
            self.evictions_seen += evicted
            if own and not evicted and (db, name) in own:
                own.remove((db, name))
                continue
            if batch := watched.get((db, name)):
                (batch.evicted if evicted else batch.missed).add(name)
            # The multiplication breaks up CRC's patterns on sequential ids.
            if (zlib.crc32(name, db) * 2_654_435_761) & 0xFFFFFFFF < limit:
                (self._evicted if evicted else self._missed)(hash((db, name)), name, now_s)

    def _evicted(self, key: int, name: bytes, now_s: float) -> None:
        size, life_s = self.residents.like(name)
        # Each key also has its share of the server's own tables.
        size *= self._data_bytes / max(self.keys, 1) / self.residents.mean_bytes
        self._absences.pop(key, None)
        for tier in self._tiers.values():
            tier.evicted(key, size, now_s + life_s, now_s)

    def _missed(self, key: int, _: bytes, now_s: float) -> None:
        earlier = self._absences.get(key, 0)
        self._absences[key] = earlier + 1
        self._misses += earlier < _MOST_MISSES_OF_ONE
        if not earlier:
            self._first_misses += 1
            for factor, tier in self._tiers.items():
                self._hits[factor] += tier.missed(key, now_s)

    def mark(self) -> None:
        """Call it at the start, now and then, and at the end."""
        for factor, tier in self._tiers.items():
            marks = self._marks[factor]
            if len(marks) > _MOST_MARKS:
                del marks[1::2]
            sizes = len(tier), tier.size_bytes, tier.has_filled
            marks.append(_Mark(time.monotonic(), self._hits[factor], *sizes))

    @property
    def _misses_of_an_absence(self) -> float:
        return self._misses / self._first_misses if self._first_misses else 1

    def gain(self, factor: float, seconds: float, evictions: float, deaf: str | None) -> Gain:
        """`evictions` is the server's own count. `deaf` says why none were heard of."""
        if factor < 1:
            return self._loss(self._shares[factor], seconds)
        if factor == 1 or not evictions:
            return Gain()
        if not deaf and self.evictions_seen < _LEAST_SEEN * evictions:
            deaf = "notifications came faster than they could be read"
        if deaf:  # at most, every evicted key would have been read again
            return Gain(evictions / seconds / 2, evictions / seconds / 2, unknown=deaf)
        return self._ghost_gain(factor, seconds)

    def _ghost_gain(self, factor: float, seconds: float) -> Gain:
        marks, scale = self._marks[factor], self._misses_of_an_absence / self._sampled
        last = marks[-1]
        first = next((mark for mark in marks if mark.filled), last)
        if filled := last.at_s - first.at_s >= _LEAST_COUNTED * seconds:
            # Under LFU a full tier goes on improving, as it learns which keys are read.
            first = marks[(marks.index(first) * 2 + len(marks)) // 3] if self.lfu else first
            hits = last.hits - first.hits
            unseen, needs_s = 0, None
        else:
            # Each miss that a full tier would have caught, and this one did not, made it grow.
            first = marks[len(marks) * 2 // 3 - 1]
            hits, unseen = last.hits - first.hits, max(last.keys - first.keys, 0)
            left = self._tiers[factor].capacity_bytes - last.size_bytes
            growth = (last.size_bytes - first.size_bytes) / (last.at_s - first.at_s)
            needs_s = 2 * (seconds + left / growth) if growth > 0 else None
        per_s = scale / (last.at_s - first.at_s)
        margin = unseen / 2 + 1.96 * math.sqrt(max(hits, 0) + (not filled))
        return Gain((hits + unseen / 2) * per_s, margin * per_s, needs_s)

    def _loss(self, share: float, seconds: float) -> Gain:
        residents = self.residents
        if share >= 1:
            return Gain()
        if share <= 0:
            why = "Redis itself needs more memory than that"
        elif self._policy.endswith(("random", "ttl", "lrm")):
            why = f"{self._policy} does not choose keys to evict by how they are used"
        elif residents.problem or not residents.key_seconds:
            why = residents.problem or "no key that can be evicted was watched"
        elif residents.extra[share].too_fast > residents.batches / 2:
            why = (
                "at that size keys would stay for under a second, which is too short for the "
                "server's clock to measure"
            )
        else:
            extra = residents.extra[share]
            per_s = self.keys * self._misses_of_an_absence / residents.key_seconds
            return Gain(-extra.misses * per_s, 1.96 * math.sqrt(extra.variance + 1) * per_s)
        return Gain(margin_per_s=math.inf, unknown=why)
