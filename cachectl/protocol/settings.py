"""Every switch of a cache. Durations are in seconds."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from statistics import NormalDist
from typing import Any, Literal, Self, TypedDict

from cachectl.errors import CacheUsageError, did_you_mean
from cachectl.protocol.entries import LONGEST_LOCK_S
from cachectl.protocol.names import OWN

Duration = float | timedelta

_DAY_S = 86_400
LONGEST_S = 3650 * _DAY_S
# A counter's keys have it inside their hash tag, which a first } would leave empty.
_PREFIX = re.compile(rf"(?!}}|{OWN})[\w.:/{{}}-]{{0,100}}")
_NEVER_ZERO = (
    "lease",
    "load_timeout",
    "redis_timeout",
    "patient_timeout",
    "max_connections",
    "breaker_cooldown",
)
# The grace ends up in the entry header's 32 bits of milliseconds.
_CEILINGS = {"stale_if_error": 30 * _DAY_S, "lease": LONGEST_LOCK_S, "jitter": 1}


def seconds(name: str, value: object, *, zero: bool = False, most: float = LONGEST_S) -> float:
    """`value` as a number, or an error that names the argument."""
    if type(value) is int and 0 < value <= most:  # the usual case, faster
        return value
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise CacheUsageError(f"{name} must be a number, not {value!r}")
    if value < 0 or (value == 0 and not zero):
        raise CacheUsageError(f"{name} must be {'0 or more' if zero else 'above 0'}, not {value}")
    if value > most:
        raise CacheUsageError(f"{name} must be at most {most:,}, not {value}")
    return value


def bell(draw: float) -> float:
    """From uniform in [0, 1] to normal in [0, 1], cut off three deviations from its middle."""
    normal = NormalDist(0.5, 1 / 6)
    tail = normal.cdf(0)
    return min(max(normal.inv_cdf(tail + draw * (1 - 2 * tail)), 0), 1)


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """The keyword arguments of `Cache` and `AsyncCache`. 0 or False turns a protection off."""

    prefix: str = ""
    enabled: bool = True
    strict: bool = False
    compress_over: int = 0
    singleflight: bool = True
    lock: bool = True
    refuse_stale_sets: bool = True
    lease: float = 2.0
    beta: float = 1.0
    background_refresh: bool = False
    jitter: float = 0.15
    jitter_mode: Literal["add", "centre", "gaussian"] = "add"
    not_found_ttl: float = 30.0
    stale_if_error: float = 0.0
    failure_pause: float = 0.0
    load_timeout: float = 30.0
    max_loads: int = 32
    local_ttl: float = 1.0
    local_max_bytes: int = 32 * 1024 * 1024
    bus: bool = True
    tracking: bool = True
    mark_writes: bool = True
    replay_window: float = 300.0
    invalidate_again_after: float = 0.0
    raise_on_failed_invalidation: bool = True
    max_pending_invalidations: int = 100_000
    redis_timeout: float = 0.25
    patient_timeout: float = 60.0
    max_connections: int = 16
    health_check_interval: float = 1.0
    breaker_failures: int = 3
    breaker_cooldown: float = 0.5
    publish_interval: float = 2.0

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type in (bool, int) and type(value) is not field.type:
                wanted = "True or False" if field.type is bool else "a whole number"
                raise CacheUsageError(f"{name} must be {wanted}, not {value!r}")
            if field.type in (float, int):
                most = _CEILINGS.get(name, 2**40 if field.type is int else 365 * _DAY_S)
                number = seconds(name, value, zero=name not in _NEVER_ZERO, most=most)
                object.__setattr__(self, name, number)
        if not (isinstance(self.prefix, str) and _PREFIX.fullmatch(self.prefix)):
            raise CacheUsageError(
                "prefix takes up to 100 letters, digits and _ . : / - { }, as in 'staging:'",
                f"It must not start with }} or {OWN}",
            )
        if self.jitter_mode not in ("add", "centre", "gaussian"):
            raise CacheUsageError(
                f"jitter_mode must be 'gaussian', 'add' or 'centre', not {self.jitter_mode!r}"
            )

    def changed(self, changes: Mapping[str, Any]) -> Self:
        names = [field.name for field in fields(self)]
        for name in changes:
            if name not in names:
                raise CacheUsageError(f"'{name}' is not a cache setting", did_you_mean(name, names))
        return replace(self, **changes)

    def jittered(self, ttl_s: float, draw: float) -> float:
        """The TTL for a `draw` that is uniform in [0, 1)."""
        draw = bell(draw) if self.jitter_mode == "gaussian" else draw
        return ttl_s * (1 + self.jitter * (draw - (0.5 if self.jitter_mode == "centre" else 0)))


class SettingChanges(TypedDict, total=False):
    """The fields of `Settings`, as a type checker sees them among keyword arguments."""

    prefix: str
    enabled: bool
    strict: bool
    compress_over: int
    singleflight: bool
    lock: bool
    refuse_stale_sets: bool
    lease: Duration
    beta: float
    background_refresh: bool
    jitter: float
    jitter_mode: Literal["add", "centre", "gaussian"]
    not_found_ttl: Duration
    stale_if_error: Duration
    failure_pause: Duration
    load_timeout: Duration
    max_loads: int
    local_ttl: Duration
    local_max_bytes: int
    bus: bool
    tracking: bool
    mark_writes: bool
    replay_window: Duration
    invalidate_again_after: Duration
    raise_on_failed_invalidation: bool
    max_pending_invalidations: int
    redis_timeout: Duration
    patient_timeout: Duration
    max_connections: int
    health_check_interval: Duration
    breaker_failures: int
    breaker_cooldown: Duration
    publish_interval: Duration
