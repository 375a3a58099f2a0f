"""How a caller's results become entries, and which entries may answer for it."""

import contextlib
import functools
import hashlib
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from cachectl.client.values import not_found
from cachectl.client.values.annotations import annotations_of, resolved
from cachectl.client.values.codec import Codec, Decoder, JsonCodec, UnknownType
from cachectl.client.values.plain_data import simplified
from cachectl.client.values.records import field_names, shape_of
from cachectl.client.values.repairs import Repairs, repaired
from cachectl.client.values.round_trip import Changed, is_json_as_it_stands, repairs_of_copy
from cachectl.errors import CacheUsageError, EncodeError
from cachectl.protocol.entries import ANY_AUTHOR, ANY_SHAPE, NOT_FOUND, VALUE, Entry
from cachectl.protocol.reasons import Reason

_NO_ANNOTATIONS: dict[str, Any] = {}
_MAX_REMEMBERED = 1024
_LARGE = 10_000  # bytes, beside whose decoding a note of the way to decode costs a hit nothing
# The other ways to decode. The repairs name one: for a value that its annotation does not describe,
# and for a model that its validators need not see again.
_UNTYPED, _UNVALIDATED = "untyped", "unvalidated"


def digest(text: str, like: bytes) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=len(like)).digest()


class Unfit(Exception):
    """The entry was written for another shape, or is not this caller's to take."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


@dataclass(slots=True)
class NoRow:
    """In place of a value, for a loader that says "not found" by raising."""

    error: Exception


class Content(NamedTuple):
    kind: bytes
    payload: bytes
    repairs: bytes
    copy: Any  # the same as a hit will give


@dataclass(slots=True)
class Form:
    """Turns one caller's values into entries, and back.

    An entry's stamp says which fields its value has (the shape), and which function made it (the
    author). Both are digests.
    """

    codec: Codec
    decode: Decoder
    other_ways: Mapping[str, Decoder]
    shape: bytes
    author: bytes = ANY_AUTHOR
    not_found: tuple[type[Exception], ...] = ()
    bare: bool = False  # stored with no header or check, for programs that read it so
    stored_author: bytes | None = None  # what 0.2.0 stored for the same call, if that differs
    stamp: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.stamp = self.shape + self.author

    def by(self, author: bytes, not_found: tuple[type[Exception], ...]) -> "Form":
        return Form(self.codec, self.decode, self.other_ways, self.shape, author, not_found)

    def content(self, value: Any) -> Content:
        """Refuses what a hit would return changed.

        The error's text holds no part of the value, since it is logged.
        """
        if value is None and not self.bare:
            return Content(NOT_FOUND, b"", b"", None)
        if type(value) is NoRow:
            return Content(NOT_FOUND, not_found.encode(value.error), b"", value)
        try:
            return self._content(value, value)
        except EncodeError:
            if isinstance(self.codec, JsonCodec):
                with contextlib.suppress(Exception):
                    return self._content(value, simplified(value))
            raise

    def _content(self, value: Any, encodable: Any) -> Content:
        try:
            payload = bytes(memoryview(self.codec.encode(encodable)))
        except Exception as error:
            why = error if isinstance(error, UnknownType) else type(error).__name__
            problem = f"the loader's {type(value).__name__} cannot be encoded: {why}"
            raise EncodeError(problem) from error
        if len(payload) > _LARGE and type(self.codec) is JsonCodec and is_json_as_it_stands(value):
            way = b"" if self.shape == ANY_SHAPE else msgspec.json.encode({_UNTYPED: True})
            return Content(VALUE, payload, way, value)
        if content := self._another_way(_UNVALIDATED, value, payload):
            return content
        try:
            return self._checked(value, payload, self.decode, {})
        except EncodeError:
            if self.shape != ANY_SHAPE and (content := self._another_way(_UNTYPED, value, payload)):
                return content
            raise

    def _another_way(self, way: str, value: Any, payload: bytes) -> Content | None:
        if way in self.other_ways:
            with contextlib.suppress(EncodeError):
                return self._checked(value, payload, self.other_ways[way], {way: True})
        return None

    def _checked(self, value: Any, payload: bytes, decode: Decoder, way: Repairs) -> Content:
        try:
            copy = decode(payload)
        except Exception as error:
            name = type(value).__name__
            raise EncodeError(f"the loader's {name} cannot be decoded as its type") from error
        is_same = self.bare or hasattr(self.codec, "keeps_types")
        try:
            repairs = {} if is_same else repairs_of_copy(value, copy)
            listed = msgspec.json.encode(way | repairs) if way or repairs else b""
            return Content(VALUE, payload, listed, repaired(copy, repairs))
        except Exception as error:  # also from the value's own methods
            why = error if isinstance(error, Changed) else type(error).__name__
            raise EncodeError(f"the loader's value would not survive caching: {why}") from None

    def accepts(self, entry: Entry) -> bool:
        """Whether its stamp lets a reader of this form take it."""
        shape = entry.stamp[: len(self.shape)]
        if not self._accepts_author(entry):
            return False
        return entry.kind == NOT_FOUND or shape == self.shape or ANY_SHAPE in (shape, self.shape)

    def _accepts_author(self, entry: Entry) -> bool:
        author = entry.stamp[len(self.shape) :]
        return self.author == ANY_AUTHOR or author in (self.author, self.stored_author, ANY_AUTHOR)

    def value_of(self, entry: Entry) -> Any:
        """Raises `Unfit`, or whatever the codec does."""
        shape = self.shape
        if entry.stamp != self.stamp:
            if not self.accepts(entry):
                is_own = self._accepts_author(entry)
                raise Unfit(Reason.OTHER_SHAPE if is_own else Reason.OTHER_FUNCTION)
            shape = entry.stamp[: len(shape)]
        if entry.kind == NOT_FOUND:
            return NoRow(not_found.decode(entry.payload, self.not_found)) if entry.payload else None
        # Repairs have no signature, and a codec that keeps types never asks for any.
        if entry.repairs and shape == self.shape and not hasattr(self.codec, "keeps_types"):
            repairs = msgspec.json.decode(entry.repairs)
            decode = self.decode
            for way in (_UNTYPED, _UNVALIDATED):
                if repairs.pop(way, False):
                    decode = self.other_ways[way]
            return repaired(decode(entry.payload), repairs)
        value = self.decode(entry.payload)
        if shape != self.shape and shape == ANY_SHAPE:
            # Its writer recorded no shape, so see whether a default has filled a gap.
            untyped = self.other_ways[_UNTYPED]
            _set_defaults(value)
            if _outline(untyped(entry.payload)) != _outline(untyped(self.codec.encode(value))):
                raise Unfit(Reason.OTHER_SHAPE)
        return value

    def turned_away(self) -> bytes:
        """The payload for an id that a filter lacks."""
        return not_found.encode_bare(self.not_found[0]) if self.not_found else b""


def _set_defaults(value: Any) -> None:
    """msgspec leaves a dataclass's defaults on its class, and then does not encode them."""
    if isinstance(value, dict | list | tuple):
        inner = [*(value.values() if isinstance(value, dict) else value)]
    else:
        fields = {name: getattr(value, name) for name in field_names(value.__class__) or ()}
        getattr(value, "__dict__", {}).update(fields)
        inner = [*fields.values()]
    for each in inner:
        _set_defaults(each)


def _outline(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _outline(value) for key, value in data.items()}
    return [*map(_outline, data)] if isinstance(data, list) else None


class Forms:
    """A codec's form for each type."""

    def __init__(self, codec: Codec) -> None:
        if not all(callable(getattr(codec, name, None)) for name in ("encode", "decoder")):
            raise CacheUsageError("a codec needs the methods encode(value) and decoder(type)")
        self.codec = codec
        decode = codec.decoder(Any)
        self._untyped = Form(codec, decode, {_UNTYPED: decode}, ANY_SHAPE)
        self._known: dict[Any, Form] = {}

    def of_type(self, type: Any) -> Form:
        try:
            return self._known[type]
        except (KeyError, TypeError):
            return self._remember(type, type)

    def of_call(self, loader: Any, type: Any, declared: not_found.NotFound) -> Form:
        """For `type`, or else for the loader's return annotation."""
        if declared != ():
            return self.of_call(loader, type, ()).by(
                ANY_AUTHOR, not_found.checked_not_found(declared)
            )
        if type is not None:
            return self.of_type(type)
        while loader.__class__ is functools.partial:
            loader = loader.func
        try:
            hint = getattr(loader, "__annotations__", _NO_ANNOTATIONS).get("return")
        except NameError:
            hint = annotations_of(loader).get("return")
        if hint is None:
            return self._untyped
        name = (hint, getattr(loader, "__module__", None))
        try:
            return self._known[name]
        except (KeyError, TypeError):
            return self._remember(name, resolved(loader))

    def of_batch(self, loader: Any, type: Any) -> Form:
        """For `type`, or else for the values of the dict that the loader is annotated to return."""
        if type is None:
            arguments = typing.get_args(resolved(loader))
            type = arguments[1] if len(arguments) == 2 else Any
        return self.of_type(type)

    def _remember(self, name: Any, type: Any) -> Form:
        """Plain data needs no type. So one that cannot be used is none, and `content` objects."""
        codec, shape, decode = self.codec, ANY_SHAPE, self._untyped.decode
        ways = {_UNTYPED: decode}
        if type is not Any:
            with contextlib.suppress(Exception):
                shape = digest(shape_of(type), ANY_SHAPE)
            with contextlib.suppress(Exception):
                decode = codec.decoder(type)
                if isinstance(codec, JsonCodec) and (quick := codec.unvalidated_decoder(type)):
                    ways[_UNVALIDATED] = quick
        form = Form(codec, decode, ways, shape)
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        with contextlib.suppress(TypeError):  # an annotation such as [int] has no hash
            self._known[name] = form
        return form
