"""Renders a document as GitHub-flavoured Markdown."""

import re
from collections.abc import Sequence
from typing import TextIO

from cachectl.report import charts
from cachectl.report.model import (
    Bars,
    Block,
    Callout,
    Chart,
    Code,
    Document,
    Facts,
    Heading,
    Paragraph,
    Sparklines,
    Table,
)
from cachectl.text import printable

# Besides Markdown's own: emoji codes, mentions, maths and bare links, which GitHub rewrites.
_SPECIAL = re.compile(
    r"[\\`*\[\]<>|~&$@#]|:(?=[\w+-]+:|//)|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|^[-+=]|(?<=^\d)[.)]"
)


def render(document: Document, stream: TextIO) -> None:
    title = [f"# {_escape(document.title)}"] if document.title else []
    stream.write("\n\n".join([*title, *filter(None, map(render_block, document.blocks))]) + "\n")


def _escape(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", printable(text))


def _fenced(lines: Sequence[str]) -> str:
    body = "\n".join(printable(line).rstrip() for line in lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}\n{body}\n{fence}"


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def render_block(block: Block) -> str:
    match block:
        case Heading(text):
            return f"## {_escape(text)}"
        case Paragraph(text, tone):
            return _escape(text) if tone in ("plain", "quiet") else f"**{_escape(text)}**"
        case Facts(rows):
            return "\n".join(f"- **{_escape(label)}**: {_escape(value)}" for label, value in rows)
        case Code(lines):
            return _fenced(lines)
        case Callout(_, label, title, statements, advice, code):
            listed = "\n".join(f"- {_escape(statement)}" for statement in statements)
            parts = [listed, _escape(advice), _fenced(code) if code else ""]
            return "\n\n".join([f"### {_escape(label)}: {_escape(title)}", *filter(None, parts)])
        case Table(columns, rows, text_columns):
            rule = ["---" if place < text_columns else "--:" for place in range(len(columns))]
            cells = [[_escape(cell) for cell in row] for row in (columns, *rows)]
            return "\n".join(map(_row, [cells[0], rule, *cells[1:]]))
        case Chart(title):
            drawn, below = charts.draw(block)
            return f"{_escape(title)}\n\n{_fenced([*map(''.join, drawn), *below])}"
        case Sparklines(title):
            lines = list(map("".join, charts.draw_sparklines(block)))
            return f"{_escape(title)}\n\n{_fenced(lines)}"
        case Bars():
            return ""
