"""Most words say nothing of a key's role. Without them, many names are alike."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import filterfalse

from cachectl.keynames.frameworks import conventions
from cachectl.keynames.markers import marker_in
from cachectl.keynames.words import looks_random

_LIST_OF_WORDS = re.compile(rb"[a-z]++(?:[:_/ =&-][a-z]++){4,}+")
_CAMEL_CASE = re.compile(rb"[a-z:_/ =&-]*+(?:[A-Z][a-z]{2,}+[:_/ =&-]?)++")
_CAPITALISED = re.compile(rb"([A-Z][a-z]+)")
_OTHER_LETTERS = re.compile("[^\\0-\\x7f\\udc80-\\udcff]+")  # no marker has any
_WORD_ENDS = [bytes([end]) for end in b":_/ =&-\n"]
_CUT = b"\xfc"  # no UTF-8 text has it, and it is no wildcard
_ANY_WORD = b"word"
_MOST_REMEMBERED = 200_000
# Our own prefixes, markers of two words, the verbs of `<getter>`, and what shows `shapes` a secret.
_PARTS = re.compile(
    rb"cachectl|counter|rate|limit.*|api|keys?|oauth|state|next|id"
    rb"|.*(?:tax|fx|exchange|currency|shipping)"
    rb"|get|load|fetch|find|list|query|compute|render|main|.*(?:lock|mutex)|secret|password|magic"
)


@cache
def _in_frameworks() -> re.Pattern[bytes]:
    """The words of their patterns. One beside `<any>` can be part of a longer word."""
    found: set[str] = set()
    for row in conventions():
        text = re.sub(r"<(?!any>)\w+>", " ", row.pattern).replace("<any>", "*")
        found.update(word.replace("*", ".*") for word in re.findall(r"\*?[a-z]+\*?", text))
        found.update(f".*{word}.*" for word in re.findall(r"(?<=\*)[a-z]+(?=\*)", text))
    return re.compile("|".join(found).encode())


def stand_ins(names: list[bytes]) -> Iterator[tuple[list[bytes], list[bytes]]]:
    """Lists of those that are made of words, and of far commoner names with the same roles."""
    if lists := [*filter(_LIST_OF_WORDS.fullmatch, names)]:
        yield lists, without_idle_words(b"\n".join(lists)).split(b"\n")
    everything = b"".join(names)  # one look at it spares most batches a look at each name
    if not everything.islower() and (camels := [*filter(_CAMEL_CASE.fullmatch, names)]):
        parts = _CAPITALISED.split(b"\n".join(camels))
        parts[1::2] = map(_capitalised_stand_in, parts[1::2])
        yield camels, b"".join(parts).split(b"\n")
    if everything.isascii():
        return
    if foreign := [name for name in filterfalse(bytes.isascii, names) if b"\n" not in name]:
        text = _OTHER_LETTERS.sub("é", b"\n".join(foreign).decode(errors="surrogateescape"))
        yield foreign, text.encode(errors="surrogateescape").split(b"\n")


def _is_idle(word: bytes) -> bool:
    return (word.isalpha() and word.islower()) and not (
        _PARTS.fullmatch(word)
        or _in_frameworks().fullmatch(word)
        or marker_in(word)
        or looks_random(word)
    )


@lru_cache(maxsize=_MOST_REMEMBERED)
def _capitalised_stand_in(word: bytes) -> bytes:
    """It is long, since many short ones in a row look like a token."""
    return b"Anything" if _is_idle(word.lower()) else word


class _IdleWords(dict[bytes, bytes]):
    """A word with the delimiter after it, to what stands for the two."""

    def __missing__(self, piece: bytes) -> bytes:
        if len(self) > _MOST_REMEMBERED:
            self.clear()
        return self.setdefault(piece, _ANY_WORD + piece[-1:] if _is_idle(piece[:-1]) else piece)


_IDLE_WORDS = _IdleWords()


def without_idle_words(text: bytes) -> bytes:
    """Shapes, or lists of words, one on each line. Each still shows the same role."""
    text += b"\n"
    for end in _WORD_ENDS:
        text = text.replace(end, end + _CUT)
    pieces = text.split(_CUT)[:-1]
    return b"".join(map(_IDLE_WORDS.__getitem__, pieces))[:-1]
