"""Text as man(7) source."""

import textwrap

_ESCAPES = {"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", '"': r"\(dq", "~": r"\(ti"}


def escape(text: str) -> str:
    spelled = "".join(_ESCAPES.get(c, c if c.isascii() else rf"\[u{ord(c):04X}]") for c in text)
    return rf"\&{spelled}" if spelled.startswith(".") else spelled


def prose(text: str) -> list[str]:
    words = (escape(word) for word in text.split())
    return textwrap.wrap(" ".join(words), 78, break_long_words=False, break_on_hyphens=False)


def paragraphs(text: str) -> list[str]:
    return [line for part in text.strip().split("\n\n") for line in (".PP", *prose(part))][1:]


def items(pairs: list[tuple[str, str]]) -> list[str]:
    return [
        line for term, text in pairs for line in (".TP", rf"\fB{escape(term)}\fR", *prose(text))
    ]


def literal(lines: list[str]) -> list[str]:
    return [".RS 4", ".nf", *map(escape, lines), ".fi", ".RE"]


def page(name: str, section: int, date: str, source: str, parts: dict[str, list[str]]) -> str:
    lines = [f'.TH {name.upper()} {section} {date} "{source}" "cachectl manual"']
    for title, body in parts.items():
        lines += [f".SH {title}", *body] if body else []
    return "\n".join(lines) + "\n"
