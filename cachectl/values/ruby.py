"""What Ruby's and Rails' objects stand for, and the entries of Rails' cache."""

import datetime
import struct
from decimal import Decimal
from typing import Any

from cachectl.values import ruby_marshal
from cachectl.values.compression import decompress
from cachectl.values.parsing import Instance, Layer, to_plain
from cachectl.values.plain import RELATED, Members, Opaque, Record, text_or_bytes

# How each version's entries start.
ENTRY_7_0, ENTRY_7_1 = rb"\0\x04\x08|\x01\x78", rb"\0\x11[\x01-\x04\x81-\x84]"
ENTRIES = (rb"\x04\x08o: ActiveSupport::Cache::Entry", ENTRY_7_0, ENTRY_7_1)
_ENTRY = "Rails entry"
_HEADER_7_1 = struct.Struct("<2xBdi")  # the payload's type, the expiry, the version's length
_HOLDS_AN_OBJECT, _COMPRESSED = 0x01, 0x80
_DAY_ZERO = 1_721_425  # the Julian day before 0001-01-01
_LONGEST_NUMBER = 1000
_OBJECT = Opaque("a Ruby object")


def marshal(raw: bytes) -> Layer:
    """Rails 6.1 writes its entry as an object, and compresses the value inside it."""
    root = ruby_marshal.parse(raw)
    if not (isinstance(root, Instance) and root.name == "ActiveSupport::Cache::Entry"):
        return Layer("Marshal", to_plain(root, _meaning))
    fields = root.fields
    lifetime_s = fields.get("@expires_in")
    expires_at_s = None if lifetime_s is None else float(fields["@created_at"]) + float(lifetime_s)
    value = to_plain(fields["@value"], _meaning)
    return Layer(_ENTRY, value, expires_at_s, _version(fields.get("@version")))


def entry_7_0(raw: bytes) -> Layer:
    """A byte that says if it is compressed, then value, expiry and version, less final nils."""
    members = ruby_marshal.parse(decompress("zlib", raw[1:]).inside if raw[0] else raw[1:])
    if not isinstance(members, list):
        raise ValueError("not an entry")
    value, expires_at_s, version = [*members, None, None, None][:3]
    expires_at_s = None if expires_at_s is None else float(expires_at_s)
    return Layer(_ENTRY, to_plain(value, _meaning), expires_at_s, _version(version))


def entry_7_1(raw: bytes) -> Layer:
    """Rails 8 writes it too."""
    kind, expires_at_s, version_bytes = _HEADER_7_1.unpack_from(raw)
    start = _HEADER_7_1.size + max(version_bytes, 0)
    version, payload = raw[_HEADER_7_1.size : start], raw[start:]
    if version.startswith(ruby_marshal.SIGNATURE):
        name = _version(ruby_marshal.parse(version))
    else:
        name = version.decode(errors="replace") or None
    is_packed = kind == _HOLDS_AN_OBJECT or kind & _COMPRESSED
    inside = payload if is_packed else text_or_bytes(payload)
    return Layer(_ENTRY, inside, expires_at_s if expires_at_s >= 0 else None, name)


def _version(version: Any) -> str | None:
    return version if isinstance(version, str) else None


def date_of(julian_day: int) -> datetime.date:
    return datetime.date.fromordinal(julian_day - _DAY_ZERO)


def big_decimal(dumped: bytes) -> Decimal:
    """As in 18:0.69e1."""
    if len(dumped) > _LONGEST_NUMBER:
        raise ValueError("too long")
    return Decimal(dumped.partition(b":")[2].decode())


def _time(dumped: bytes) -> datetime.datetime:
    """Its fields are in UTC, whatever its zone."""
    day, clock = struct.unpack("<II", dumped[:8])
    date = 1900 + (day >> 14 & 0xFFFF), 1 + (day >> 10 & 0xF), day >> 5 & 0x1F
    time = day & 0x1F, clock >> 26, clock >> 20 & 0x3F, clock & 0xFFFFF
    return datetime.datetime(*date, *time, datetime.UTC)


def _meaning(node: Any) -> Any:
    if not isinstance(node, Instance):
        return node
    fields = node.fields
    match node.name, node.content:
        case "Time", bytes(dumped):
            return _time(dumped)
        case "BigDecimal", bytes(dumped):
            return big_decimal(dumped)
        case "Date", [0, day, *_]:
            return date_of(day)
        case "DateTime", [0, day, seconds, nanoseconds, *_]:
            midnight = datetime.datetime.combine(date_of(day), datetime.time(), datetime.UTC)
            return midnight + datetime.timedelta(0, seconds, nanoseconds // 1000)
        case "ActiveSupport::TimeWithZone", [utc, *_]:
            return utc
        case "ActiveModel::Type::Binary::Data", None:
            return fields["@value"]
        case "OpenStruct", dict(table):
            return Record(table)
        case "Set", None:
            return Members(fields["@hash"])
        case _, [dict(columns), bool(), *associations]:  # a model, since Rails 7.1
            names = (name for loaded in associations for name, _ in loaded if type(name) is str)
            return Record(dict.fromkeys(names, RELATED) | columns)
        case _, None if "@new_record" in fields and "@attributes" in fields:
            related = fields.get("@association_cache") or {}
            return Record(dict.fromkeys(related, RELATED) | _columns(fields["@attributes"]))
        case _, None if "@records" in fields and "@loaded" in fields:  # a relation
            return fields["@records"] if fields["@loaded"] else Opaque("a query that has not run")
        case _, None if fields:
            return Record({name.removeprefix("@"): each for name, each in fields.items()})
    return _OBJECT


def _columns(attribute_set: Instance) -> dict[Any, Any]:
    """The row as the driver gave it, under the attributes that have been made from it since."""
    row, made = attribute_set.fields.get("@values", {}), attribute_set.fields["@attributes"]
    if isinstance(made, Instance):  # a LazyAttributeHash
        _, row, _, _, made = made.content
    if isinstance(row, Instance):  # an IndexedRow
        places = row.fields["@column_indexes"]
        row = {name: row.fields["@row"][place] for name, place in places.items()}
    columns = dict(row)
    for name, attribute in made.items():
        if attribute.name.endswith(("::FromDatabase", "::WithCastValue")):
            columns[name] = attribute.fields["@value_before_type_cast"]
        elif not attribute.name.endswith("::Uninitialized"):
            columns[name] = Opaque("an attribute that was assigned and not saved")
    return columns
