"""Values as Django's own Redis backend stores them."""

import pickle
import re
from collections.abc import Callable
from typing import Any

# How a pickle of protocol 2 or later starts, or else a number.
could_be_a_value = re.compile(rb"\x80|-?[0-9]+\Z").match


class Pickles:
    """An int is its digits, so that the server can add to it."""

    def encode(self, value: Any) -> bytes:
        return b"%d" % value if type(value) is int else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def decoder(self, type: Any) -> Callable[[bytes], Any]:
        return _decode


def _decode(raw: bytes) -> Any:
    is_number = raw[:1] != b"\x80" and raw.lstrip(b"-").isdigit()
    return int(raw) if is_number else pickle.loads(raw)
