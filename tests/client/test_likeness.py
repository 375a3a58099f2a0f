"""Comparing a long list by its columns gives what comparing each item would."""

import dataclasses
import datetime
import decimal
import enum
import random
import uuid
import zoneinfo

import msgspec
import pydantic
import pytest

from cachectl.client.values import round_trip
from cachectl.client.values.codec import JsonCodec
from cachectl.client.values.forms import Forms
from cachectl.errors import EncodeError
from cachectl.protocol.entries import FREE, Entry

HOUR = datetime.timedelta(hours=1)
ZONES = [
    *(None, datetime.UTC, datetime.timezone(HOUR), datetime.timezone(HOUR, "CET")),
    *map(zoneinfo.ZoneInfo, ("Europe/Oslo", "Europe/Paris", "UTC")),
]


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


@dataclasses.dataclass
class Event:
    at: datetime.datetime
    cost: float


class Order(pydantic.BaseModel):
    at: datetime.datetime
    lines: set[int] = set()
    note: object = None


class Point(msgspec.Struct):
    at: datetime.datetime
    more: object


def time(rng):
    month, zone = rng.choice([(1, 1), (10, 25)]), rng.choice(ZONES)
    return datetime.datetime(2026, *month, 2, 30, tzinfo=zone, fold=rng.randrange(2))


def leaf(rng):
    return rng.choice(
        [
            *(None, True, 1, 1.0, 0.0, -0.0, float("inf"), float("nan"), "a", "1", b"a"),
            *(decimal.Decimal("1.0"), decimal.Decimal("1.00"), uuid.UUID(int=rng.randrange(9))),
            *(time(rng), time(rng).date(), time(rng).time(), HOUR, *Size, (), [], {}, {1}),
        ]
    )


def plain(rng, depth=0):
    if depth > 2 or rng.random() < 0.4:
        return leaf(rng)
    items = [plain(rng, depth + 1) for _ in range(rng.randrange(4))]
    keys = rng.sample(["a", "b", "c", 1, 2], len(items))
    return rng.choice([items, tuple(items), dict(zip(keys, items, strict=True))])


def order(rng):
    return Order(at=time(rng), **rng.choice([{}, {"lines": {1}}, {"note": leaf(rng)}]))


ROWS = {
    object: plain,
    dict: lambda rng: {"id": rng.randrange(9), "x": leaf(rng), "y": [leaf(rng)] * rng.randrange(3)},
    Event: lambda rng: Event(time(rng), rng.choice([1, 1.0, 0.0, -0.0])),
    Order: order,
    Point: lambda rng: Point(time(rng), leaf(rng)),
}


def stored(form, value):
    try:
        return form.content(value).repairs
    except EncodeError:
        return None


@pytest.mark.parametrize("cls", ROWS, ids=lambda cls: cls.__name__)
def test_columns_give_the_same_repairs_as_items(cls, monkeypatch):
    rng, form, outcomes = random.Random(1), Forms(JsonCodec()).of_type(list[cls]), set()
    for _ in range(250):
        # Mostly alike, so that a rare row has a crowd to hide in.
        seeds = rng.choices([rng.random() for _ in range(4)], [30, 10, 1, 1], k=40)
        rows = [ROWS[cls](random.Random(seed)) for seed in seeds]
        with monkeypatch.context() as patch:
            patch.setattr(round_trip, "labels_of", lambda olds, _: [*range(len(olds))])
            expected = stored(form, rows)
        assert stored(form, rows) == expected, rows
        outcomes.add(expected)
    assert len(outcomes) > 50


@pytest.mark.parametrize("annotation", [object, list[dict[str, float]], list[Event]])
@pytest.mark.parametrize(
    "odd", [1, True, -0.0, 2**70, float("nan"), (1,), {1: 2}, b"a", Size.SMALL, [[{"a": None}]]]
)
def test_a_large_value_of_plain_data_comes_back_exactly(annotation, odd):
    form = Forms(JsonCodec()).of_type(annotation)
    value = [*({"cost": n} for n in range(2000)), {"cost": odd}]
    kind, payload, repairs, copy = form.content(value)
    hit = form.value_of(Entry(kind, FREE, 0, b"", payload, 1, form.stamp, repairs))
    assert repr(hit) == repr(copy) == repr(value)
