"""Who asks for which id, and when. It is fixed beforehand, so a slow cache cannot slow it down."""

import random
from array import array
from dataclasses import dataclass, field

from cachectl.stampede.scenarios import Scenario

FIRST_ABSENT = 2_000_000_000  # ids from here on have no row, and still fit Postgres's integer
REPEATED_ABSENT = 10
_KEYS = {"expiry": 1, "avalanche": 100, "penetration": 20, "race": 50, "outage": 10}


@dataclass(frozen=True)
class Schedule:
    """One process's requests."""

    starts_s: "array[float]" = field(default_factory=lambda: array("d"))
    ids: "array[int]" = field(default_factory=lambda: array("q"))


def present_ids(scenario: Scenario) -> list[int]:
    return list(range(1, _KEYS.get(scenario.name, 1) + 1))


def warm_ids(scenario: Scenario) -> list[int]:
    """Those that are cached when the run begins."""
    return [] if scenario.name in ("cold", "race") else present_ids(scenario)


def schedules(
    scenario: Scenario,
    processes: int,
    callers: int,
    seed: int,
    absent_share: float = 0.5,
    first_new: int = 100,
) -> list[Schedule]:
    shares = [Schedule() for _ in range(processes)]
    if scenario.name == "cold":
        for share in shares:
            share.starts_s.extend([0] * callers)
            share.ids.extend([1] * callers)
        return shares
    rng, keys = random.Random(f"{seed} {scenario.name}"), _KEYS[scenario.name]
    at_s, count = 0.0, 0
    while (at_s := at_s + rng.expovariate(scenario.rate)) < scenario.duration_s:
        id_, draw = rng.randint(1, keys), rng.random()
        if scenario.name == "penetration" and draw < absent_share:
            repeats = draw < absent_share / 2
            id_ = FIRST_ABSENT + (rng.randrange(REPEATED_ABSENT) if repeats else first_new + count)
        share, count = shares[count % processes], count + 1
        share.starts_s.append(at_s)
        share.ids.append(id_)
    return shares
