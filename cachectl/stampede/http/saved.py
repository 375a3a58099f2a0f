"""A saved report of `stampede-test --http`, as far as the checklist needs it."""

import datetime
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from cachectl.report.saved import read_report
from cachectl.stampede.http.pause import PauseEffect

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


@dataclass(frozen=True)
class SavedRun:
    scenario: str
    requests: _Count
    errors: _Count
    unfinished: _Count
    origin_calls: _Count | None
    fills: _Count | None
    stopped: str | None
    proves_nothing: str | None
    distinct_ids: _Count
    load_seconds: float | None
    shared_misses: _Count
    pause: PauseEffect | None


@dataclass(frozen=True)
class SavedStampede:
    command: Literal["stampede-test"]
    origin: Literal["http"]
    url: str
    finished_at: Annotated[datetime.datetime, msgspec.Meta(tz=True)]
    evicted_keys: _Count
    runs: list[SavedRun]


def read_stampede(path: Path) -> SavedStampede:
    how = "Save one with: cachectl stampede-test --http URL --format json -o FILE"
    what = "a finished run of stampede-test --http"
    return read_report(path, SavedStampede, "--stampede", what, how)
