"""The file of keys that are worth warming. docs/formats.md is its specification."""

import datetime
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from cachectl.coldstart.prediction import Prediction
from cachectl.errors import CannotFinish, UsageError
from cachectl.report.saved import read_json
from cachectl.text import escape, unescape

_FORMAT, _VERSION = "cachectl-keys", 1
MOST_SAVED = 50_000
_LONGEST_NAME_BYTES = 1000
_HOW = "Save one with: cachectl cold-start --save FILE"
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


@dataclass(frozen=True)
class SavedKey:
    key: str  # escaped
    family: str = ""
    reads_per_second: _Amount = 0
    load_seconds: _Amount | None = None

    @property
    def name(self) -> bytes:
        return unescape(self.key)


@dataclass(frozen=True)
class KeyFile:
    saved_at: Annotated[datetime.datetime, msgspec.Meta(tz=True)]
    keys: list[SavedKey]  # costliest first


def worth_having(prediction: Prediction) -> list[SavedKey]:
    """By the time for which a key's readers would keep the database busy if it were missing."""
    times_s = [each.time.busy_s for each in prediction.families if each.time]
    ranked = []
    for each in prediction.families:
        if each.traffic.family.role.marked:  # its names can be logins
            continue
        busy_s = each.time.busy_s if each.time else min(times_s, default=1)
        load_s = round(each.time.median_s, 6) if each.time else None
        for name, known in each.keys.items():
            if known.reads and not known.is_absent and len(name) <= _LONGEST_NAME_BYTES:
                rate = known.reads / prediction.traffic.seconds
                saved = SavedKey(escape(name), each.pattern, round(rate, 4), load_s)
                ranked.append((rate * busy_s, saved))
    ranked.sort(key=lambda pair: -pair[0])
    return [saved for _, saved in ranked[:MOST_SAVED]]


def require_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise UsageError(f"--save: {path} is not a plain file")
    if not os.access(path.resolve().parent, os.W_OK):
        raise UsageError(f"--save: cannot write in the folder of {path}")


def write_keys(path: Path, keys: list[SavedKey]) -> None:
    """As a new file, since whoever could open the old one may still have it open."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    head = f'"format": "{_FORMAT}", "version": {_VERSION}, "saved_at": "{now}"'
    rows = ",\n".join(json.dumps(vars(each)) for each in keys)
    target = path.resolve()
    try:
        descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=".cachectl-")
        try:
            with os.fdopen(descriptor, "w", encoding="ascii") as file:
                file.write(f'{{{head}, "keys": [\n{rows}\n]}}\n')
            Path(draft).replace(target)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise CannotFinish(f"--save: cannot write {path}: {error.strerror}") from error


def read_keys(path: Path) -> KeyFile:
    data = read_json(path, "", _HOW, most_bytes=400 << 20)
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise UsageError(f"{path} is not a file of keys", _HOW)
    if data.get("version") != _VERSION:
        raise UsageError(f"{path} has a version that this cachectl does not know", "Upgrade it.")
    try:
        file = msgspec.convert(data, KeyFile)
        return KeyFile(file.saved_at, list({each.name: each for each in file.keys}.values()))
    except (msgspec.ValidationError, UnicodeError) as error:
        why = error if isinstance(error, msgspec.ValidationError) else "a name is not text"
        raise UsageError(f"{path} is damaged: {why}", _HOW) from error
