"""Sorts a stream of key names into families, in bounded memory."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import filterfalse

from cachectl.config import DeclaredFamily
from cachectl.keynames import globs
from cachectl.keynames.kinds import Family, Role
from cachectl.keynames.long_names import MAX_NAME_BYTES, MORE_WORDS, segments_of
from cachectl.keynames.shapes import canonical, shape_of, squeeze, to_pattern
from cachectl.keynames.vocabulary import stand_ins
from cachectl.keynames.words import ID, OPEN, TEXT
from cachectl.keyspace.classify import declared_family, named_family, role_of
from cachectl.keyspace.grouping import catchall_of, coarsen, group
from cachectl.keyspace.squeezing import squeeze_many

MAX_FAMILIES = 500
_MAX_SLOTS = 2000
_PLAIN_WORDS = b"(?![a-z -]*(?:lock|mutex|queue|sess|token))[a-z -]+"
_JOINED_WORDS, _SEGMENTS_OF_WORDS = rb"[A-Za-z\x80-\xf7 _/-]+", rb"[A-Za-z\x80-\xf7 _/:=&-]+"
_SLUG = re.compile(rb"(?<=:)[a-z]+(?:-[a-z]+){3,}(?<!-lock)\Z")
_BATCH = 1000
_MAX_REMEMBERED = 50_000


class OwnRoles(dict[bytes, Role]):
    """Squeezed name to the role that this one name shows, whatever family it is in."""

    def expect(self, names: Iterable[bytes]) -> None:
        """Judges those that are made of words at once, which is many times quicker."""
        for worded, alike in stand_ins([*filterfalse(self.__contains__, names)]):
            self.update(zip(worded, map(self.__getitem__, alike), strict=True))

    def __missing__(self, squeezed: bytes) -> Role:
        if len(self) > 2 * _MAX_REMEMBERED:  # for a user with no `FamilyIndex`
            self.clear()
        # In a slug, "lock" or "session" is a word like any other.
        return self.setdefault(squeezed, role_of(_SLUG.sub(OPEN, shape_of(squeezed))))

    def hides_marker(self, name: bytes) -> bool:
        """Whether a long name is marked as state only in the part that squeezing drops."""
        if len(name) <= MAX_NAME_BYTES or self[squeeze([name])[0]].marked:
            return False
        return any(self[segment].marked for segment in set(squeeze(segments_of(name))))


class _Slots(dict[bytes, int]):
    """Squeezed name to slot. A dict, so that a name seen before costs no Python call."""

    def __init__(self, first_slot: int, own_roles: OwnRoles) -> None:
        self.first_slot = first_slot
        self.by_shape: dict[bytes, int] = {}
        self._own_roles = own_roles
        self._folded: list[tuple[int, Role]] = []
        self._prose = self._words = re.compile(b"(?!)")

    def learn(self, catchalls: Collection[bytes]) -> None:
        """Send new words straight to the families that grouping has made for such words.

        `catchalls` are the shapes that took in all the small families under their first segment.
        """
        plain = (s for s in self.by_shape if ID not in s and s != OPEN)
        shapes = [s for s in plain if s.replace(TEXT, b"").count(OPEN) == 1]
        shapes = sorted(shapes, key=len, reverse=True)[:32]
        self._folded = [(self.by_shape[shape], role_of(shape)) for shape in shapes]

        def any_shape(words_for: Callable[[bytes], bytes]) -> re.Pattern[bytes]:
            spelled = ((re.escape(s.replace(TEXT, MORE_WORDS)), words_for(s)) for s in shapes)
            regexes = (b"(%b)" % each.replace(OPEN, words) for each, words in spelled)
            return re.compile(b"|".join([*regexes, b"(?!)"]))

        self._prose = any_shape(lambda _: _PLAIN_WORDS)
        self._words = any_shape(
            lambda shape: _SEGMENTS_OF_WORDS if shape in catchalls else _JOINED_WORDS
        )

    def __missing__(self, squeezed: bytes) -> int:
        if squeezed not in self.by_shape:
            if match := self._prose.fullmatch(squeezed):
                return self._folded[(match.lastindex or 1) - 1][0]
            if match := self._words.fullmatch(squeezed):
                slot, role = self._folded[(match.lastindex or 1) - 1]
                if self._own_roles[squeezed] is role:
                    return slot
        slot = self.by_shape.setdefault(shape_of(squeezed), self.first_slot + len(self.by_shape))
        self[squeezed] = slot
        return slot


class FamilyIndex:
    """Gives each key a slot, a small number under which the caller keeps its statistics.

    When `crowded`, and once at the end, the caller must `regroup` and merge its slots as told.
    """

    def __init__(self, declared: Sequence[DeclaredFamily] = ()) -> None:
        self._declared = [declared_family(family) for family in declared]
        self._match_declared = globs.first_match([family.pattern for family in declared])
        self._each_declared = [globs.first_match([family.pattern]) for family in declared]
        # The role of the keys that each may hold beside unmarked ones; None if it may hold any.
        self._admitted = [
            None if f.basis == "config" and f.role.marked else named_family(f.pattern).role
            for f in self._declared
        ]
        self.own_roles = OwnRoles()
        self._slots = _Slots(len(declared), self.own_roles)
        self._catchalls: set[bytes] = set()
        self._is_grouped = False

    def __len__(self) -> int:
        return len(self._declared) + len(self._slots.by_shape)

    @property
    def crowded(self) -> bool:
        return len(self._slots.by_shape) > _MAX_SLOTS

    def assign(self, keys: list[bytes], squeezed: list[bytes] | None = None) -> list[int]:
        slots, squeezed = self._slots, squeezed or squeeze_many(keys)
        for remembered in (slots, self.own_roles):
            if len(remembered) > _MAX_REMEMBERED:
                remembered.clear()
        if self._declared or self._is_grouped:
            self.own_roles.expect(squeezed)
        if not self._declared:
            return list(map(slots.__getitem__, squeezed))
        return [
            self._declared_slot(match, name) if match else slots[name]
            for match, name in zip(map(self._match_declared, keys), squeezed, strict=True)
        ]

    def _declared_slot(self, match: re.Match[bytes], squeezed: bytes) -> int:
        """Declaring `product:*` to be cache says nothing of `product:7:lock`."""
        first, role = (match.lastindex or 1) - 1, self.own_roles[squeezed]
        if not role.marked:
            return first
        for slot in range(first, len(self._declared)):
            if self._admitted[slot] in (None, role) and self._each_declared[slot](match.string):
                return slot
        return self._slots[squeezed]

    def regroup(self, keys_by_slot: Sequence[int], *, final: bool = False) -> list[int]:
        """The new slot for each old one. `keys_by_slot` counts distinct keys."""
        old = self._slots.by_shape
        keys = {shape: keys_by_slot[slot] for shape, slot in old.items()}
        family = group(keys, final=final)
        if not final and len(set(family.values())) > _MAX_SLOTS // 2:
            family = group(keys, final=True)
        if final:
            spellings = {shape: canonical(shape) for shape in set(family.values())}
            family = {shape: spellings[grouped] for shape, grouped in family.items()}
        totals: Counter[bytes] = Counter()
        for shape, grouped in family.items():
            totals[grouped] += keys[shape]
        coarse = coarsen(totals, MAX_FAMILIES if final else _MAX_SLOTS // 2)
        self._catchalls |= {new for shape, new in coarse.items() if new != shape}
        # A name that came early is no more a family than those like it that a catchall took.
        for shape in (shape for shape, total in totals.items() if total <= 2):
            catchall = catchall_of(shape)
            if (
                b":" in shape
                and catchall in self._catchalls
                and role_of(shape) is role_of(catchall)
            ):
                coarse[shape] = catchall
        if final:
            coarse = {shape: canonical(new) for shape, new in coarse.items()}
        self._slots = slots = _Slots(len(self._declared), self.own_roles)
        moved = [slots.by_shape.setdefault(coarse[family[shape]], len(self)) for shape in old]
        self._catchalls &= slots.by_shape.keys()
        slots.learn(self._catchalls)
        self._is_grouped = True
        return [*range(slots.first_slot), *moved]

    def families(self) -> list[Family]:
        """The family of each slot, as far as the config and its name show its kind."""
        found = (named_family(to_pattern(shape)) for shape in self._slots.by_shape)
        return [*self._declared, *found]


def group_names(names: list[bytes], declared: Sequence[DeclaredFamily] = ()) -> list[Family]:
    """The family of each of a list of distinct names."""
    index, slots = FamilyIndex(declared), []
    for start in range(0, len(names), _BATCH):
        slots += index.assign(names[start : start + _BATCH])
        if (final := start + _BATCH >= len(names)) or index.crowded:
            keys = Counter(slots)
            moves = index.regroup([keys[slot] for slot in range(len(index))], final=final)
            slots = list(map(moves.__getitem__, slots))
    return list(map(index.families().__getitem__, slots))
