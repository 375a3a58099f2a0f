"""Cuts the names of a family into pieces, and finds the spans of pieces that could be an id.

A family's wildcards only hint at its ids. `sku:AB-*` has an id that starts before the wildcard,
`line:*` may hold two, and the first of `*:order_*` may be the same in every key.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cachectl.discover.catalog import DATE, INTEGER, UUID
from cachectl.keynames import globs, words
from cachectl.keynames.kinds import Family
from cachectl.keynames.markers import has_secret_marker
from cachectl.keyspace.classify import named_family

_NAMES_CUT = 1000  # enough to tell a constant from an id
_MOST_WORDS_OF_A_WILDCARD, _MOST_WORDS_BEFORE_AN_ID, _MOST_OPEN_PIECES = 6, 3, 8
_KEYS_TO_SHOW_A_CONSTANT = 10
_MOST_PARTS, _KEYS_OF_A_PART, _LONGEST_LABEL = 500, 2, 80
_WORD = re.compile(rf"((?:{UUID.pattern}|{DATE.pattern})(?![^\W_])|[^\W_]+)")
_ID = rf"{UUID.pattern}|[0-9]+"
# For texts that differ in their separators: an id at either end, and a number glued to a word.
_ENDS = (
    re.compile(rf"({_ID})([\W_])(.+)"),
    re.compile(rf"(.+?)([\W_])({_ID})"),
)
_GLUED = re.compile(r"(.*[^0-9])([0-9]+)")
_PLAIN = re.compile(r"[\W_]+|[a-z]{1,12}|v?[0-9]{1,9}")
Texts = tuple[str, ...]  # one for each name


@dataclass(frozen=True)
class Piece:
    texts: Texts
    wild: bool  # it lies in a wildcard of the family
    open: bool  # a template cannot spell it out: it varies, or it may be a secret

    @property
    def is_separator(self) -> bool:
        return not self.open and not _WORD.search(self.texts[0])


@dataclass(frozen=True, eq=False)
class IdSpan:
    places: range  # of its pieces
    texts: Texts


@dataclass(frozen=True, eq=False)
class KeyGroup:
    """A family, or a part of one. Its names are in random order."""

    family: Family
    names: Sequence[bytes]

    @cached_property
    def _wildcards(self) -> dict[bytes, Texts]:
        match = re.compile(globs.to_regex(self.family.pattern, capture=True)).fullmatch
        found = (match(name) for name in self.names[:_NAMES_CUT] if _is_text(name))
        return {
            each.string: tuple(text.decode(errors="replace") for text in each.groups())
            for each in found
            if each
        }

    @cached_property
    def cut_names(self) -> list[bytes]:
        """Those that the pieces have a text for."""
        return list(self._wildcards)

    @cached_property
    def pieces(self) -> list[Piece]:
        shape, count = globs.to_shape(self.family.pattern), len(self._wildcards)
        if not count:
            return []
        wildcards = list(zip(*self._wildcards.values(), strict=True))
        pieces: list[Piece] = []
        for place, literal in enumerate(shape.split(words.ID)):
            texts = filter(None, _WORD.split(literal.decode(errors="replace")))
            pieces += (Piece((text,) * count, False, False) for text in texts)
            if place < len(wildcards):
                has_more = len(wildcards) > 1 or ":" in wildcards[0][0]
                is_prefix = place == 0 and has_more and b":" not in literal
                pieces += _pieces_of(wildcards[place], is_prefix, has_secret_marker(shape))
        if not any(piece.open for piece in pieces):  # a lone key
            return [replace(p, open=p.wild and not p.is_separator) for p in pieces]
        return pieces

    @cached_property
    def open_places(self) -> frozenset[int]:
        return frozenset(place for place, piece in enumerate(self.pieces) if piece.open)

    def span(self, places: range) -> IdSpan:
        pieces = (self.pieces[place].texts for place in places)
        return IdSpan(places, tuple(map("".join, zip(*pieces, strict=True))))

    @cached_property
    def spans(self) -> list[IdSpan]:
        if len(self.open_places) > _MOST_OPEN_PIECES:
            return []
        found = [places for segment in self._segments() for places in self._spans_in(segment)]
        return [self.span(places) for places in dict.fromkeys(found)]

    @cached_property
    def _first_word(self) -> int:
        """A template needs a word of its own."""
        places = (p for p, piece in enumerate(self.pieces) if any(map(str.isalpha, piece.texts[0])))
        return next(places, len(self.pieces))

    def _segments(self) -> Iterator[list[int]]:
        """A field of a template stops at a colon."""

        def has_colon(place: int) -> bool:
            return self.pieces[place].is_separator and ":" in self.pieces[place].texts[0]

        for is_colon, places in itertools.groupby(range(len(self.pieces)), has_colon):
            if not is_colon:
                yield list(places)

    def _spans_in(self, segment: list[int]) -> Iterator[range]:
        worded = [place for place in segment if not self.pieces[place].is_separator]
        wild = [place for place in worded if self.pieces[place].wild]
        # Each locale makes a family of `text:7:en`, and is still a part of the row's key.
        named = [place for place in worded if place not in wild and place > self._first_word]
        if named and not wild:
            yield range(named[0], named[-1] + 1)
        for place in named:
            if not self.pieces[place].texts[0].isdigit():
                yield range(place, place + 1)
        if not wild:
            return
        before = [place for place in worded if place < wild[0]][-_MOST_WORDS_BEFORE_AN_ID:]
        for start, end in itertools.product([*wild, *before, segment[0]], [*wild, segment[-1]]):
            if self.open_places.intersection(range(start, end + 1)):
                yield range(start, end + 1)
        # One tenant may have all the keys. But the 1 of Django's ":1:" is no column.
        for place in wild:
            if not (place == 1 and self.pieces[0].texts[0] == ":"):
                yield range(place, place + 1)

    def by_kind_of_id(self) -> list["KeyGroup"]:
        """`user:7` and `user:ann@example.com` are one family, and two templates."""
        match = re.compile(globs.to_regex(self.family.pattern, capture=True)).fullmatch
        parts: dict[tuple[str, ...], list[bytes]] = defaultdict(list)
        for name in self.names:
            found = match(name)
            parts[tuple(map(_kind_of, found.groups())) if found else ()].append(name)
        groups = [KeyGroup(self.family, names) for names in parts.values()]
        return _largest_first(groups) if len(groups) > 1 else []

    def by_label(self) -> list["KeyGroup"]:
        """By the piece with the fewest values, which may say what each key holds.

        Many families that look alike are taken for one, such as `cache:<model>:<id>`.
        """
        counts = {place: len(set(self.pieces[place].texts)) for place in sorted(self.open_places)}
        varying = [place for place, count in counts.items() if count > 1]
        if len(varying) < 2:
            return []
        label = min(varying, key=counts.__getitem__)
        parts: dict[bytes, list[bytes]] = defaultdict(list)
        match = re.compile(globs.to_regex(self._pattern({}), capture=True)).fullmatch
        number = list(counts).index(label) + 1
        for name in self.names:
            found = match(name)
            parts[found[number] if found and number <= found.re.groups else b""].append(name)
        if len(parts) > min(_MOST_PARTS, len(self.names) / _KEYS_OF_A_PART):
            return []
        if any(len(text) > _LONGEST_LABEL or _is_personal(text) for text in parts):
            return []
        groups = [self._part(self._pattern({label: text}), names) for text, names in parts.items()]
        return _largest_first(groups)

    def by_start(self) -> list["KeyGroup"]:
        """By the first word in which its names differ. With no colons, `*` can hold any family."""
        ends = zip(min(self.names), max(self.names), strict=False)
        shared = list(itertools.takewhile(lambda pair: pair[0] == pair[1], ends))
        start = re.compile(rb"(?s).{%d}[^/|:.]{0,%d}[/|:.]" % (len(shared), _LONGEST_LABEL))
        parts: dict[bytes, list[bytes]] = defaultdict(list)
        for name in self.names:
            parts[found[0] if (found := start.match(name)) else b""].append(name)
        rest = parts.pop(b"", [])
        for text in list(parts):
            if len(parts[text]) < _KEYS_OF_A_PART or _is_personal(text):
                rest += parts.pop(text)
        if len(rest) > len(self.names) * 0.9 or not 1 < len(parts) + bool(rest) <= _MOST_PARTS:
            return []
        groups = [self._part(globs.to_text(globs.quote(t) + b"*"), ns) for t, ns in parts.items()]
        return _largest_first([*groups, KeyGroup(self.family, rest)] if rest else groups)

    def _pattern(self, fixed: dict[int, bytes]) -> str:
        """With a wildcard for each open piece, except those that are `fixed`."""
        texts = {p: each.texts[0].encode() for p, each in enumerate(self.pieces) if not each.open}
        texts |= fixed
        places = range(len(self.pieces))
        return globs.to_text(
            b"".join(globs.quote(texts[p]) if p in texts else b"*" for p in places)
        )

    def _part(self, pattern: str, names: list[bytes]) -> "KeyGroup":
        if self.family.basis == "config":
            return KeyGroup(replace(self.family, pattern=pattern), names)
        return KeyGroup(named_family(pattern), names)


def _largest_first(groups: list[KeyGroup]) -> list[KeyGroup]:
    return sorted(groups, key=lambda group: -len(group.names))


def _is_text(name: bytes) -> bool:
    return b"\0" not in name and name.decode(errors="replace").encode() == name


def _is_personal(text: bytes) -> bool:
    return bool(re.search(rb"@|%40|\d\.\d+\.\d+\.\d", text) or words.IPV6.search(text))


def _kind_of(raw: bytes) -> str:
    text = raw.decode(errors="replace")
    if INTEGER.fullmatch(text):
        return "integer"
    return "uuid" if UUID.fullmatch(text) else "text"


def _pieces_of(wildcard: Texts, is_prefix: bool, is_secret: bool) -> list[Piece]:
    """A text that many keys share is the application's, however much it looks like a token."""
    pieces = []
    for segment in _split_at(":", wildcard):
        is_constant, text = len(set(segment)) == 1, segment[0]
        is_shared = is_prefix or len(segment) >= _KEYS_TO_SHOW_A_CONSTANT
        if is_constant and (_is_personal(text.encode()) or (is_secret and _WORD.search(text))):
            pieces.append(Piece(segment, True, True))
        elif is_constant and is_shared:
            pieces.append(Piece(segment, True, False))
        else:
            for texts in _cut(segment):
                may_show = len(texts) >= _KEYS_TO_SHOW_A_CONSTANT or _PLAIN.fullmatch(texts[0])
                pieces.append(Piece(texts, True, len(set(texts)) > 1 or not may_show))
        is_prefix = False
    return pieces


def _split_at(delimiter: str, texts: Texts) -> list[Texts]:
    """With the delimiters, if all have as many."""
    if len({text.count(delimiter) for text in texts}) > 1:
        return [texts]
    split = (re.split(f"([{delimiter}])", text) for text in texts)
    return list(filter(any, zip(*split, strict=True)))


def _cut(texts: Texts) -> list[Texts]:
    for delimiter in "/|":
        if len(segments := _split_at(delimiter, texts)) > 1:
            return [piece for segment in segments for piece in _cut(segment)]
    split = [_WORD.split(text) for text in texts]  # separators at even places, words at odd ones
    separators = {tuple(each[::2]) for each in split}
    if len(separators) == 1 and 3 < len(split[0]) <= 2 * _MOST_WORDS_OF_A_WILDCARD + 1:
        return [column for column in zip(*split, strict=True) if any(column)]
    for pattern in _ENDS:
        if found := _groups_in_all(pattern, texts):
            before, between, after = found
            if len(set(between)) == 1 and not all(map(_WORD.fullmatch, texts)):
                return [*_cut(before), between, *_cut(after)]
    if (found := _groups_in_all(_GLUED, texts)) and len(set(found[0])) == 1 < len(set(texts)):
        return found
    return [texts]


def _groups_in_all(pattern: re.Pattern[str], texts: Texts) -> list[Texts]:
    groups = []
    for text in texts:
        found = pattern.fullmatch(text)
        if not found:
            return []
        groups.append(found.groups())
    return list(zip(*groups, strict=True))
