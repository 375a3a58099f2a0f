"""Adds up events by key, and then by family, in bounded memory."""

import copy
import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import compress

from cachectl.config import DeclaredFamily
from cachectl.keynames.kinds import Family, Role
from cachectl.keynames.long_names import MAX_NAME_BYTES
from cachectl.keyspace.classify import by_usage
from cachectl.keyspace.families import FamilyIndex
from cachectl.traffic.activity import Activity, BusiestKeys, Counts
from cachectl.traffic.departures import CAUSES, Departures
from cachectl.traffic.history import History
from cachectl.traffic.load_times import LoadHistogram, TimedLoad
from cachectl.traffic.result import FamilyTraffic, Signs, costliest_first

_FLUSH_KEYS = 30_000
_BATCH = 1000
_TOP_KEPT, _TOP_SHOWN = 50, 5
_SIGNS = tuple(each.name for each in fields(Signs))
_ESTIMATES = ("sampled_misses", "guessed_misses", "doubtful_hits")
_EVENTS = ("reads", "writes", "misses", "unjudged_reads", *_ESTIMATES, *_SIGNS)
_TOPS = {"reads": "hottest", "writes": "hottest", "misses": "most_missed"}


@dataclass
class _Row:
    keys: int = 0
    totals: Counter[str] = field(default_factory=Counter)
    top: dict[str, Counter[bytes]] = field(default_factory=lambda: defaultdict(Counter))
    loads: LoadHistogram = field(default_factory=LoadHistogram)

    def note_top(self, event: str, counts: dict[bytes, int]) -> None:
        top = self.top[event]
        top.update(counts)
        if len(top) > 2 * _TOP_KEPT:
            self.top[event] = Counter(dict(top.most_common(_TOP_KEPT)))

    def absorb(self, other: "_Row") -> None:
        self.keys += other.keys
        self.totals.update(other.totals)
        self.loads.absorb(other.loads)
        for event, counts in other.top.items():
            self.note_top(event, counts)


class TrafficTally:
    """Add to the counters of `_EVENTS` by key, and call `settle` now and then."""

    def __init__(
        self,
        declared: Sequence[DeclaredFamily] = (),
        departures: Departures | None = None,
        *,
        by_client: bool = False,
        history: History | None = None,
    ) -> None:
        self.departures, self.history = departures, history
        self.causes: dict[str, Counter[bytes]] = {cause: Counter() for cause in CAUSES}
        self.activity = Activity() if by_client else None
        self.value_bytes: Counter[bytes] = Counter()
        self._busiest = BusiestKeys() if by_client else None
        self.reads: Counter[bytes] = Counter()
        self.writes: Counter[bytes] = Counter()
        self.misses: Counter[bytes] = Counter()
        self.unjudged_reads: Counter[bytes] = Counter()  # nothing tells if they hit
        self.sampled_misses: Counter[bytes] = Counter()  # of keys that a probed one stands for
        self.guessed_misses: Counter[bytes] = Counter()  # those known only by a write
        self.doubtful_hits: Counter[bytes] = Counter()  # reads of a key that was deleted unprobed
        self.fills: Counter[bytes] = Counter()
        self.repeated_fills: Counter[bytes] = Counter()
        self.unfilled_misses: Counter[bytes] = Counter()
        self.overwrites: Counter[bytes] = Counter()
        self.shared_misses: Counter[bytes] = Counter()
        self.changes: Counter[bytes] = Counter()
        self.additions: Counter[bytes] = Counter()
        self.stores_if_absent: Counter[bytes] = Counter()
        self.deletes: Counter[bytes] = Counter()
        self.not_found_stores: Counter[bytes] = Counter()
        self._loads: dict[bytes, list[TimedLoad]] = defaultdict(list)
        self._load_count = 0
        self._index = FamilyIndex(declared)
        self._rows: dict[int, _Row] = defaultdict(_Row)

    def note_load(self, key: bytes, load: TimedLoad) -> None:
        """Of a key whose write is counted too."""
        self._loads[key].append(load)
        self._load_count += 1

    def settle(self) -> None:
        keys = sum(map(len, (self.reads, self.writes, self.deletes, self.misses)))
        if max(keys, self._load_count) >= _FLUSH_KEYS:
            self._flush()

    def _flush(self) -> None:
        events: dict[str, Counter[bytes]] = {event: getattr(self, event) for event in _EVENTS}
        events |= self.causes if self.departures else {}
        names = list(set().union(*events.values()))
        if self._busiest is not None:
            self._busiest.add(self.reads, self.writes + self.deletes, self.misses, self.value_bytes)
            events["bytes_in"] = self.value_bytes
        for start in range(0, len(names), _BATCH):
            batch = names[start : start + _BATCH]
            by_slot: dict[int, list[bytes]] = defaultdict(list)
            for name, slot in zip(batch, self._index.assign(batch), strict=True):
                by_slot[slot].append(name)
            for slot, members in by_slot.items():
                self._count(self._rows[slot], members, events)
                if self.history:
                    self.history.place(members, slot)
            if self._index.crowded:
                self._rows = self._regrouped(self._index, final=False)
        for counts in events.values():
            counts.clear()
        self._loads.clear()
        self._load_count = 0

    def busiest_keys(self) -> dict[bytes, Counts]:
        """After `families`."""
        return self._busiest.counts if self._busiest else {}

    def _count(self, row: _Row, names: list[bytes], events: dict[str, Counter[bytes]]) -> None:
        row.keys += len(names)
        for name in filter(self._loads.__contains__, names):
            for load in self._loads[name]:
                row.loads.add(load)
        for event, counter in events.items():
            counts = list(map(counter.get, names)) if counter else []
            row.totals[event] += sum(filter(None, counts))
            if self._busiest:
                if event in ("reads", "writes", "deletes"):
                    used = compress(names, counts)
                    row.totals["bytes_in"] += sum(
                        map(operator.mul, map(len, used), filter(None, counts))
                    )
            elif counts and (top := _TOPS.get(event)):
                # Once the list is full, a key that was seen once cannot lead it.
                least = 2 if len(row.top[top]) >= _TOP_SHOWN else 1
                pairs = zip(names, counts, strict=True)
                row.note_top(top, {k[:MAX_NAME_BYTES]: n for k, n in pairs if n and n >= least})

    def _regrouped(self, index: FamilyIndex, *, final: bool) -> dict[int, _Row]:
        moves = index.regroup([self._rows[slot].keys for slot in range(len(index))], final=final)
        rows: dict[int, _Row] = defaultdict(_Row)
        for slot, target in enumerate(moves):
            rows[target].absorb(self._rows[slot])
        if self.history and final:
            families = index.families()
            self.history.patterns = [families[target].pattern for target in moves]
        elif self.history:
            self.history.move(moves)
        return rows

    def families(
        self, seconds: float, server_misses: int | None = None
    ) -> tuple[FamilyTraffic, ...]:
        """So far, without cachectl's own keys. `server_misses` corrects an estimate's guesses."""
        self._flush()
        index = copy.copy(self._index)  # the final grouping is no basis for further keys
        rows, families = self._regrouped(index, final=True), index.families()
        if server_misses is not None:
            _reconcile([(families[slot], row.totals) for slot, row in rows.items()], server_misses)
        found = (
            self._traffic(families[slot], row, seconds) for slot, row in rows.items() if row.keys
        )
        theirs = (each for each in found if each.family.role is not Role.OWN)
        return costliest_first(theirs)

    def _traffic(self, family: Family, row: _Row, seconds: float) -> FamilyTraffic:
        traffic = _traffic(family, row, seconds)
        causes = {cause: row.totals[cause] for cause in CAUSES} if self.departures else None
        if causes:  # the library can report a miss whose read came before the window
            causes[max(causes, key=causes.__getitem__)] -= sum(causes.values()) - traffic.misses
        bytes_in = row.totals["bytes_in"] if self.activity else None
        return replace(traffic, miss_causes=causes, bytes_in=bytes_in)


def _reconcile(families: list[tuple[Family, Counter[str]]], server_misses: int) -> None:
    """INFO gives the total of misses, which says how many of the guesses can be right."""
    excess = sum(t["misses"] + t["sampled_misses"] for _, t in families) - server_misses
    # A read and then a write is what state does all day, so those guesses go first.
    for marked in (True, False):
        group = [totals for family, totals in families if family.role.marked == marked]
        guessed = sum(totals["guessed_misses"] for totals in group)
        share = min(max(excess, 0) / guessed, 1) if guessed else 0
        for totals in group:
            wrong = round(share * totals["guessed_misses"])
            totals.update(misses=-wrong, fills=-wrong, overwrites=wrong)
            totals["repeated_fills"] -= round(share * totals["repeated_fills"])
            excess -= wrong
    if doubtful := sum(totals["doubtful_hits"] for _, totals in families):
        for _, totals in families:
            totals["misses"] += round(min(max(-excess, 0) / doubtful, 1) * totals["doubtful_hits"])


def _traffic(family: Family, row: _Row, seconds: float) -> FamilyTraffic:
    counts = (max(row.totals[event], 0) for event in _EVENTS)
    reads, writes, misses, unjudged, sampled, _, _, *signs = counts
    traffic = FamilyTraffic(
        family,
        reads,
        min(misses + sampled, reads - unjudged),
        reads / seconds if seconds else 0,
        Signs(*signs),
        writes=writes,
        unjudged=unjudged,
        hottest=tuple(row.top["hottest"].most_common(_TOP_SHOWN)),
        most_missed=tuple(row.top["most_missed"].most_common(_TOP_SHOWN)),
    )
    traffic = replace(traffic, family=by_usage(family, traffic.usage))
    load_time = row.loads.summary()
    # An estimate can take a change for a fill, until INFO's total shows that nothing missed.
    if not (load_time and traffic.misses and traffic.family.may_be_loaded):
        return traffic
    loads = max(traffic.misses - traffic.overlaps.shared, 0)
    return replace(traffic, load_time=load_time, loads_per_s=loads / seconds if seconds else 0)
