"""What the user asked for, and what that means for each key."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cachectl.config import DeclaredFamily
from cachectl.keynames import globs
from cachectl.keyspace.forecast import Integers
from cachectl.rejitter import deadlines
from cachectl.rejitter.deadlines import Outcome
from cachectl.rejitter.spread import NARROWEST_MS, Hashes, Spread
from cachectl.servers.throttle import DEFAULT_MAX_LOAD

_FARTHEST_MS = 1 << 50  # Lua holds whole numbers up to 2^53; nothing so late needs spreading


@dataclass(frozen=True)
class RejitterRequest:
    pattern: str
    spread: Spread
    excepted: Sequence[str] = ()
    include_state: bool = False
    include_unknown: bool = False
    set_missing_s: float | None = None
    missing_only: bool = False
    families: Sequence[DeclaredFamily] = ()
    max_load: float = DEFAULT_MAX_LOAD


@dataclass(frozen=True, eq=False)
class Keys:
    names: list[bytes]
    old_ms: Integers  # as `Deadlines.read` gives them
    inner_ms: Integers | None = None  # the expiries in their values, if those were read

    def ends_ms(self, deadlines_ms: Integers) -> Integers:
        """When readers would begin to miss, with these deadlines."""
        return deadlines_ms if self.inner_ms is None else np.minimum(deadlines_ms, self.inner_ms)


def lasting(request: RejitterRequest, names: list[bytes]) -> list[int]:
    """The places of the keys that the config says need no TTL."""
    families = request.families
    if request.set_missing_s is None or not any(family.no_ttl_reason for family in families):
        return []
    matches = map(globs.first_match([family.pattern for family in families]), names)
    return [
        place
        for place, match in enumerate(matches)
        if match and families[(match.lastindex or 1) - 1].no_ttl_reason
    ]


def decide(
    request: RejitterRequest, keys: Keys, hashes: Hashes, now_ms: int
) -> tuple[Integers, Integers]:
    """Each key's outcome if nothing interferes, and its deadline afterwards."""
    names, old_ms, ends_ms = keys.names, keys.old_ms, keys.ends_ms(keys.old_ms)
    persistent = old_ms == deadlines.NO_TTL
    gets_ttl = persistent & (request.set_missing_s is not None)
    gets_ttl[lasting(request, names)] = False
    base_ms = np.where(gets_ttl, now_ms + int((request.set_missing_s or 0) * 1000), ends_ms)
    base_ms = np.clip(base_ms, now_ms, _FARTHEST_MS)
    new_ms = request.spread.targets(hashes, base_ms, now_ms)
    ttl_ms = base_ms - now_ms
    cramped = request.spread.window_ms(ttl_ms)[1] < NARROWEST_MS
    cases = {
        Outcome.VANISHED: old_ms == deadlines.GONE,
        Outcome.DENIED: old_ms == deadlines.DENIED,
        Outcome.MOVED: old_ms == deadlines.MOVED,
        Outcome.CHANGED: gets_ttl,
        Outcome.NO_TTL: persistent | (old_ms >= _FARTHEST_MS),
        Outcome.HAS_TTL: np.full(len(names), request.missing_only),
        Outcome.EXPIRING: cramped | (ttl_ms < deadlines.LEAST_TTL_MS),
        Outcome.ALREADY_SPREAD: new_ms == old_ms,
    }
    outcomes = np.select(list(cases.values()), list(map(int, cases)), int(Outcome.CHANGED))
    return outcomes, np.where(outcomes == Outcome.CHANGED, new_ms, old_ms)
