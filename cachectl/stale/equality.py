"""Whether a cached value and a column's are equal, in whatever way the cache spells it.

The answer is None where the spelling cannot be read, so that a doubt is never a difference.
"""

import base64
import contextlib
import datetime
import email.utils
import html
import re
import struct
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from typing import Any
from urllib.parse import unquote_plus
from uuid import UUID

import msgspec

from cachectl.keynames.ids import spell
from cachectl.values import UNREADABLE, Members, Opaque, Text, from_json, read

_TRUTHS = dict.fromkeys(("t", "true", "1"), True) | dict.fromkeys(("f", "false", "0"), False)
_NULLS = ("", "null", "none", "nil")  # for a hash, which has no null
_UTC, _EPOCH = datetime.UTC, datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_ZONE_STEP_S, _FARTHEST_ZONE_S = 900, 14 * 3600
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d")
_DOUBLE_DIGITS = 15
_FARTHEST_EPOCH_S = 6 * 10**10  # about 1,900 years
_JAVA_CLASS = re.compile(r"(?:[a-z]\w*\.){2,}[A-Z][\w$]*")
# The field beside Valid in the nullable types of Go's database/sql, and of its usual libraries.
_GO_NULLABLE = re.compile(r"String|(?:Int|Float)\d\d|Bool|Byte|Time|V|UUID|Decimal")
_GO_ZERO_TIMES = ("0001-01-01T00:00:00Z", datetime.datetime(1, 1, 1, tzinfo=_UTC))
_JAVASCRIPT_DATE = re.compile(r"\w{3} (\w{3} \d\d \d{4} \d\d:\d\d:\d\d) GMT([-+]\d{4})")
_MARKUP = re.compile(r"(?s)\s*<[?!\w].*>\s*")
_ENCODED = re.compile(r"(?=.*[A-Z])(?=.*[a-z])(?:[\w+/-]{16,}|(?:[\w+/]{4})*[\w+/]{2}[\w+/=]=)=*")


class Padded(str):
    """Of a char(n) column."""


class Real(float):
    """Of a column of single precision."""


def unwrapped(cached: Any) -> Any:
    """Without the class names that Java's Jackson adds, or the flag that Go puts beside a value."""
    if isinstance(cached, list) and len(cached) == 2 and _JAVA_CLASS.fullmatch(str(cached[0])):
        return cached[1]
    if isinstance(cached, dict) and "@class" in cached:
        return {name: value for name, value in cached.items() if name != "@class"}
    if isinstance(cached, dict) and len(cached) == 2 and type(cached.get("Valid")) is bool:
        (name,) = cached.keys() - {"Valid"}
        if _GO_NULLABLE.fullmatch(name):
            return cached[name] if cached["Valid"] else None
    return cached


def is_markup(value: Any) -> bool:
    return isinstance(value, str) and bool(_MARKUP.fullmatch(value))


def _as_bytes(text: str | bytes) -> bytes:
    if isinstance(text, bytes):
        return text
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # JSON can spell half a character
        return text.encode(errors="surrogatepass")


def folded(name: str) -> str:
    """The same for created_at, createdAt and Created-At."""
    return name.replace("_", "").replace("-", "").lower()


def all_of(answers: Iterable[bool | None]) -> bool | None:
    found = set(answers)
    return False if False in found else None if None in found else True


def same(cached: Any, stored: Any) -> bool | None:
    answer = _same_as_it_is(cached, stored)
    if answer or not isinstance(cached, str | bytes):
        return answer
    # A field can be serialized or compressed by itself.
    inner = read(_as_bytes(cached))
    if not inner.problem:
        return answer if inner.layers == ("text",) else _same_as_it_is(inner.data, stored)
    # Text can start like a format by chance, as "[draft] Hello" does.
    is_text = isinstance(cached, str) and " ".join(cached.split()).isprintable()
    return answer if is_text or isinstance(stored, bytes) else None


def is_later(cached: Any, stored: Any) -> bool | None:
    """For a time or a whole number that differs. None for anything else."""
    with contextlib.suppress(ValueError, TypeError, ArithmeticError):
        if type(stored) is int:
            return Decimal(cached) > stored
        if isinstance(stored, datetime.datetime):
            column = _in_some_zone(stored)
            moments = map(_in_some_zone, _moments(_spelled(unwrapped(cached), stored)))
            return min(moments, key=lambda each: abs(each - column)) > column
    return None


def _in_some_zone(moment: datetime.datetime) -> datetime.datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=_UTC)


def _same_as_it_is(cached: Any, stored: Any) -> bool | None:
    if type(cached) is type(stored) and cached == stored:
        return True
    cached = unwrapped(cached)
    if isinstance(cached, Opaque):
        return None
    if stored is None:
        return _same_as_null(cached)
    if cached is None:
        return False
    try:
        answer = _same_by_type(_spelled(cached, stored), stored)
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        answer = None
    # A null that a hash holds as text differs from any value, readable or not.
    return False if answer is None and _is_null_as_text(cached) else answer


def _is_null_as_text(cached: Any) -> bool:
    return isinstance(cached, Text) and cached.lower() in _NULLS


def _same_as_null(cached: Any) -> bool | None:
    if cached is None or _is_null_as_text(cached) or cached in _GO_ZERO_TIMES:
        return True
    # A language whose types have no null writes an empty value or 0, and so does one that means it.
    is_empty = not any(cached.values()) if isinstance(cached, dict) else cached in ("", [], 0)
    return None if is_empty else False


def _spelled(cached: Any, stored: Any) -> Any:
    """As JSON would have it, for the formats that have more types."""
    if isinstance(cached, datetime.date | datetime.time) and not isinstance(stored, str):
        return cached.isoformat()
    if isinstance(cached, float):
        return Decimal(repr(cached))
    return str(cached) if isinstance(cached, UUID) else cached


def _same_by_type(cached: Any, stored: Any) -> bool | None:
    match stored:
        case False if cached == "" and isinstance(cached, Text):  # PHP's
            return True
        case bool():
            truth = _TRUTHS.get(str(cached).lower())
            return None if truth is None else truth == stored
        case int() | Decimal() | float():
            return _same_number(cached, stored)
        case str():
            return _same_text(cached, stored)
        case UUID():
            usual = spell("u", [cached])
            return usual.decode() == str(stored) if usual else None
        case datetime.datetime():
            return _same_moment(cached, stored)
        case datetime.date():
            return _same_date(cached, stored)
        case datetime.time():
            moment = datetime.time.fromisoformat(cached)
            first, second = (datetime.datetime.combine(_EPOCH, each) for each in (moment, stored))
            return _same_instant(first, second)
        case datetime.timedelta() if isinstance(cached, datetime.timedelta):
            return cached == stored
        case datetime.timedelta():
            span = msgspec.convert(str(cached), datetime.timedelta, strict=False)
            return span == stored or (False if "P" in str(cached) else None)  # a number has no unit
        case bytes() if isinstance(cached, str | bytes):
            return _as_bytes(cached) == stored or _is_encoding(_as_bytes(cached), stored)
        case dict() | list():
            return _same_structure(cached, stored)
    return True if str(stored) == cached else None


def _same_number(cached: Any, stored: int | Decimal | float) -> bool | None:
    if isinstance(cached, bool):
        return cached == stored
    try:
        number = Decimal(cached)
    except InvalidOperation:
        return None
    if number.is_nan() or stored != stored:
        return number.is_nan() == (stored != stored)
    if isinstance(stored, Real):  # widened, it has digits that Postgres does not print
        return float(number) in (stored, struct.unpack("f", struct.pack("f", stored))[0])
    if isinstance(stored, float):
        return float(number) == stored
    # It may have been through a double, which is no excuse for a whole number.
    rounded = number % 1 and len(number.as_tuple().digits) >= _DOUBLE_DIGITS
    return number == stored or bool(rounded and float(number) == float(stored))


def _same_text(cached: Any, stored: str) -> bool | None:
    if not isinstance(cached, str):  # the column holds JSON or another format, or digits
        parsed = from_json(stored)
        if parsed is UNREADABLE:
            parsed = read(_as_bytes(stored)).data
        return None if isinstance(parsed, Text | Opaque) else same(cached, parsed)
    if cached == stored or (
        isinstance(stored, Padded) and cached.rstrip(" ") == stored.rstrip(" ")
    ):
        return True
    if _TIMESTAMP.match(stored) and _TIMESTAMP.match(cached):
        with contextlib.suppress(ValueError):
            return _same_moment(cached, datetime.datetime.fromisoformat(stored))
    if len(stored) == 36 and spell("u", [cached]) == stored.lower().encode():
        return True
    if _is_encoding(_as_bytes(cached), _as_bytes(stored)):
        return None if cached.isdigit() else True  # 31 is "1" in hex, and also a number
    return None if _may_be_made_from(cached, stored) else False


def _may_be_made_from(cached: str, stored: str) -> bool:
    """Whether it could be the column's text in another dress, as well as an older text."""
    if stored in (html.unescape(cached), unquote_plus(cached)):
        return True
    if is_markup(cached):
        return not is_markup(stored) or stored in html.unescape(cached) or stored in cached
    return bool(_ENCODED.fullmatch(cached)) and not _is_like_a_token(stored, len(cached))


def _is_like_a_token(stored: str, length: int) -> bool:
    return len(stored) == length or bool(_ENCODED.fullmatch(stored))


def _is_encoding(raw: bytes, stored: bytes) -> bool:
    """In base64 or in hex."""
    if not stored:
        return raw == b"\\x"
    encoded = (base64.b64encode(stored), base64.urlsafe_b64encode(stored))
    return (
        raw.replace(b"\n", b"").rstrip(b"=") in (each.rstrip(b"=") for each in encoded)
        or raw.lower().removeprefix(b"\\x") == stored.hex().encode()
    )


def _same_structure(cached: Any, stored: Any) -> bool | None:
    if cached in ([], {}) and not stored:  # PHP has one empty array for both
        return True
    if isinstance(cached, Members) and isinstance(stored, list):
        return _same_members(cached, stored)
    if type(cached) is not type(stored):
        return None
    if isinstance(stored, list):
        return len(cached) == len(stored) and all_of(map(same, cached, stored))
    if cached.keys() != stored.keys():
        cached, stored = ({folded(k): v for k, v in side.items()} for side in (cached, stored))
    # Serializers leave nulls out.
    return all_of(
        same(cached.get(name), stored.get(name)) for name in cached.keys() | stored.keys()
    )


def _same_members(cached: Members, stored: list[Any]) -> bool | None:
    """By their text. Only whole numbers and strings have one spelling, and so can differ."""
    if set(map(str, cached)) == set(map(str, stored)):
        return True
    return False if set(map(type, [*cached, *stored])) in ({int}, {str}) else None


def _moments(cached: Any) -> list[datetime.datetime]:
    """What it can mean. A number does not say its unit."""
    if isinstance(cached, str) and not re.fullmatch(r"-?[\d.]+", cached):
        if found_date := _JAVASCRIPT_DATE.match(cached):
            return [datetime.datetime.strptime("".join(found_date.groups()), "%b %d %Y %X%z")]
        if "," in cached[:4]:  # as HTTP writes it, and Flask
            return [email.utils.parsedate_to_datetime(cached)]
        return [datetime.datetime.fromisoformat(re.sub(r" ?UTC$", "Z", cached))]
    seconds = (Decimal(cached) / 1000**unit for unit in range(4))
    found = [
        _EPOCH + datetime.timedelta(microseconds=round(each * 10**6))
        for each in seconds
        if abs(each) < _FARTHEST_EPOCH_S
    ]
    if re.fullmatch(r"\d{8}", str(cached)):
        with contextlib.suppress(ValueError):
            found.append(datetime.datetime.fromisoformat(str(cached)))
    return found


def _any_of(answers: Iterable[bool | None]) -> bool | None:
    found = set(answers)
    return True if True in found else False if found == {False} else None


def _same_moment(cached: Any, stored: datetime.datetime) -> bool | None:
    if re.fullmatch(r"\d{4}-\d\d-\d\d", str(cached)):  # the day, in some zone
        days = abs((datetime.date.fromisoformat(cached) - stored.date()).days)
        return days == 0 or (None if days == 1 and stored.tzinfo else False)
    in_minutes = re.match(_TIMESTAMP.pattern + "(?!:)", str(cached))
    return _any_of(
        _same_instant(each, stored, 60 if in_minutes else 1) for each in _moments(cached)
    )


def _same_instant(
    cached: datetime.datetime, stored: datetime.datetime, step_s: float = 1
) -> bool | None:
    """To the cache's precision. Where one side has no zone, a zone's offset is a doubt."""
    if cached.microsecond:
        step_s = 2e-6 if cached.microsecond % 1000 else 0.001
    apart_s = abs((_in_some_zone(cached) - _in_some_zone(stored)).total_seconds())
    if apart_s < step_s:
        return True
    off_s = abs(apart_s - round(apart_s / _ZONE_STEP_S) * _ZONE_STEP_S)
    one_zone = bool(cached.tzinfo) != bool(stored.tzinfo)
    return None if one_zone and apart_s <= _FARTHEST_ZONE_S + 1 and off_s < step_s else False


def _same_date(cached: Any, stored: datetime.date) -> bool | None:
    """JavaScript's dates are midnight in some zone."""
    midnight = datetime.datetime.combine(stored, datetime.time())
    return any(
        each.date() == stored or (each.tzinfo and _same_instant(each, midnight) is None)
        for each in _moments(cached)
    )
