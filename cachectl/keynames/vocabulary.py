"""Most words say nothing of a key's role. Without them, names that are lists of words are alike."""

import re
from functools import cache

from cachectl.keynames.frameworks import conventions
from cachectl.keynames.markers import marker_in
from cachectl.keynames.words import looks_random

_LIST_OF_WORDS = re.compile(rb"[a-z]++(?:[:_/ =&-][a-z]++){4,}+")
_PIECES = re.compile(rb"[a-z]+|.")
_ANY_WORD = b"word"
_MOST_REMEMBERED = 200_000
# Markers of two words, the verbs of `<getter>`, and what `shapes` reads a secret by.
_PARTS = re.compile(
    rb"rate|limit.*|api|keys?|oauth|state|next|id|tax|fx|exchange|currency|shipping"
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


class IdleWords(dict[bytes, bytes]):
    def __missing__(self, piece: bytes) -> bytes:
        if len(self) > _MOST_REMEMBERED:
            self.clear()
        is_idle = piece.isalpha() and not (
            _PARTS.fullmatch(piece)
            or _in_frameworks().fullmatch(piece)
            or marker_in(piece)
            or looks_random(piece)
        )
        return self.setdefault(piece, _ANY_WORD if is_idle else piece)

    def without_idle_words(self, name: bytes) -> bytes:
        """A name that shows the same role. Only a list of five words or more is changed."""
        if not _LIST_OF_WORDS.fullmatch(name):
            return name
        return b"".join(map(self.__getitem__, _PIECES.findall(name)))
