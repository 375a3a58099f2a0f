"""Reads the values of a few keys of a group."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from cachectl.discover.names import IdSpan, KeyGroup
from cachectl.keynames.templates import text_in
from cachectl.stale.rows import content_of
from cachectl.stale.stored import MOST_BYTES, Stored, ValueReader
from cachectl.values import Opaque, Reading

MOST_KEYS = 40
_FIRST_KEYS = 4  # their sizes tell how many more to read


@dataclass(frozen=True, eq=False)
class Sample:
    name: bytes = field(repr=False)
    place: int  # among its group's cut names
    stored: Stored
    reading: Reading
    content: Any = field(repr=False)  # None if it says that there is no row

    def id_in(self, span: IdSpan) -> str:
        text = span.texts[self.place]
        return text_in(text) if self.stored.entry else text


@dataclass(frozen=True, eq=False)
class Sampled:
    group: KeyGroup
    samples: list[Sample]  # those that could be read
    problems: Counter[str]  # why the others could not
    size_bytes: int

    @property
    def with_content(self) -> list[Sample]:
        return [each for each in self.samples if each.content is not None]


def read_samples(reader: ValueReader, group: KeyGroup) -> Sampled:
    names = group.cut_names
    stored = reader.read(names[:_FIRST_KEYS])
    each_bytes = sum(map(_size_bytes, stored.values())) // _FIRST_KEYS
    if later := names[_FIRST_KEYS : min(MOST_KEYS, MOST_BYTES // max(each_bytes, 1))]:
        stored |= reader.read(later)
    samples, problems = [], Counter[str]()
    for place, name in enumerate(names[:MOST_KEYS]):
        if (each := stored.get(name)) is None:
            continue
        if each.problem:
            problems[each.problem] += 1
            continue
        reading, content = content_of(each)
        if isinstance(content, Opaque):
            problems[
                content.what if content.what.startswith("it ") else f"it is {content.what}"
            ] += 1
        else:
            samples.append(Sample(name, place, each, reading, content))
    return Sampled(group, samples, problems, sum(map(_size_bytes, stored.values())))


def _size_bytes(stored: Stored) -> int:
    if isinstance(stored.value, dict):
        return sum(len(name) + len(value) for name, value in stored.value.items())
    return len(stored.entry.payload if stored.entry else stored.value or b"")
