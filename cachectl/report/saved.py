"""Reads JSON that an earlier run saved."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from cachectl.errors import UsageError
from cachectl.units import format_size

T = TypeVar("T")


def read_json(path: Path, lead: str, how: str, most_bytes: int = 50 << 20) -> object:
    """`lead` starts each error, and `how` says how to get such a file."""
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"{lead}cannot read {path}: {error.strerror}") from error
    if len(raw) > most_bytes:
        limit = format_size(most_bytes).replace(".0", "")
        raise UsageError(
            f"{lead}{path} is larger than {limit}, too large for a file of this kind", how
        )
    try:
        return json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{lead}{path} is not JSON: {error}", how) from error


def read_report(path: Path, kind: type[T], option: str, what: str, how: str) -> T:
    data = read_json(path, f"{option}: ", how)
    if isinstance(data, dict) and data.get("schema", 1) != 1:
        raise UsageError(f"{option}: {path} has a newer schema", "Upgrade cachectl.")
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{option}: {path} is not {what}: {error}", how) from error
