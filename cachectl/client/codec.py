"""Turns values into bytes and back."""

import contextlib
import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import msgspec

from cachectl.errors import CacheUsageError, EncodeError

Decoder = Callable[[bytes], Any]

_NO_ANNOTATIONS: dict[str, Any] = {}
_MAX_REMEMBERED = 1024


class Codec(Protocol):
    def encode(self, value: Any) -> bytes: ...

    def decoder(self, type: Any) -> Decoder:
        """Called once a type, with `Any` when none is known. The result raises on bad bytes."""


class JsonCodec:
    """The default. `enc_hook` and `dec_hook` are msgspec's, for types that it does not know."""

    def __init__(
        self,
        enc_hook: Callable[[Any], Any] | None = None,
        dec_hook: Callable[[type, Any], Any] | None = None,
    ) -> None:
        self._encoder = msgspec.json.Encoder(enc_hook=enc_hook)
        self._dec_hook = dec_hook

    def encode(self, value: Any) -> bytes:
        return self._encoder.encode(value)

    def decoder(self, type: Any) -> Decoder:
        return msgspec.json.Decoder(type, dec_hook=self._dec_hook).decode


def return_type(function: Any) -> Any:
    """The return annotation, or `Any`. Raises NameError while it names something undefined."""
    hint = getattr(function, "__annotations__", _NO_ANNOTATIONS).get("return", Any)

    # Only the result: a parameter's annotation may name a type imported for checking alone.
    def holder() -> None: ...

    holder.__annotations__ = {"return": hint}
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    scope = getattr(function, "__globals__", {})
    return typing.get_type_hints(holder, scope, include_extras=True)["return"]


class Values:
    """A codec, with its decoders remembered and its round trip checked."""

    def __init__(self, codec: Codec) -> None:
        if not all(callable(getattr(codec, name, None)) for name in ("encode", "decoder")):
            raise CacheUsageError("a codec needs the methods encode(value) and decoder(type)")
        self.codec = codec
        self.untyped = codec.decoder(Any)
        self._decoders: dict[Any, Decoder] = {}

    def decoder(self, type: Any) -> Decoder:
        try:
            return self._decoders[type]
        except KeyError:
            return self._remember(type, type)

    def decoder_for(self, loader: Any) -> Decoder:
        """Follows the loader's return annotation."""
        while type(loader) is functools.partial:
            loader = loader.func
        hint = getattr(loader, "__annotations__", _NO_ANNOTATIONS).get("return")
        if hint is None:
            return self.untyped
        name = (hint, getattr(loader, "__module__", None))
        try:
            return self._decoders[name]
        except KeyError:
            pass
        try:
            return self._remember(name, return_type(loader))
        except NameError:  # a local class; `encode` objects if the type was needed
            return self._remember(name, Any)

    def decoder_for_batch(self, loader: Any, type: Any) -> Decoder:
        """For `type`, or else for the values of the dict that the loader is annotated to return."""
        if type is None:
            while isinstance(loader, functools.partial):
                loader = loader.func
            try:
                arguments = typing.get_args(return_type(loader))
            except NameError:
                arguments = ()
            type = arguments[1] if len(arguments) == 2 else Any
        return self.decoder(type)

    def _remember(self, name: Any, type: Any) -> Decoder:
        try:
            decoder = self.codec.decoder(type)
        except TypeError as error:
            raise CacheUsageError(f"the codec cannot decode {type}: {error}") from error
        if len(self._decoders) >= _MAX_REMEMBERED:
            self._decoders.clear()
        self._decoders[name] = decoder
        return decoder

    def encode(self, value: Any, decode: Decoder) -> bytes:
        """Refuses a value that a later hit would return as something else."""
        name = type(value).__name__
        try:
            payload = bytes(memoryview(self.codec.encode(value)))
        except Exception as error:
            raise EncodeError(f"the loader's {name} cannot be encoded: {error}") from error
        hint = "Give its exact type, as the loader's return annotation or as type=."
        try:
            decoded = decode(payload)
        except Exception as error:
            raise EncodeError(f"the loader's {name} cannot be decoded: {error}", hint) from error
        if change := _change(value, decoded):
            raise EncodeError(f"the loader's value would not survive caching: {change}", hint)
        return payload


def _change(before: Any, after: Any) -> str | None:
    """How a round trip altered a value. A tuple may return as a list, as everywhere in JSON."""
    with contextlib.suppress(ValueError, TypeError):  # an array has no single answer
        if before == after:
            return None
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(before, list | tuple) and isinstance(after, list | tuple):
        pairs = zip(before, after, strict=False)
    elif isinstance(before, dict) and isinstance(after, dict):
        if before.keys() != after.keys():
            return "a dict's keys would change"
        pairs = ((item, after[key]) for key, item in before.items())
    elif type(before) is type(after):
        names = getattr(before, "__struct_fields__", ())
        if dataclasses.is_dataclass(before):
            names = [field.name for field in dataclasses.fields(before)]
        pairs = ((getattr(before, name, None), getattr(after, name, None)) for name in names)
    else:
        return f"{type(before).__name__} would come back as {type(after).__name__}"
    return next(filter(None, (_change(*pair) for pair in pairs)), None)
