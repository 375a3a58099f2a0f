"""What the coordinator and its workers say to each other, over a private socket."""

import asyncio
import pickle
from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachectl.protocol.address import RedisAddress
from cachectl.stampede.scenarios import Strategy
from cachectl.stampede.schedule import Schedule

# Microseconds, from one up to an hour, to three digits.
HISTOGRAM = (1, 3_600_000_000, 3)
WARM_CONNECTIONS = 16  # opened before a run, each by reading a key of its own


@dataclass(frozen=True)
class Job:
    address: RedisAddress
    prefix: str
    strategy: Strategy
    ttl_s: float
    seed: int
    schedule: Schedule
    threads: int  # for an application's blocking cache
    racing: bool
    bloom: tuple[str, str] | None = None  # the filter's name and key prefix


@dataclass(frozen=True)
class CheckSetup:
    """Of the application's cache, on its own server. The answer is the fault, or None."""


@dataclass(frozen=True)
class Warm:
    ids: list[int]
    load_s: float


@dataclass(frozen=True)
class Go:
    """Times here are `time.monotonic`, which all processes of a machine share."""

    start_at: float
    give_up_at: float


@dataclass(frozen=True)
class OriginCall:
    number: int
    id: int


@dataclass(frozen=True)
class OriginAnswer:
    number: int
    version: int | None = None  # None if there is no such row
    timed_out: bool = False
    overtaken: bool = False  # a write has landed since the row was read


@dataclass(frozen=True)
class Failure:
    message: str
    users_fault: bool = False


class Exchange(NamedTuple):
    began_at: float
    ended_at: float
    failed: bool


@dataclass
class Report:
    latency: bytes = b""  # encoded histograms
    lateness: bytes = b""
    begun: int = 0
    finished: int = 0
    stopped: str | None = None  # why
    last_start_at: float = 0.0
    errors: Counter[str] = field(default_factory=Counter)
    statuses: Counter[int] = field(default_factory=Counter)  # of HTTP
    answers: list[Exchange] = field(default_factory=list)  # of HTTP, in an outage
    misses: int = 0
    redis_errors: int = 0
    evicted_at: dict[int, float] = field(default_factory=dict)
    old_reads_at: dict[int, "array[float]"] = field(default_factory=dict)  # when each began, by id


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send(self, message: object) -> None:
        body = pickle.dumps(message)
        if not self._writer.is_closing():
            self._writer.write(len(body).to_bytes(4) + body)

    async def receive(self) -> Any:
        """Raises EOFError or ConnectionError once the other side is gone."""
        length = int.from_bytes(await self._reader.readexactly(4))
        return pickle.loads(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.close()
