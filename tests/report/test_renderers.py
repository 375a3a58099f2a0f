import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from cachectl.report import markdown, terminal
from cachectl.report.charts import draw
from cachectl.report.model import Callout, Chart, Code, Document, Facts, Paragraph, Table

HOSTILE = st.text("ab1 \\`*_[]()<>|~&#!:/-.\n\x1b\x9b", min_size=1, max_size=20)


def rendered(renderer, text):
    blocks = [
        Paragraph(f"x{text}x"),
        Facts([("x", text)]),
        Table(["x", "y"], [[text, "1"]]),
        Callout("critical", "x", "x", [f"x{text}"], "x", [text]),
    ]
    stream = io.StringIO()
    renderer.render(Document("x", blocks), stream)
    return stream.getvalue()


@given(HOSTILE)
@pytest.mark.parametrize("renderer", [terminal, markdown])
def test_no_control_character_gets_out(renderer, text):
    assert rendered(renderer, text).replace("\n", "").isprintable()


@given(HOSTILE.filter(str.strip))
def test_text_never_becomes_markdown(text):
    def structure(source):
        tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(source)
        nested = (each for token in tokens for each in [token, *(token.children or [])])
        return [token.type for token in nested if token.type != "text"]

    assert structure(rendered(markdown, text)) == structure(rendered(markdown, "plain"))


def test_a_long_command_is_never_wrapped():
    stream, line = io.StringIO(), "cachectl rejitter " + "--except 'a:*' " * 20 + "x"
    terminal.render(Document("", [Code([line])]), stream)
    assert stream.getvalue() == f"    {line}\n"


def test_a_chart_shows_the_smallest_value():
    rows, below = draw(Chart("t", [0, 1, 500, 1000], {0: "now"}, height=2))
    assert [columns for _, columns in rows] == ["   █", " ▁██"]
    assert below == ["    0 └┬───", "       now"]
