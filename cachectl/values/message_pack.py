"""MessagePack, and the types that Rails adds to it."""

import datetime
from collections.abc import Callable
from typing import Any

import msgspec

from cachectl.units import format_size
from cachectl.values import ruby
from cachectl.values.parsing import DAMAGE, Budget, Layer, OverLimit, as_key, to_plain
from cachectl.values.plain import RELATED, Members, Opaque, Record

_NAME = "MessagePack"
_MOST_BYTES = 2 << 20  # each can be an item, and the parser makes them all before they are counted
_PARTS = msgspec.msgpack.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw])
_DEEPEST_FIELD = 2  # of a row in a list
RAILS_SIGNATURE = b"\xcc\x80"
_EXTENSION = Opaque("an extension of MessagePack")
_SYMBOL, _BIG_DECIMAL, _DATE, _TIME, _ZONED_TIME = 0, 2, 6, 7, 8
_SET, _INDIFFERENT_HASH, _SAFE_TEXT, _BINARY, _MODEL = 12, 17, 18, 119, 120
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def standard(raw: bytes) -> Layer:
    return Layer(_NAME, to_plain(_decode(raw, lambda *_: _EXTENSION), _with_text_keys))


def of_rails(raw: bytes) -> Layer:
    budget = Budget()

    def extension(code: int, data: memoryview) -> Any:
        with budget:
            try:
                return _of_rails(code, bytes(data), lambda inner: _decode(inner, extension))
            except DAMAGE:
                return _EXTENSION

    return Layer(_NAME, to_plain(_decode(raw[len(RAILS_SIGNATURE) :], extension), _with_text_keys))


def _decode(raw: bytes, extension: Callable[[int, memoryview], Any]) -> Any:
    if len(raw) > _MOST_BYTES:
        raise OverLimit(f"is over {format_size(_MOST_BYTES)}")
    try:
        return _what_can_be_read(raw, extension, _DEEPEST_FIELD)
    except msgspec.DecodeError as error:
        raise ValueError("damaged") from error


def _what_can_be_read(
    raw: bytes | msgspec.Raw, extension: Callable[[int, memoryview], Any], depth: int
) -> Any:
    """PHP and Lua write bytes as text, for which the parser would give up the whole value."""
    try:
        return msgspec.msgpack.decode(raw, ext_hook=extension)
    except (msgspec.DecodeError, *DAMAGE):
        if not depth:
            raise
    parts = _PARTS.decode(raw)
    Budget().spend(len(parts))

    def part(each: msgspec.Raw) -> Any:
        try:
            return _what_can_be_read(each, extension, depth - 1)
        except (msgspec.DecodeError, *DAMAGE):
            return Opaque("a part of MessagePack that is damaged or unusual")

    if isinstance(parts, list):
        return list(map(part, parts))
    return {name: part(each) for name, each in parts.items()}


def _with_text_keys(pairs: dict[Any, Any]) -> dict[Any, Any]:
    return type(pairs)({as_key(key): each for key, each in pairs.items()})


def _of_rails(code: int, data: bytes, decode: Callable[[bytes], Any]) -> Any:
    if code == _SYMBOL:
        return data.decode()
    if code == _BIG_DECIMAL:
        return ruby.big_decimal(data)
    if code == _BINARY:
        return data
    if code == _DATE:
        return ruby.date_of(decode(data))
    if code in (_TIME, _ZONED_TIME):
        # Three or four values in a row, which an array's header makes into one.
        seconds, nanoseconds, *_ = decode((b"\x93" if code == _TIME else b"\x94") + data)
        return _EPOCH + datetime.timedelta(0, seconds, nanoseconds // 1000)
    if code == _SET:
        return Members(decode(data))
    if code in (_INDIFFERENT_HASH, _SAFE_TEXT):
        return decode(data)
    if code == _MODEL:
        _, place, models = decode(data)
        _, columns, _, *associations = models[place]
        return Record(dict.fromkeys(associations[::2], RELATED) | columns)
    return _EXTENSION
