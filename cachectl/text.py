"""Shows bytes from a server as text that is safe to print and can be turned back."""

import re
import shlex

_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|\\)")


def printable(text: str) -> str:
    r"""Spell each byte of a control, invisible or undecodable character as \xHH."""
    if text.isprintable():
        return text
    return "".join(
        char
        if char.isprintable()
        else "".join(f"\\x{byte:02x}" for byte in char.encode(errors="surrogateescape"))
        for char in text
    )


def escape(raw: bytes) -> str:
    """Printable text that `unescape` turns back into `raw`."""
    return printable(raw.replace(b"\\", b"\\\\").decode(errors="surrogateescape"))


def unescape(text: str) -> bytes:
    return _ESCAPE.sub(
        lambda match: bytes.fromhex(match[1].decode()) if match[1] else b"\\",
        text.encode(errors="surrogateescape"),
    )


def shell(*words: str) -> str:
    """A command line in which every word stays one word."""
    return shlex.join(words)
