"""Sorts the matched keys into families, classifies those as audit does, and picks who may move."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cachectl.keynames import globs
from cachectl.keynames.frameworks import convention_of
from cachectl.keynames.kinds import Family, Role
from cachectl.keynames.long_names import MAX_NAME_BYTES
from cachectl.keyspace.classify import classified, named_family
from cachectl.keyspace.examples import Examples
from cachectl.keyspace.families import FamilyIndex
from cachectl.keyspace.forecast import Integers
from cachectl.keyspace.inner_expiry import with_inner_expiries
from cachectl.keyspace.inspection import inspected
from cachectl.keyspace.probe import Prober
from cachectl.keyspace.squeezing import squeeze_many
from cachectl.keyspace.summary import MOST_EXPIRING_STRINGS, ExaminedKey, FamilySummary
from cachectl.rejitter.deadlines import Deadlines, Outcome
from cachectl.rejitter.request import RejitterRequest
from cachectl.rejitter.spool import Spool
from cachectl.servers.scan import BATCH, exchange
from cachectl.servers.topology import Deployment

_ROLES = list(Role)
_CODES = {role: code for code, role in enumerate(_ROLES)}
_EXCEPTED, _MARKER_HIDDEN = len(_ROLES), len(_ROLES) + 1
# Keys probed for the evidence of one family, and of all.
_LEAST_PROBED, _MOST_PROBED, _PROBED_IN_ALL = 50, 5000, 50_000
_EXAMPLES = 12


class Selection:
    """`add` every match, `classify` once, then take the `outcomes`."""

    def __init__(self, request: RejitterRequest) -> None:
        self._request = request
        self._index = FamilyIndex(request.families)
        self._own_roles = self._index.own_roles
        self._is_excepted = globs.first_match(list(request.excepted))
        self._keys = np.zeros(0, np.int64)  # by slot
        self._examples = Examples[tuple[int, bytes]](_MOST_PROBED)
        self._moves: list[Integers] = []  # of each regrouping
        self._spool = Spool[tuple[int, list[bytes], bytes, bytes, int]]()
        self._unprobed = Outcome.VANISHED  # why no key of a family could be probed
        self.families: list[FamilySummary] = []  # by final slot

    def add(self, place: int, names: list[bytes]) -> None:
        squeezed = squeeze_many(names)
        # A pattern's keys mostly differ only in their ids, and then one can stand for all.
        alike = not self._request.families and squeezed.count(squeezed[0]) == len(names)
        judged, copies = (squeezed[:1], len(names)) if alike else (squeezed, 1)
        slots = np.array(self._index.assign(names, judged), np.int64).repeat(copies)
        self._own_roles.expect(judged)
        codes = bytes(map(_CODES.__getitem__, map(self._own_roles.__getitem__, judged))) * copies
        if not self._request.include_state and max(map(len, names), default=0) > MAX_NAME_BYTES:
            hidden = zip(map(self._own_roles.hides_marker, names), codes, strict=True)
            codes = bytes(_MARKER_HIDDEN if hides else code for hides, code in hidden)
        if self._request.excepted:
            excepted = zip(map(self._is_excepted, names), codes, strict=True)
            codes = bytes(_EXCEPTED if match else code for match, code in excepted)
        self._spool.add((place, names, slots.astype(np.int32).tobytes(), codes, len(self._moves)))
        known, self._keys = self._keys, np.bincount(slots, minlength=len(self._index))
        self._keys[: len(known)] += known
        share = _PROBED_IN_ALL // len(self._index)
        self._examples.most = min(max(share, _LEAST_PROBED), _MOST_PROBED)
        self._examples.add(slots, np.arange(len(names)), lambda row: (place, names[row]))
        if self._index.crowded:
            self._regroup(final=False)

    def _regroup(self, *, final: bool) -> None:
        keys = np.pad(self._keys, (0, len(self._index) - len(self._keys)))
        moves = np.array(self._index.regroup(keys.tolist(), final=final), np.int64)
        self._keys = np.bincount(moves, keys, len(self._index)).astype(np.int64)
        self._examples.move(moves)
        self._moves.append(moves)

    def classify(self, deployment: Deployment, nodes: Sequence[Deadlines]) -> None:
        self._regroup(final=True)
        families = self._index.families()
        drawn = [self._examples.of(slot) for slot in range(len(families))]
        probed: dict[bytes, tuple[ExaminedKey, bool]] = {}
        for place, node in enumerate(nodes):
            prober = Prober(node.node, only_types=True)
            probed |= _probe(node, prober, [n for own in drawn for at, n in own if at == place])
            if prober.skipped["denied"]:
                self._unprobed = Outcome.DENIED
        found = [
            _stats(family, keys, [probed[name] for _, name in own if name in probed])
            for family, keys, own in zip(families, self._keys.tolist(), drawn, strict=True)
        ]
        load = self._request.max_load
        judged = inspected(deployment, found, load)
        self.families = list(with_inner_expiries(deployment, judged, load, self._may_move))
        if self._request.set_missing_s:
            self.families = list(map(_unless_droppable, self.families))

    def _may_move(self, stats: FamilySummary) -> bool:
        is_spared = self._for_role(stats.family.role) is not Outcome.CHANGED
        return not (is_spared or self._request.missing_only or stats.library_entries)

    def outcomes(self) -> Iterator[tuple[int, list[bytes], Integers, Integers]]:
        """A node's place, names, their places in `families`, and CHANGED for those that may."""
        table = np.array(
            [[*self._row(stats), Outcome.EXCEPTED, Outcome.STATE] for stats in self.families]
        )
        finals, spellings = [np.arange(len(self.families))], self._spellings()
        for moves in reversed(self._moves):
            finals.append(finals[-1][moves])
        finals.reverse()
        for place, names, slots, codes, regroupings in self._spool:
            families = finals[regroupings][np.frombuffer(slots, np.int32)]
            outcomes = table[families, np.frombuffer(codes, np.uint8)]
            for row in np.flatnonzero(np.isin(families, list(spellings))).tolist():
                if not (outcomes[row] or spellings[families[row]].fullmatch(names[row])):
                    outcomes[row] = self._for_role(Role.UNKNOWN)
            yield place, names, families, outcomes
        self._spool.close()

    def _spellings(self) -> dict[int, re.Pattern[bytes]]:
        """Of the families that are cache by how their ids are spelled, which each key must show."""
        found: dict[int, re.Pattern[bytes]] = {}
        for place, stats in enumerate(self.families):
            if stats.family.basis == "framework" and stats.family.role is Role.CACHE:
                names = [key.name for key in stats.examples]
                row = convention_of(globs.to_shape(stats.pattern), names, stats.types)
                found |= {place: row.keys} if row and row.needs_keys else {}
        return found

    def _row(self, stats: FamilySummary) -> Iterator[Outcome]:
        """By the role that a key's own name shows, which can be stricter than its family's."""
        usual, named = self._for_role(stats.family.role), named_family(stats.pattern).role
        if usual is Outcome.UNKNOWN and not stats.examined:
            usual = self._unprobed
        if not usual and self._request.set_missing_s and stats.fields_expire is not False:
            usual = Outcome.FIELDS_EXPIRE
        for role in _ROLES:
            stands_out = role.marked and role is not named and stats.family.basis != "config"
            yield (self._for_role(role) if stands_out or role is Role.OWN else None) or usual

    def _for_role(self, role: Role) -> Outcome:
        request = self._request
        if role is Role.OWN:
            return Outcome.CACHECTL
        return {
            "cache": Outcome.CHANGED,
            "index": Outcome.INDEX,
            "state": Outcome.CHANGED if request.include_state else Outcome.STATE,
            "unknown": Outcome.CHANGED if request.include_unknown else Outcome.UNKNOWN,
        }[role.kind]


def _unless_droppable(stats: FamilySummary) -> FamilySummary:
    """Guests' carts expire and members' do not, so a hint of cache cannot give a key a TTL."""
    doubtful = stats.family.role is Role.CACHE and not stats.family.droppable
    if not doubtful or stats.fields_expire:
        return stats
    return replace(stats, family=replace(stats.family, role=Role.UNKNOWN))


def _probe(
    node: Deadlines, prober: Prober, names: list[bytes]
) -> Iterator[tuple[bytes, tuple[ExaminedKey, bool]]]:
    """Each key that is still there, and whether it has a TTL."""
    batches = (names[start : start + BATCH] for start in range(0, len(names), BATCH))
    for asked, replies in exchange(node.node, node.throttle, batches, prober.request):
        if asked:
            found = prober.interpret(asked, replies)
            for name, type_, ttl_ms in zip(found.names, found.types, found.ttl_ms, strict=True):
                yield name, (ExaminedKey(name, type=type_.decode(errors="replace")), ttl_ms >= 0)


def _stats(family: Family, keys: int, probed: list[tuple[ExaminedKey, bool]]) -> FamilySummary:
    if not probed:
        return FamilySummary(family, keys, 0, without_ttl=keys)
    lasting = [key for key, expires in probed if not expires]
    strings = [key.name for key, expires in probed if expires and key.type == "string"]
    stats = FamilySummary(
        family,
        keys,
        len(probed),
        without_ttl=round(keys * len(lasting) / len(probed)),
        types=dict(Counter(key.type for key, _ in probed).most_common()),
        examples_with_ttl=tuple(key for key, expires in probed if expires)[:_EXAMPLES],
        examples_without_ttl=tuple(lasting[:_EXAMPLES]),
        expiring_strings=tuple(strings[:MOST_EXPIRING_STRINGS]),
    )
    return classified(stats)
