"""The scenarios and the strategies. Light, because --help and completion list them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:  # `--help` loads this module
    from cachectl.protocol.settings import SettingChanges


@dataclass(frozen=True)
class Scenario:
    """Its numbers are defaults, small enough for all scenarios to run in half a minute."""

    name: str
    story: str
    strategies: tuple[str, ...]  # those that bear on it
    duration_s: float = 0
    rate: float = 0
    ttl_s: float = 60
    latency_s: float = 0.025


@dataclass(frozen=True)
class Strategy:
    name: str
    settings: "SettingChanges" = field(default_factory=lambda: cast("SettingChanges", {}))
    guarded: bool = False


SCENARIOS = {
    each.name: each
    for each in (
        Scenario(
            "cold",
            "every caller asks at once for a key that is missing",
            ("naive", "singleflight", "lock", "full"),
            latency_s=0.1,
        ),
        Scenario(
            "expiry",
            "a hot key expires again and again",
            ("naive", "lock", "xfetch", "full"),
            duration_s=1.3,
            rate=1000,
            ttl_s=0.4,
        ),
        Scenario(
            "avalanche",
            "a hundred keys that were written together expire",
            ("naive", "jitter", "full"),
            duration_s=1.6,
            rate=1500,
            ttl_s=1.2,
        ),
        Scenario(
            "penetration",
            "half the ids do not exist, and half of those never repeat",
            ("naive", "null-cache", "bloom", "full"),
            duration_s=0.6,
            rate=600,
        ),
        Scenario(
            "race",
            "a write and its eviction land during each key's load",
            ("naive", "full"),
            duration_s=0.6,
            rate=500,
        ),
        Scenario(
            "outage",
            "Redis is dead, then frozen, then back",
            ("naive", "full"),
            duration_s=2.0,
            rate=400,
        ),
    )
}

# Plain cache-aside, with redis-py's timeout, that falls back to the origin when Redis fails.
_NAIVE: "SettingChanges" = {
    "singleflight": False,
    "lock": False,
    "refuse_stale_sets": False,
    "bus": False,
    "beta": 0,
    "jitter": 0,
    "not_found_ttl": 0,
    "local_ttl": 0,
    "failure_pause": 0,
    "max_loads": 0,
    "breaker_failures": 0,
    "health_check_interval": 0,
    "redis_timeout": 5,
}


def _only(*names: str) -> "SettingChanges":
    return cast("SettingChanges", {name: v for name, v in _NAIVE.items() if name not in names})


STRATEGIES = {
    each.name: each
    for each in (
        Strategy("naive", _NAIVE),
        Strategy("singleflight", _only("singleflight")),
        Strategy("lock", _only("singleflight", "lock", "refuse_stale_sets", "bus")),
        Strategy("xfetch", _only("beta")),
        Strategy("jitter", _only("jitter")),
        Strategy("null-cache", _only("not_found_ttl")),
        Strategy("bloom", _NAIVE, guarded=True),
        Strategy("full"),
    )
}
APP = Strategy("app")  # the application's own settings
