"""What the user asked for, and what that means for each key."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cachectl.config import DeclaredFamily
from cachectl.keyspace import globs
from cachectl.keyspace.families import declared_family
from cachectl.keyspace.forecast import Integers
from cachectl.keyspace.kinds import OWN_PREFIX, Role, role_of
from cachectl.keyspace.shapes import MAX_NAME_BYTES, shape_of, squeeze
from cachectl.rejitter import deadlines
from cachectl.rejitter.deadlines import Outcome
from cachectl.rejitter.spread import NARROWEST_MS, Hashes, Spread
from cachectl.servers.throttle import DEFAULT_MAX_LOAD

_MAX_REMEMBERED = 50_000
_FARTHEST_MS = 1 << 50  # Lua holds whole numbers up to 2^53; nothing so late needs spreading


@dataclass(frozen=True)
class Request:
    pattern: str
    spread: Spread
    excepted: Sequence[str] = ()
    include_state: bool = False
    set_missing_s: float | None = None
    missing_only: bool = False
    families: Sequence[DeclaredFamily] = ()
    max_load: float = DEFAULT_MAX_LOAD


class NameFilter(dict[bytes, int]):
    """Judges each key by its own name, which is stricter than judging it by its family."""

    def __init__(self, request: Request) -> None:
        self._request = request
        own = globs.to_text(OWN_PREFIX) + "*"
        # A family that is declared without a kind leaves that to each key's name.
        self._listed: list[Outcome | None] = [
            Outcome.CACHECTL,
            *[Outcome.EXCEPTED] * len(request.excepted),
            *(f.kind and self._for_role(declared_family(f).role) for f in request.families),
        ]
        patterns = [own, *request.excepted, *(family.pattern for family in request.families)]
        self._match_listed = globs.first_match(patterns)

    def _for_role(self, role: Role) -> Outcome:
        if role is Role.OWN:
            return Outcome.CACHECTL
        if role is Role.CACHE or (role.kind == "state" and self._request.include_state):
            return Outcome.CHANGED
        return Outcome.INDEX if role is Role.INDEX else Outcome.STATE

    def __missing__(self, squeezed: bytes) -> int:
        role = role_of(shape_of(squeezed))
        if len(squeezed) > MAX_NAME_BYTES and role is Role.CACHE:
            return self._for_role(role_of(squeezed[-64:]))  # its shape leaves out the end
        return self.setdefault(squeezed, self._for_role(role))

    def outcomes(self, names: list[bytes]) -> list[int]:
        """CHANGED for the keys that may change."""
        if len(self) > _MAX_REMEMBERED:
            self.clear()
        if len(self._listed) == 1:
            return list(map(self.__getitem__, squeeze(names)))
        listed = (
            m and self._listed[(m.lastindex or 1) - 1] for m in map(self._match_listed, names)
        )
        return [
            self[squeezed] if outcome is None else outcome
            for outcome, squeezed in zip(listed, squeeze(names), strict=True)
        ]


def lasting(request: Request, names: list[bytes]) -> list[int]:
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
    request: Request, names: list[bytes], hashes: Hashes, old_ms: Integers, now_ms: int
) -> tuple[Integers, Integers]:
    """Each key's outcome if nothing interferes, and its deadline afterwards."""
    persistent = old_ms == deadlines.NO_TTL
    gets_ttl = persistent & (request.set_missing_s is not None)
    gets_ttl[lasting(request, names)] = False
    base_ms = np.where(gets_ttl, now_ms + int((request.set_missing_s or 0) * 1000), old_ms)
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
