"""Renders a document as one HTML file that needs no network and runs no script."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from typing import TextIO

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

_WIDTH, _AXIS = 900, 70


def render(document: Document, stream: TextIO) -> None:
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    title = _text(document.title or "cachectl")
    body = "\n".join(map(_block, document.blocks))
    page = f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{style}</style>
<main>
<h1>{title}</h1>
{body}
</main>
</html>
"""
    stream.write(page.encode("ascii", "xmlcharrefreplace").decode())


def _text(text: str) -> str:
    return escape(printable(text))


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{_text(text)}</{tag}>" for text in texts)


def _code(lines: Sequence[str]) -> str:
    return "<pre>" + "\n".join(map(_text, lines)) + "</pre>" if lines else ""


def _block(block: Block) -> str:
    match block:
        case Heading(text):
            return _each("h2", [text])
        case Paragraph(text, tone):
            return f'<p class="{tone}">{_text(text)}</p>'
        case Facts(rows):
            return f"<dl>{''.join(_each('dt', [a]) + _each('dd', [b]) for a, b in rows)}</dl>"
        case Code(lines):
            return _code(lines)
        case Callout(tone, label, title, statements, advice, code):
            head = f"<h3><span>{_text(label)}</span> {_text(title)}</h3>"
            body = f"<ul>{_each('li', statements)}</ul>{_each('p', [advice])}{_code(code)}"
            return f'<section class="{tone}">{head}{body}</section>'
        case Table():
            return _table(block)
        case Chart():
            return _figure(block.title, _chart(block))
        case Sparklines(title, series):
            top = max((max(values, default=0) for _, values in series), default=0) or 1
            return _figure(title, "".join(_series(name, values, top) for name, values in series))
        case Bars(title, bars):
            top = max((value for _, value, _ in bars), default=0) or 1
            return _figure(title, "".join(_bar(name, n / top, shown) for name, n, shown in bars))


def _table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        classes = ("" if n < table.text_columns else ' class="number"' for n in range(len(cells)))
        pairs = zip(classes, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{_text(cell)}</{tag}>' for kind, cell in pairs)}</tr>"

    rows = row("th", table.columns) + "".join(row("td", cells) for cells in table.rows)
    return f'<div class="scroll"><table>{rows}</table></div>'


def _figure(title: str, content: str) -> str:
    return f"<figure>{_each('figcaption', [title])}{content}</figure>"


def _columns(
    values: Sequence[float], top: float, left: float, height: int, alarming: Iterable[int] = ()
) -> str:
    step, red = (_WIDTH - left) / max(len(values), 1), set(alarming)
    bars = []
    for place, value in enumerate(values):
        if value:
            tall = max(value / top * height, 1.5)
            box = f'x="{left + place * step:.1f}" y="{height - tall:.1f}" width="{step * 0.9:.1f}"'
            tone = "alarming" if place in red else "value"
            bars.append(
                f'<rect class="{tone}" {box} height="{tall:.1f}"><title>{value:,.0f}</title></rect>'
            )
    return "".join(bars) + f'<path class="axis" d="M{left} {height}H{_WIDTH}"/>'


def _chart(chart: Chart) -> str:
    top, height = chart.ceiling or max(chart.values, default=0) or 1, chart.height * 30
    step = (_WIDTH - _AXIS) / max(len(chart.values), 1)
    labels = [
        f'<text x="{_AXIS - 8}" y="{y + 4}" text-anchor="end">{value:,.0f}</text>'
        f'<path class="grid" d="M{_AXIS} {y}H{_WIDTH}"/>'
        for y, value in ((0, top), (height // 2, top / 2), (height, 0))
    ]
    labels += [
        f'<text x="{_AXIS + (place + 0.45) * step:.1f}" y="{height + 20}" text-anchor="middle">'
        f"{_text(label)}</text>"
        for place, label in chart.ticks.items()
    ]
    columns = _columns(chart.values, top, _AXIS, height, chart.alarming)
    box = f"0 -12 {_WIDTH + 20} {height + 40}"
    return f'<svg viewBox="{box}" role="img">{"".join(labels)}{columns}</svg>'


def _series(name: str, values: Sequence[float], top: float) -> str:
    drawing = f'<svg viewBox="0 0 {_WIDTH} 62" role="img">{_columns(values, top, 0, 60)}</svg>'
    return _labelled(name, drawing, f"peak {max(values, default=0):,.0f}")


def _bar(name: str, share: float, shown: str) -> str:
    return _labelled(name, f'<div><div class="bar" style="width:{share:.2%}"></div></div>', shown)


def _labelled(name: str, drawing: str, shown: str) -> str:
    return f'<div class="row">{_each("span", [name])}{drawing}{_each("span", [shown])}</div>'
