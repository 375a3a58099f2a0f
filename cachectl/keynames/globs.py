r"""Redis globs, written as text in which \xHH stands for a byte that cannot be printed."""

import re
from collections.abc import Callable

from cachectl.text import printable

_TEXT_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|.)", re.DOTALL)
_SPECIAL = re.compile(rb"[*?\[\]\\]")
_TOKEN = re.compile(rb"\\.|\[(?:\\.|[^\]])*\]?|.", re.DOTALL)
_CLASS_ITEM = re.compile(rb"\\(.)|(.)-(.)|(.)", re.DOTALL)


def quote(literal: bytes) -> bytes:
    """A glob that matches `literal` and nothing else."""
    return _SPECIAL.sub(rb"\\\g<0>", literal)


def to_text(glob: bytes) -> str:
    return printable(glob.decode(errors="surrogateescape"))


def from_text(pattern: str) -> bytes:
    """The glob as the server reads it."""
    return _TEXT_ESCAPE.sub(
        lambda match: quote(bytes.fromhex(match[1].decode())) if match[1] else match[0],
        pattern.encode(errors="surrogateescape"),
    )


def to_regex(pattern: str, *, capture: bool = False) -> bytes:
    """A regex for `fullmatch` that takes linear time for each `*`.

    It has no groups, or with `capture` one for what each `*` stands for.
    """
    pieces = [b""]
    for token in _TOKEN.findall(from_text(pattern)):
        if token == b"*":
            pieces.append(b"")
        elif token == b"?":
            pieces[-1] += b"."
        elif token.startswith(b"["):
            pieces[-1] += _class_regex(token[1:].removesuffix(b"]"))
        else:
            pieces[-1] += re.escape(token[-1:])
    if len(pieces) == 1:
        return b"(?s:%b)" % pieces[0]
    least, most = (b"(.*?)", b"(.*)") if capture else (b".*?", b".*")
    middle = b"".join(b"(?>%b%b)" % (least, piece) for piece in pieces[1:-1] if piece)
    return b"(?s:%b%b%b%b)" % (pieces[0], middle, most, pieces[-1])


def first_match(patterns: list[str]) -> Callable[[bytes], re.Match[bytes] | None]:
    """A match's `lastindex` is the place of the first pattern that fits, counted from 1."""
    return re.compile(b"|".join([*(b"(%b)" % to_regex(p) for p in patterns), b"(?!)"])).fullmatch


def _class_regex(body: bytes) -> bytes:
    members: set[int] = set()
    for escaped, first, last, single in _CLASS_ITEM.findall(body.removeprefix(b"^")):
        low, high = sorted(first + last) if first else (escaped + single) * 2
        members.update(range(low, high + 1))
    if body.startswith(b"^"):
        members = set(range(256)) - members
    return b"[%b]" % b"".join(b"\\x%02x" % byte for byte in members) if members else b"(?!)"


def to_shape(pattern: str) -> bytes:
    """Its text, with a byte that no text has in place of each `*`."""
    tokens = _TOKEN.findall(from_text(pattern))
    return b"".join(b"\xff" if token == b"*" else token[-1:] for token in tokens)


def covers(outer: str, inner: str) -> bool:
    """Whether keys of the pattern `inner`, whatever its `*` stand for, also match `outer`."""
    return re.fullmatch(to_regex(outer), to_shape(inner)) is not None


def alike(first: str, second: str) -> bool:
    """Whether they are one family, which another look at the keys may spell wider or narrower."""
    depths = (to_shape(each).count(b":") for each in (first, second))
    return len(set(depths)) == 1 and (covers(first, second) or covers(second, first))
