"""All that was learned of one URL. It holds no body."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from cachectl.edge import front
from cachectl.edge.reply import Reply

# "unsteady": it differs from one request to the next, which can hide any other difference.
Effect = Literal["same", "differs", "unsteady", "cut short"]


@dataclass(frozen=True)
class HeaderTrial:
    """The page, asked for with the user's headers."""

    replies: Sequence[Reply]
    effect: Effect
    names: Sequence[str]  # in lower case; if it differs, those that make it


@dataclass(frozen=True)
class Page:
    url: str  # as it is shown
    plain: Sequence[Reply] = field(default=(), repr=False)
    compressed: Reply | None = None  # to a request that allows it
    conditional: Reply | None = None
    changed: bool = False  # whether the body of a full answer to the conditional request was new
    trial: HeaderTrial | None = None
    redirect: str | None = None  # as it is shown
    failure: str | None = None

    @property
    def reply(self) -> Reply:
        """The second, which a cache has had its chance to serve."""
        return self.plain[1]

    @property
    def from_a_cache(self) -> tuple[bool, str] | None:
        said = filter(None, map(front.from_a_cache, self.plain))
        return max(said, key=lambda each: each[0], default=None)

    @property
    def was_hit(self) -> bool:
        return any(map(front.is_hit, self.plain))

    @property
    def not_the_page(self) -> str | None:
        """Why what came back says nothing of how the page itself is cached."""
        if self.redirect:
            return f"it redirects to {self.redirect}, and no redirect is followed"
        return None if 200 <= self.reply.status < 300 else f"it answers {self.reply.status}"
