"""What a comparison says of one entry, and what an entry is compared with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from cachectl.stale.stored import Stored

Why = Literal["differs", "row-gone", "row-exists"]


@dataclass(frozen=True)
class Judgement:
    """Fresh, unless it is `stale` or `unknown`."""

    stale: Why | None = None
    unknown: str | None = None
    compared: Sequence[str] = ()
    # By field: what is cached, and what should be.
    differences: Mapping[str, tuple[Any, Any]] = field(default_factory=dict, repr=False)
    left_out: Sequence[str] = ()  # fields that both sides have, and that could not be compared
    format: str | None = None
    expires_at_s: float | None = None  # by the value itself


class Truth(Protocol):
    """The source of the keys that a template names."""

    template: str
    changes_by_itself: bool  # a function can put the time in its result; a row cannot

    def judge(self, stored: Mapping[bytes, Stored]) -> dict[bytes, Judgement]: ...
