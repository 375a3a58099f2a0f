"""What a family of keys is: its kind, its finer role, and the evidence for them."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

Kind = Literal["cache", "state", "index", "unknown"]
Basis = Literal["config", "framework", "library", "traffic", "type", "ttl", "word", "none"]


class Role(StrEnum):
    CACHE = "cache"
    UNKNOWN = "unknown"
    INDEX = "index"
    STATE = "state"  # a counter, a sequence, or whatever the config file declares
    LOCK = "lock"
    SESSION = "session"
    SESSION_COPY = "session-copy"  # can be loaded again, but must not be extended
    QUEUE = "queue"
    RESULT = "result"
    LIMIT = "limit"
    TOKEN = "token"
    DENYLIST = "denylist"
    OWN = "cachectl"

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self, "state")

    @property
    def marked(self) -> bool:
        """Whether something shows that these keys are not cache."""
        return self.kind in ("state", "index")


_KINDS: dict[Role, Kind] = {Role.CACHE: "cache", Role.UNKNOWN: "unknown", Role.INDEX: "index"}


@dataclass(frozen=True)
class Family:
    pattern: str
    role: Role
    basis: Basis
    evidence: str  # why it has its kind, in words
    certain: bool = True  # not if it rests on a word alone, or on TTLs alone
    declared: bool = False  # the config names the pattern, with or without a kind
    no_ttl_reason: str | None = None
    no_evict_reason: str | None = None

    @property
    def kind(self) -> Kind:
        return self.role.kind

    @property
    def shown_kind(self) -> str:
        return "likely cache" if self.kind == "cache" and not self.droppable else self.kind

    @property
    def may_be_cache(self) -> bool:
        """`conference:sessions:7` holds no login. A lock or a limit is seldom named by chance."""
        by_chance = not self.certain and self.role not in (Role.LOCK, Role.LIMIT)
        return by_chance or not self.role.marked

    @property
    def may_be_loaded(self) -> bool:
        """Whether a miss that is then filled can have been a load from the database."""
        return self.may_be_cache or self.role is Role.SESSION_COPY

    @property
    def droppable(self) -> bool:
        """Whether a fix may give its keys a TTL, delete them or have them evicted."""
        return self.role is Role.CACHE and self.certain
