"""A codec for whatever Python can pickle, such as an ORM's rows."""

import hmac
import pickle
from typing import Any

from cachectl.client.values.codec import Decoder
from cachectl.errors import CacheUsageError
from cachectl.protocol.entries import SIGNATURE_BYTES, SIGNED


class PickleCodec:
    """Unpickling runs code, so each value is signed, and nothing else is ever unpickled."""

    keeps_types = True  # so its values are not compared with their copies

    def __init__(self, secret: str | bytes) -> None:
        if not secret or not isinstance(secret, str | bytes):
            raise CacheUsageError(
                "PickleCodec needs a secret, as text or bytes",
                "Give every process the same long random one, such as Django's SECRET_KEY.",
            )
        # Derived, so that nothing else which the application signs with it can pass for a value.
        given = secret.encode() if isinstance(secret, str) else secret
        self._key = hmac.digest(given, b"cachectl.client.PickleCodec", "sha256")

    def encode(self, value: Any) -> bytes:
        pickled = pickle.dumps(value, 5)
        return b"".join([SIGNED, hmac.digest(self._key, pickled, "sha256"), pickled])

    def decoder(self, type: Any) -> Decoder:
        return self._decode

    def _decode(self, raw: bytes) -> Any:
        start = len(SIGNED) + SIGNATURE_BYTES
        pickled = memoryview(raw)[start:]
        if not hmac.compare_digest(raw[:start], SIGNED + hmac.digest(self._key, pickled, "sha256")):
            raise ValueError("it was not signed with this secret")
        return pickle.loads(pickled)
