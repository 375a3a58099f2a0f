"""Turns values into bytes and back."""

import contextlib
import functools
import sys
import typing
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from cachectl.client.values.plain_data import ADDRESSES
from cachectl.client.values.records import is_model, types_in
from cachectl.client.values.unvalidated import decoder_without_validators

Decoder = Callable[[bytes], Any]


class UnknownType(TypeError):
    """Its text holds no part of the value."""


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
        self._encoder = msgspec.json.Encoder(enc_hook=self._builtin)
        self._enc_hook, self._dec_hook = enc_hook, dec_hook

    def encode(self, value: Any) -> bytes:
        return self._encoder.encode(value)

    def decoder(self, type: Any) -> Decoder:
        if self._is_for_pydantic(type):
            validate = sys.modules["pydantic"].TypeAdapter(type).validate_json
            return functools.partial(validate, by_alias=False, by_name=True)
        return msgspec.json.Decoder(type, dec_hook=self._dec_hook or _made_from).decode

    def unvalidated_decoder(self, type: Any) -> Decoder | None:
        return decoder_without_validators(type) if self._is_for_pydantic(type) else None

    def _is_for_pydantic(self, type: Any) -> bool:
        return not self._dec_hook and any(map(is_model, types_in(type)))

    def _builtin(self, value: Any) -> Any:
        if is_model(type(value)) and not self._dec_hook:
            # `model_dump_json` takes twice as long to do the same.
            serializer = value.__pydantic_serializer__
            return msgspec.Raw(serializer.to_json(value, by_alias=False, round_trip=True))
        if self._enc_hook:
            with contextlib.suppress(TypeError, NotImplementedError):
                return self._enc_hook(value)
        if isinstance(value, str):
            return str.__str__(value)  # `str()` may give the same class again
        if isinstance(value, ADDRESSES):
            return str(value)
        raise UnknownType(f"the codec does not know {type(value).__name__}")


def _made_from(hint: Any, data: Any) -> Any:
    cls = typing.get_origin(hint) or hint
    if cls in (Counter, OrderedDict, *ADDRESSES):
        return cls(data)
    if isinstance(data, str) and issubclass(cls, str):
        return str.__new__(cls, data)
    return data  # which msgspec then refuses
