"""`top` as JSON data, as a report, and as a screen that keys can change."""

import datetime
from collections.abc import Callable
from dataclasses import asdict, dataclass

from rich.cells import cell_len, set_cell_size

from cachectl.report.model import Block, Document, Heading, Paragraph, Table
from cachectl.report.screen import Line
from cachectl.servers.info import memory_in_use
from cachectl.text import printable
from cachectl.traffic.document import left_out
from cachectl.traffic.top import Row, Slow, Top
from cachectl.units import format_duration, format_number, format_size

_MOST_IN_JSON, _MOST_IN_TEXT = 100, 10
_TITLES = {"families": "Family", "keys": "Key", "clients": "Client", "commands": "Command"}
_COLUMNS = ("Reads/s", "Writes/s", "In/s", "Hit rate")
_LOAD_COLUMNS = ("Load", "At once")
_WIDTHS = (9, 9, 11, 9)
_LOAD_WIDTHS = (8, 10)
_VIEWS = dict(zip("12345", (*_TITLES, "slow"), strict=True))
_ORDERS: dict[str, tuple[str, Callable[[Row], float]]] = {
    "t": ("total", lambda row: row.counts.reads + row.counts.writes),
    "r": ("reads", lambda row: row.counts.reads),
    "w": ("writes", lambda row: row.counts.writes),
    "b": ("bytes", lambda row: row.counts.bytes_in),
    "m": ("misses", lambda row: row.counts.misses),
    "l": ("loads running at once", lambda row: row.loads_in_flight),
}
_KEYS = "q quit  p pause  s sort (or r w b m l t)  1-5 one list  0 all"
_MOST_SLOW_KEPT = 100


def top_data(top: Top) -> dict[str, object]:
    def row_data(row: Row, view: str) -> dict[str, object]:
        counts = asdict(row.counts) | {"hit_rate": row.hit_rate}
        if not row.knows_misses:
            counts["misses"] = None
        if view in ("families", "keys"):
            del counts["calls"]
        return {"name": row.name, **counts, **row.more}

    return {
        "command": "top",
        "method": top.traffic.method,
        "seconds": round(top.traffic.seconds, 3),
        **{
            view: [row_data(r, view) for r in rows[:_MOST_IN_JSON]]
            for view, rows in top.views.items()
        },
        "slow": [asdict(each) for each in top.slow],
        "server": asdict(top.server),
        "notes": _notes(top),
    }


def _notes(top: Top) -> list[str]:
    return [*top.traffic.notes, *(f"Partial: {gap}." for gap in top.traffic.gaps), *top.notes]


def _summary(top: Top) -> list[str]:
    server, families = top.server, top.traffic.families

    def rate(count: int | None, unit: str = "") -> str:
        return "unknown" if count is None else f"{count / server.seconds:,.0f}{unit}/s"

    reads, misses = sum(each.judged for each in families), sum(each.misses for each in families)
    if top.traffic.method == "info":
        misses, reads = top.traffic.server_misses or 0, top.traffic.server_lookups or 0
    mean_s = server.mean_command_seconds
    return [
        *filter(None, [left_out(top.traffic)]),
        f"Memory {memory_in_use(server.used_memory, server.maxmemory)}. "
        f"Evicted {rate(server.evicted_keys)}, expired {rate(server.expired_keys)}.",
        ("Commands unknown" if server.commands is None else rate(server.commands, " commands"))
        + (f" of {format_duration(mean_s)} each" if mean_s else "")
        + f", round trip {format_duration(server.round_trip_seconds)}."
        + (f" Hits {1 - misses / reads:.1%} ({top.traffic.method})." if reads else ""),
    ]


def _cells(row: Row, seconds: float) -> tuple[str, ...]:
    counts, name = row.counts, row.name
    if isinstance(connections := row.more.get("connections"), int) and connections > 1:
        name += f" ({connections:,} connections)"
    if counts.calls and not (counts.reads or counts.writes):
        name += f" ({counts.calls / seconds:,.0f} calls/s)"
    if isinstance(mean_s := row.more.get("mean_seconds"), float):
        name += f", {format_duration(mean_s)} each"
    rates = (count / seconds for count in (counts.reads, counts.writes))
    return (
        name,
        *_load_cells(row),
        *(f"{rate:,.{0 if rate >= 10 or not rate else 1}f}" for rate in rates),
        format_size(counts.bytes_in / seconds),
        "-" if row.hit_rate is None else f"{row.hit_rate:.1%}",
    )


def _load_cells(row: Row) -> tuple[str, ...]:
    if "load_seconds" not in row.more:
        return ()
    if not isinstance(load_s := row.more["load_seconds"], float):
        return "-", "-"
    return format_duration(load_s), format_number(row.loads_in_flight)


def _columns(view: str) -> tuple[str, ...]:
    return _TITLES[view], *(_LOAD_COLUMNS if view == "families" else ()), *_COLUMNS


def _slow_cells(slow: Slow) -> tuple[str, ...]:
    at = datetime.datetime.fromtimestamp(slow.at_s).astimezone()
    return (
        f"{at:%H:%M:%S}",
        format_duration(slow.seconds),
        slow.command,
        slow.family or "-",
        slow.client,
    )


def top_document(top: Top, where: str) -> Document:
    seconds = top.traffic.seconds or top.server.seconds
    blocks: list[Block] = [
        *map(Paragraph, _summary(top)),
        *(Paragraph(note, "quiet") for note in _notes(top)),
    ]
    for view, rows in top.views.items():
        if rows:
            cells = [_cells(row, seconds) for row in rows[:_MOST_IN_TEXT]]
            blocks.append(Table(_columns(view), cells))
    if top.slow:
        columns = ("At", "Took", "Command", "Family", "Client")
        blocks += [Heading("Slow commands"), Table(columns, list(map(_slow_cells, top.slow)), 5)]
    return Document(f"The busiest on {where}, over {format_duration(round(seconds, 1))}", blocks)


@dataclass
class TopScreen:
    where: str
    order: str = "t"
    view: str | None = None
    top: Top | None = None
    slow: tuple[Slow, ...] = ()

    def update(self, top: Top) -> None:
        self.top, self.slow = top, (*top.slow, *self.slow)[:_MOST_SLOW_KEPT]

    def press(self, key: str) -> None:
        orders = list(_ORDERS)
        if key == "s":
            self.order = orders[(orders.index(self.order) + 1) % len(orders)]
        elif key in _ORDERS:
            self.order = key
        elif key.isdigit():
            self.view = _VIEWS.get(key)

    def keys(self) -> str:
        return _KEYS

    def lines(self, width: int, height: int) -> list[Line]:
        title = Line(f"cachectl top, by {_ORDERS[self.order][0]}: {self.where}", "1")
        if self.top is None:
            return [title]
        head = [
            title,
            *map(Line, _summary(self.top)),
            *(Line(n, "2") for n in _notes(self.top)[:1]),
        ]
        lists = {view: self._list(self.top, view, width) for view in _TITLES}
        lists["slow"] = [Line(_fit("Slow commands", width), "7")]
        lists["slow"] += (Line("  ".join(_slow_cells(each))) for each in self.slow)
        shown = [lists[self.view]] if self.view else [each for each in lists.values() if each[1:]]
        # A row for each list in turn, until the screen is full.
        counts, room = [1] * len(shown), height - len(head) - len(shown)
        for row in range(1, height):
            for place, each in enumerate(shown):
                if room > 0 and row < len(each):
                    counts[place], room = counts[place] + 1, room - 1
        return head + [line for each, n in zip(shown, counts, strict=True) for line in each[:n]]

    def _list(self, top: Top, view: str, width: int) -> list[Line]:
        def joined(name: str, *numbers: str) -> str:
            widths = (*_LOAD_WIDTHS, *_WIDTHS)[-len(numbers) :]
            right = "".join(cell.rjust(size) for cell, size in zip(numbers, widths, strict=True))
            return _fit(printable(name), max(width - len(right), 10)) + right

        seconds = top.traffic.seconds or top.server.seconds
        rows = sorted(top.views[view], key=_ORDERS[self.order][1], reverse=True)[:_MOST_IN_JSON]
        head = Line(joined(*_columns(view)), "7")
        return [head, *(Line(joined(*_cells(row, seconds))) for row in rows)]


def _fit(text: str, width: int) -> str:
    """A long name loses its middle, since both ends tell keys apart."""
    if cell_len(text) > width:
        text = f"{text[: width // 2]}…{text[width // 2 + 2 - width :]}"
    return set_cell_size(text, width)
