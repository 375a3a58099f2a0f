"""Turns values into bytes and back."""

import functools
import sys
import typing
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from cachectl.client.values.records import is_model, types_in

Decoder = Callable[[bytes], Any]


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
        if not self._dec_hook and any(map(is_model, types_in(type))):
            validate = sys.modules["pydantic"].TypeAdapter(type).validate_json
            return functools.partial(validate, by_alias=False, by_name=True)
        return msgspec.json.Decoder(type, dec_hook=self._dec_hook or _mapping).decode

    def _builtin(self, value: Any) -> Any:
        if is_model(type(value)) and not self._dec_hook:
            return msgspec.Raw(value.model_dump_json(by_alias=False, round_trip=True))
        if self._enc_hook is None:
            raise TypeError(f"the codec does not know {type(value).__name__}")
        return self._enc_hook(value)


def _mapping(hint: Any, data: Any) -> Any:
    cls = typing.get_origin(hint) or hint
    return cls(data) if cls in (Counter, OrderedDict) else data  # which msgspec then refuses
