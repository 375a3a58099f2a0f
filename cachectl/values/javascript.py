"""JSON, and the envelope of Keyv, which cache-manager and NestJS store through."""

import base64
from decimal import Decimal
from typing import Any

from cachectl.values.parsing import Budget, Layer
from cachectl.values.plain import UNREADABLE, from_json

KEYV_ENTRY = rb'\{\s*"(?:value|expires)"'  # how one starts
_LIKELY_MS = 10**12, 10**14  # from 2001, so that another program's seconds are not taken for it
_BUFFER = ":base64:"


def json_or_keyv(raw: bytes) -> Layer:
    Budget().spend(raw.count(b","))  # before the parser has made that many objects
    if (data := from_json(raw)) is UNREADABLE:
        raise ValueError("damaged")
    if not (isinstance(data, dict) and "value" in data):
        return Layer("JSON", data)
    match data:
        case {"value": value, "expires": int() | Decimal() as ms, **rest} if not rest:
            if _LIKELY_MS[0] < ms < _LIKELY_MS[1]:
                return Layer("Keyv entry", _revived(value, Budget()), float(ms) / 1000)
        case {"value": value, "expires": None, **rest} if not rest:
            return Layer("Keyv entry", _revived(value, Budget()))
        case {"value": value, **rest} if not rest:  # Keyv's with no TTL, or anyone's
            return Layer("JSON", {"value": _revived(value, Budget())})
    return Layer("JSON", data)


def _revived(value: Any, budget: Budget) -> Any:
    """Keyv marks a buffer with a colon, and doubles the colon that starts any other string."""
    with budget:
        if isinstance(value, str):
            if value.startswith(_BUFFER):
                return base64.b64decode(value[len(_BUFFER) :])
            return value[1:] if value.startswith("::") else value
        if isinstance(value, list):
            return [_revived(each, budget) for each in value]
        if not isinstance(value, dict):
            return value
        if value.get("0") == 0x78 and list(value) == list(map(str, range(len(value)))):
            return bytes(value.values())  # zlib, as @keyv/compress-gzip writes it
        return {name: _revived(each, budget) for name, each in value.items()}
