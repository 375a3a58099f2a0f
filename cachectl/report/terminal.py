"""Renders a document for a terminal or a pipe."""

from typing import TextIO

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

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
    Tone,
)
from cachectl.text import printable

_STYLES: dict[Tone, str] = {
    "plain": "",
    "quiet": "dim",
    "good": "bold green",
    "info": "bold blue",
    "warning": "bold yellow",
    "critical": "bold red",
}
_WIDEST = 110


def render(document: Document, stream: TextIO) -> None:
    # Only Text reaches rich, which would read markup and emoji codes in a key name.
    console = Console(file=stream, highlight=False, markup=False, emoji=False)
    console.width = min(console.width, _WIDEST) if console.is_terminal else 80
    with console.capture() as capture:
        if document.title:
            console.print(_text(document.title, "bold"))
        previous: Block | None = None
        for block in (each for each in document.blocks if not isinstance(each, Bars)):
            attached = isinstance(block, Paragraph | Code) and isinstance(previous, Paragraph)
            if previous and not attached and not isinstance(previous, Heading):
                console.print()
            _print(console, block)
            previous = block
    stream.write("".join(line.rstrip(" ") + "\n" for line in capture.get().splitlines()))


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def _print(console: Console, block: Block) -> None:
    match block:
        case Heading(text):
            console.print(_text(text, "bold underline"))
        case Paragraph(text, tone):
            console.print(_text(text, _STYLES[tone]))
        case Facts(rows):
            grid = RichTable.grid(padding=(0, 2))
            grid.add_column(overflow="fold")
            grid.add_column(overflow="fold")
            for label, value in rows:
                grid.add_row(_text(label, "dim"), _text(value))
            console.print(grid)
        case Code(lines):
            for line in lines:
                console.print(_text(f"    {line}", "cyan"), soft_wrap=True)
        case Callout(tone, label, title, statements, advice, code):
            console.print(_text(label, _STYLES[tone]), _text(title, "bold"))
            for body in [*map(_text, statements), *([_text(advice, "dim")] if advice else [])]:
                console.print(Padding(body, (0, 0, 0, 2), expand=False))
            _print(console, Code(code))
        case Table():
            console.print(_table(block))
        case Chart():
            _print_chart(console, block)
        case Sparklines(title):
            console.print(_text(title))
            for label, line, peak in charts.draw_sparklines(block):
                console.print(_text(label) + _text(line, "cyan") + _text(peak), soft_wrap=True)


def _table(block: Table) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for place, title in enumerate(block.columns):
        words = place < block.text_columns
        # Only words give way to a narrow terminal, and they fold: a cut name cannot be pasted.
        short = max(len(cell) for cell in [title, *(row[place] for row in block.rows)]) <= 12
        table.add_column(
            _text(title),
            justify="left" if words else "right",
            no_wrap=short or not words or place < block.whole_columns,
            overflow="fold",
        )
    for row in block.rows:
        table.add_row(*map(_text, row))
    return table


def _print_chart(console: Console, chart: Chart) -> None:
    console.print(_text(chart.title))
    rows, below = charts.draw(chart)
    for axis, columns in rows:
        line = Text.assemble((axis, "dim"), (columns, "cyan"))
        for place in chart.alarming:
            line.stylize("red", len(axis) + place, len(axis) + place + 1)
        console.print(line, soft_wrap=True)
    for text in below:
        console.print(_text(text, "dim"), soft_wrap=True)
