"""What a report is made of. Every string is plain text, which each renderer escapes its own way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Tone = Literal["plain", "quiet", "good", "info", "warning", "critical"]


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Facts:
    rows: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Code:
    """Lines to paste, which are never wrapped."""

    lines: Sequence[str]


@dataclass(frozen=True)
class Callout:
    """A finding or a verdict: what is so, what to do about it, and what to paste."""

    tone: Tone
    label: str
    title: str
    statements: Sequence[str]
    advice: str = ""
    code: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    """The first `text_columns` are words; the rest are numbers, aligned to the right."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    whole_columns: int = 0  # these many are never folded to fit


@dataclass(frozen=True)
class Chart:
    """A column for each value. `ticks` label some of them, by place."""

    title: str
    values: Sequence[float]
    ticks: dict[int, str] = field(default_factory=dict)
    ceiling: float | None = None  # lets several charts share a scale
    alarming: frozenset[int] = frozenset()
    height: int = 6


@dataclass(frozen=True)
class Sparklines:
    """Several series over one span of time, on one scale."""

    title: str
    rows: Sequence[tuple[str, Sequence[float]]]


@dataclass(frozen=True)
class Bars:
    """A picture of figures that a table beside it also gives, so only HTML draws it."""

    title: str
    rows: Sequence[tuple[str, float, str]]  # a name, its value, and that value in words


CHART_COLUMNS = 64  # fits 80 columns beside the axis
Block = Heading | Paragraph | Facts | Code | Callout | Table | Chart | Sparklines | Bars


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]
