"""How a caller's results become entries, and which entries may answer for it."""

import contextlib
import functools
import hashlib
import typing
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cachectl.client.values import not_found
from cachectl.client.values.annotations import annotations_of, resolved
from cachectl.client.values.codec import Codec, Decoder, JsonCodec, UnknownType
from cachectl.client.values.plain_data import simplified
from cachectl.client.values.records import field_names, shape_of
from cachectl.client.values.round_trip import Changed, Repairs, repaired, repairs_for
from cachectl.errors import CacheUsageError, EncodeError
from cachectl.protocol.entries import ANY_AUTHOR, ANY_SHAPE, NOT_FOUND, VALUE, Entry
from cachectl.protocol.reasons import Reason

_NO_ANNOTATIONS: dict[str, Any] = {}
_MAX_REMEMBERED = 1024
_UNTYPED = "untyped"  # among the repairs, for a value that its annotation does not describe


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


@dataclass(slots=True)
class Form:
    """Turns one caller's values into entries, and back.

    An entry's stamp says which fields its value has (the shape), and which function made it (the
    author). Both are digests.
    """

    codec: Codec
    decode: Decoder
    decode_untyped: Decoder
    shape: bytes
    author: bytes = ANY_AUTHOR
    not_found: tuple[type[Exception], ...] = ()
    bare: bool = False  # stored with no header or check, for programs that read it so
    stored_author: bytes | None = None  # what 0.2.0 stored for the same call, if that differs
    stamp: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.stamp = self.shape + self.author

    def by(self, author: bytes, not_found: tuple[type[Exception], ...]) -> "Form":
        return Form(self.codec, self.decode, self.decode_untyped, self.shape, author, not_found)

    def content(self, value: Any) -> tuple[bytes, bytes, bytes]:
        """An entry's kind, payload and repairs. Refuses what a hit would return changed.

        The error's text holds no part of the value, since it is logged.
        """
        if value is None and not self.bare:
            return NOT_FOUND, b"", b""
        if type(value) is NoRow:
            return NOT_FOUND, not_found.encode(value.error), b""
        try:
            return VALUE, *self._payload_and_repairs(value, value)
        except EncodeError:
            if isinstance(self.codec, JsonCodec):
                with contextlib.suppress(Exception):
                    return VALUE, *self._payload_and_repairs(value, simplified(value))
            raise

    def _payload_and_repairs(self, value: Any, encodable: Any) -> tuple[bytes, bytes]:
        try:
            payload = bytes(memoryview(self.codec.encode(encodable)))
        except Exception as error:
            why = error if isinstance(error, UnknownType) else type(error).__name__
            problem = f"the loader's {type(value).__name__} cannot be encoded: {why}"
            raise EncodeError(problem) from error
        try:
            repairs = self._repairs(value, payload, self.decode)
        except EncodeError as as_typed:
            if self.shape == ANY_SHAPE:
                raise
            try:
                repairs = {_UNTYPED: True} | self._repairs(value, payload, self.decode_untyped)
            except EncodeError:
                raise as_typed from as_typed.__cause__
        return payload, msgspec.json.encode(repairs) if repairs else b""

    def _repairs(self, value: Any, payload: bytes, decode: Decoder) -> Repairs:
        if self.bare:
            return {}
        try:
            decoded = decode(payload)
        except Exception as error:
            name = type(value).__name__
            raise EncodeError(f"the loader's {name} cannot be decoded as its type") from error
        try:
            return {} if hasattr(self.codec, "keeps_types") else repairs_for(value, decoded)
        except (Changed, RecursionError) as change:
            raise EncodeError(f"the loader's value would not survive caching: {change}") from None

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
            decode = self.decode_untyped if repairs.pop(_UNTYPED, False) else self.decode
            return repaired(decode(entry.payload), repairs)
        value = self.decode(entry.payload)
        if shape != self.shape and shape == ANY_SHAPE:
            # Its writer recorded no shape, so see whether a default has filled a gap.
            untyped = self.decode_untyped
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
        self._untyped = Form(codec, decode, decode, ANY_SHAPE)
        self._known: dict[Any, Form] = {}

    def of_type(self, type: Any) -> Form:
        try:
            return self._known[type]
        except KeyError:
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
        except KeyError:
            pass
        try:
            return self._remember(name, resolved(loader))
        except NameError:  # a local class; `content` objects if the type was needed
            return self._remember(name, Any)

    def of_batch(self, loader: Any, type: Any) -> Form:
        """For `type`, or else for the values of the dict that the loader is annotated to return."""
        if type is None:
            try:
                arguments = typing.get_args(resolved(loader))
            except NameError:
                arguments = ()
            type = arguments[1] if len(arguments) == 2 else Any
        return self.of_type(type)

    def _remember(self, name: Any, type: Any) -> Form:
        try:
            decode = self.codec.decoder(type)
        except NameError:
            raise
        except Exception:  # plain data needs no type, and `content` refuses the rest
            decode = self._untyped.decode
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        shape = ANY_SHAPE if type is Any else digest(shape_of(type), ANY_SHAPE)
        self._known[name] = form = Form(self.codec, decode, self._untyped.decode, shape)
        return form
