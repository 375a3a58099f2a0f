"""The options that shape a load, and what both kinds of test do with their runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from cachectl.errors import CannotFinish, UsageError
from cachectl.stampede.scenarios import Scenario

if TYPE_CHECKING:
    from cachectl.stampede.result import Run

_MOST_REQUESTS = 3_000_000
_MOST_CALLERS = 20_000


class Load(TypedDict):
    scenarios: tuple[str, ...]
    strategies: tuple[str, ...]
    processes: int
    concurrency: int
    rate: float | None
    duration: float | None
    ttl: float | None
    beta: float | None
    seed: int
    origin_latency: float | None
    origin_pool: int
    origin_timeout: float
    max_origin_calls: int | None
    max_p99: float | None
    hdr: str | None


def check_size(load: Load, scenario: Scenario) -> None:
    if load["processes"] * load["concurrency"] > _MOST_CALLERS:
        raise UsageError(f"--processes times --concurrency can be at most {_MOST_CALLERS:,}")
    if scenario.rate * scenario.duration_s > _MOST_REQUESTS:
        raise UsageError(f"--rate times --duration can be at most {_MOST_REQUESTS:,} requests")


def write_histograms(load: Load, runs: Sequence["Run"]) -> None:
    from cachectl.stampede.document import hdr_log

    try:
        if path := load["hdr"]:
            Path(path).write_text(hdr_log(runs), encoding="ascii")
    except OSError as error:
        raise CannotFinish(f"cannot write {load['hdr']}: {error.strerror}") from error
