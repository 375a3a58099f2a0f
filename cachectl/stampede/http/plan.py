"""What will be asked of a service, and when."""

import random
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from cachectl.errors import UsageError
from cachectl.servers.http import HttpOptions
from cachectl.stampede.scenarios import SCENARIOS, Scenario
from cachectl.stampede.schedule import FIRST_ABSENT, Schedule, schedules

FIELD = "{id}"
_NAMES = ("cold", "expiry", "penetration", "outage")
_RATE = 100  # gentle, since nothing is known of the service
_EXPIRY_S, _PENETRATION_S = 10, 3
PAUSE_S, AFTER_PAUSE_S, BEFORE_PAUSE_S = 3, 2, 1.5
_JITTER = 1.2  # room for a TTL that the service lengthens


@dataclass(frozen=True)
class HttpService:
    template: str = field(repr=False)  # a URL, which may hold FIELD
    options: HttpOptions
    present_id: str = "1"
    ok_statuses: tuple[int, ...] = ()

    def check(self) -> None:
        self.options.check(self.url(1))
        if FIELD in self.template.partition("://")[2].partition("/")[0].partition("?")[0]:
            raise UsageError(f"{FIELD} can be in the URL's path or query, not in its host")

    def url(self, id_: int) -> str:
        text = quote(self.present_id, safe="", errors="replace")
        if id_ >= FIRST_ABSENT:
            text = str(uuid.UUID(int=id_, version=4) if self._has_uuids else id_)
        return self.template.replace(FIELD, text)

    @property
    def _has_uuids(self) -> bool:
        return len(self.present_id) == 36 and self.present_id.count("-") == 4


def scenarios_for(
    service: HttpService,
    names: Sequence[str],
    rate: float | None,
    duration_s: float | None,
    ttl_s: float | None,
    pause_s: float,
) -> list[Scenario]:
    """By default, those that the options make possible. An outage runs only if it is named."""
    if other := next((name for name in names if name not in _NAMES), None):
        raise UsageError(f"--http has no scenario {other}", f"The choices are {', '.join(_NAMES)}.")
    if "penetration" in names and FIELD not in service.template:
        raise UsageError(f"penetration needs {FIELD} in the URL, for the ids that do not exist")
    possible = {"cold": True, "expiry": bool(ttl_s), "penetration": FIELD in service.template}
    rate = rate or _RATE
    known = {
        "cold": replace(SCENARIOS["cold"], story="every caller asks at once"),
        "expiry": replace(
            SCENARIOS["expiry"],
            story="a steady rate, while the page expires",
            rate=rate,
            duration_s=duration_s or (ttl_s * _JITTER + 1 if ttl_s else _EXPIRY_S),
            ttl_s=ttl_s or 0,
        ),
        "penetration": replace(
            SCENARIOS["penetration"],
            story="no id exists, and half of them never repeat",
            rate=rate,
            duration_s=duration_s or _PENETRATION_S,
        ),
        "outage": replace(
            SCENARIOS["outage"],
            story="Redis is frozen, then back",
            rate=rate,
            duration_s=pause_s + AFTER_PAUSE_S,
        ),
    }
    return [known[name] for name in _NAMES if (name in names if names else possible.get(name))]


def schedules_for(scenario: Scenario, processes: int, callers: int, seed: int) -> list[Schedule]:
    # An id of an earlier run may still be cached as absent.
    first_new = random.SystemRandom().randrange(100, 100_000_000)
    return schedules(scenario, processes, callers, seed, absent_share=1, first_new=first_new)
