"""A value comes back with its types, or is refused. An entry of another shape is a miss."""

import collections
import dataclasses
import datetime
import decimal
import enum
import ipaddress
import json
import math
import typing
import uuid
import zoneinfo

import markupsafe
import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachectl.client import CacheUsageError, EncodeError, JsonCodec
from cachectl.client.published import parse_report
from cachectl.client.values.forms import Forms
from cachectl.protocol.entries import FREE, VALUE, Entry
from tests.client.support import Address, Origin, User, never
from tests.support import ROOT

BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")
TWICE = datetime.datetime(2026, 10, 25, 2, 30, tzinfo=BERLIN, fold=1)
Plan = enum.StrEnum("Plan", "FREE PAID")
Size = enum.Enum("Size", {"LARGE": (10, 20), "NONE": None})
FORMS = Forms(JsonCodec())


@dataclasses.dataclass(frozen=True, slots=True)
class Event:
    at: datetime.datetime
    price: float = 0


class Frozen(msgspec.Struct, frozen=True):
    at: datetime.datetime


class Row(typing.NamedTuple):
    id: int
    at: datetime.datetime


class Product(pydantic.BaseModel, frozen=True, extra="forbid"):
    name: str = pydantic.Field(validation_alias="title", serialization_alias="label")
    price: decimal.Decimal = decimal.Decimal("1.10")
    at: datetime.datetime | None = None
    parts: list["Product"] = []

    @pydantic.computed_field
    def upper(self) -> str:
        return self.name.upper()


class Limit(pydantic.BaseModel):
    most: float


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Hidden(pydantic.BaseModel):
    cost: int = pydantic.Field(default=0, exclude=True)


class Doubling(pydantic.BaseModel):
    n: typing.Annotated[int, pydantic.AfterValidator(lambda n: 2 * n)]


class Converting(pydantic.BaseModel):
    at: typing.Annotated[str, pydantic.AfterValidator(lambda text: complex(len(text)))] | None = (
        None
    )
    type: str = "a field that a schema has too"

    @pydantic.field_serializer("at")
    def _as_text(self, at):
        return "x" * int(at.real)


def through(value, type=typing.Any):
    form = FORMS.of_type(type)
    kind, payload, repairs, _ = form.content(value)
    return form.value_of(Entry(kind, FREE, 0, b"", payload, 1, form.stamp, repairs))


def with_extra():
    address = Address("Oslo")
    address.distance = 3
    return address


@pytest.mark.parametrize(
    ("value", "type"),
    [
        (TWICE, datetime.datetime),
        ([Event(TWICE), Event(TWICE.astimezone(datetime.UTC), 0.5)], list[Event]),
        ({"a": Frozen(TWICE), "b": None}, dict[str, Frozen | None]),
        ((Row(1, TWICE),), tuple[Row, ...]),
        ([(1, "a"), (2, ("b",))], typing.Any),
        ((1, 2), list[int]),
        ({7: 0}, dict[int, decimal.Decimal]),
        ({uuid.UUID(int=1)}, set[uuid.UUID]),
        (Plan.PAID, Plan),
        (collections.Counter("aab"), collections.Counter[str]),
        ({TWICE}, set[datetime.datetime]),
        ({"plan": Plan.FREE, Plan.PAID: [Size.LARGE, Size.NONE]}, typing.Any),
        (collections.defaultdict(list, {1: [2]}), dict[int, list[int]]),
        ([Event(TWICE, math.inf), Event(TWICE, -math.inf)], list[Event]),
        ([Doubling(n=1)], list[Doubling]),
        (Converting(at="2026-05-01"), Converting),
        (Limit(most=math.inf), Limit),
        ({None: 1, True: 2, (1, TWICE): 3, 0.5: 4, TWICE.date(): 5}, dict),
        ([markupsafe.Markup("<b>"), ipaddress.ip_interface("10.0.0.1/8")], typing.Any),
        ("not what the annotation says", int),
        (TWICE, datetime.datetime | str),
        (Product(title="a", at=TWICE, parts=[Product(title="b")]), Product | None),
        ([Product(title="a"), Hidden()], list[Product | Hidden]),
    ],
)
def test_these_come_back_the_same(open_cache, value, type):
    cache = open_cache(local_ttl=60)
    for reader, loader in ((cache, lambda: value), (cache, never), (open_cache(), never)):
        found = reader.get_or_load("k", loader, 300, type=type)
        assert (repr(found), found) == (repr(value), value)


def test_a_model_remembers_which_fields_were_set():
    found = through(Product(title="a"), Product)
    assert found.model_dump(exclude_unset=True) == {"name": "a", "upper": "A"}


@pytest.mark.parametrize(
    ("value", "type", "complaint"),
    [
        ({"plan": enum.StrEnum("Local", "FREE").FREE}, typing.Any, "Local would come back as str"),
        ({1: "a", "1": "b"}, typing.Any, "keys"),
        (collections.defaultdict(lambda: 1), dict[str, int], "defaultdict would come back as dict"),
        (Row(1, 2), typing.Any, "Row would come back as list"),
        (with_extra(), Address, "Address.distance would be lost"),
        (Login(password="hunter2"), Login, "Login.password"),
        (Hidden(cost=5), Hidden, "Hidden.cost"),
        (Hidden(), typing.Any, "Hidden would come back as dict"),
        (Address("hunter2"), Plan, "cannot be decoded as its type"),
    ],
)
def test_these_are_refused(value, type, complaint):
    with pytest.raises(EncodeError, match=complaint) as caught:
        through(value, type)
    assert "hunter2" not in str(caught.value)


def test_a_codecs_hooks_cannot_hide_a_secrets_loss(open_sync):
    codec = JsonCodec(lambda m: m.model_dump(mode="json"), lambda cls, d: cls.model_validate(d))
    with pytest.raises(EncodeError):
        open_sync(codec=codec, strict=True).get_or_load(
            "k", lambda: Login(password="x"), 300, type=Login
        )


times = st.datetimes(timezones=st.sampled_from([None, datetime.UTC, BERLIN]))
leaves = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.decimals(), times
) | st.sampled_from([*Plan, b"a", Address("Oslo")])
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(st.text() | st.integers(), inner, max_size=3),
        st.builds(Event, times, inner),
    ),
    max_leaves=6,
)


@given(values, st.sampled_from([float, decimal.Decimal, datetime.datetime, Event, list[float]]))
def test_any_value_is_the_same_or_refused(value, type):
    for each in (type, typing.Any):
        try:
            found = through(value, each)
        except EncodeError:
            continue
        assert repr(found) == repr(value)


hashable = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.text(), st.floats(allow_nan=False), st.binary()),
    *(st.decimals(allow_nan=False), st.uuids(), st.dates(), st.times(), st.timedeltas(), times),
    st.sampled_from([*Plan, *Size]),
)


@given(
    st.recursive(
        hashable | st.floats() | st.decimals() | st.frozensets(hashable, max_size=1),
        lambda inner: st.one_of(
            st.lists(inner),
            st.tuples(inner, inner),
            *(st.dictionaries(key, inner) for key in (st.text(), st.integers(), st.dates())),
        ),
        max_leaves=12,
    )
)
@settings(max_examples=400)
def test_plain_values_are_never_refused(value):
    assert repr(through(value)) == repr(value)


@pytest.mark.parametrize("name", ["os:system", "subprocess:Popen", "antigravity:fly"])
def test_a_repair_imports_nothing_and_calls_no_other_class(name):
    repairs = json.dumps({"class": name}).encode()
    entry = Entry(VALUE, FREE, 0, b"", b'"true"', 1, repairs=repairs)
    with pytest.raises((TypeError, KeyError)):
        FORMS.of_type(typing.Any).value_of(entry)


def user_type(*address_fields):
    address = dataclasses.make_dataclass("Address", address_fields)
    fields = [("id", int), ("name", str), ("addresses", list[address])]
    return dataclasses.make_dataclass("User", fields), address


@pytest.mark.parametrize("local_ttl", [0, 60])
@pytest.mark.parametrize(
    ("fields", "is_hit"),
    [
        ([("city", str)], True),
        ([("city", str), ("zip", str, "")], False),
        ([("city", str | None)], False),
        ([("town", str, "")], False),
    ],
)
def test_another_shape_is_a_miss(open_sync, local_ttl, fields, is_hit):
    cache, (user, address) = open_sync(local_ttl=local_ttl), user_type(*fields)
    cache.get_or_load("k", lambda: User(7, "old", [Address("Oslo")]), 300, type=User | None)
    found = cache.get_or_load("k", lambda: user(7, "new", [address("Oslo")]), 300, type=user)
    assert found.name == ("old" if is_hit else "new")


def test_what_the_first_release_stored_is_a_hit_unless_its_shape_differs(open_sync, admin):
    for key, raw in json.loads((ROOT / "tests/samples/entries.json").read_text()).items():
        admin.set(key, bytes.fromhex(raw), ex=300)
    cache = open_sync()
    get = cache.cached("user:{id}", ttl=300, type=User)(lambda id: never())
    assert (get(7), get(9)) == (User(7, "Ada", [Address("Oslo")]), None)
    assert cache.cached("page:{n}", ttl=300)(lambda n: never())("7")["rows"] == [[1, "é"]]
    user, _ = user_type(("city", str), ("zip", str, ""))
    assert cache.get_or_load("user:7", lambda: user(7, "new", []), 300, type=user).name == "new"
    report = parse_report((ROOT / "tests/samples/client-report.json").read_bytes())
    assert report.stats.total.loads == 3


class MissingError(LookupError):
    def __init__(self, table, *, id):
        super().__init__(f"no row in {table}")
        self.id = id


def test_not_found_is_cached_like_none_and_raised_again(open_cache, admin):
    origin = Origin(MissingError("users", id=9))
    for cache in (open_cache(), open_cache()):
        for _ in range(2):
            with pytest.raises(MissingError, match="no row in users") as caught:
                cache.get_or_load("user:9", origin, 300, not_found=LookupError)
            assert caught.value.id == 9
    assert (origin.loads, cache.stats().total.load_errors) == (1, 0)
    assert admin.ttl("user:9") <= 35
    assert cache.get_or_load("user:9", lambda: "loaded", 300) == "loaded"
    with pytest.raises(ZeroDivisionError):
        cache.get_or_load("other", lambda: 1 / 0, 300, not_found=LookupError)


@pytest.mark.parametrize("bad", [Exception, KeyError(), "KeyError", None])
def test_not_found_takes_narrow_classes(open_sync, bad):
    with pytest.raises(CacheUsageError, match="not_found="):
        open_sync().cached("k", ttl=9, not_found=bad)


@pytest.mark.parametrize(
    ("error", "loads"),
    [
        (MissingError("users", id=uuid.UUID(int=1)), 1),
        (FileNotFoundError(2, "gone", "a.txt"), 1),
        (KeyError((1, "a")), 1),
        (MissingError("users", id=Address("Oslo")), 2),
    ],
)
def test_a_not_found_error_comes_back_whole_or_is_not_cached(open_sync, error, loads):
    cache, origin = open_sync(failure_pause=0), Origin(error)
    for _ in range(2):
        with pytest.raises(type(error)) as caught:
            cache.get_or_load("k", origin, 300, not_found=(LookupError, OSError))
        assert (str(caught.value), vars(caught.value)) == (str(error), vars(error))
    assert origin.loads == loads
