"""All that was learned of one URL. It holds no body."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from cachectl.edge import front
from cachectl.edge.caches import CACHES, SharedCache
from cachectl.edge.reply import Reply
from cachectl.units import plural

# "unsteady": it differs from one request to the next, which can hide any other difference.
Effect = Literal["same", "differs", "unsteady", "cut short"]
# Any other header may be a login.
_PREFERENCE = re.compile(r"accept(-\w+)?|user-agent|origin|sec-ch-.*|save-data|dpr")


def logins_among(names: Sequence[str]) -> list[str]:
    return [name for name in names if not _PREFERENCE.fullmatch(name)]


@dataclass(frozen=True)
class HeaderTrial:
    """The page, asked for with the user's headers. Their names are in lower case."""

    replies: Sequence[Reply]
    effect: Effect
    names: Sequence[str]  # if it differs, those that make it
    alone: Mapping[str, Reply] = field(default_factory=dict)  # to one header that is enough
    # What a request without them got afterwards:
    page_came_back: bool = False
    cookie_came_back: bool = False
    at_every_url: bool = False  # and not only at the one that nobody visits
    got_304: bool = False  # when it quoted the validator of the user's page

    def by_login(self) -> list[tuple[str, Reply]]:
        """A user may send only one of several logins, so each is judged by itself."""
        pairs = [(name, reply) for name in self.names for reply in self.replies]
        logins = logins_among(self.names)
        return [pair for pair in (*pairs, *self.alone.items()) if pair[0] in logins]


@dataclass(frozen=True)
class Page:
    url: str  # as it is shown
    plain: Sequence[Reply] = field(default=(), repr=False)
    compressed: Reply | None = None  # to a request that allows it
    conditional: Reply | None = None
    changed: bool = False  # whether the body of a full answer to the conditional request was new
    trial: HeaderTrial | None = None
    withheld: str | None = None  # why the user's headers were not sent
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
    def front(self) -> list[SharedCache]:
        return front.shown_by(self.reply)

    @property
    def logins(self) -> list[str]:
        """The headers that were seen to make it a user's own page."""
        trial = self.trial
        if not trial or trial.effect != "differs":
            return []
        refused = trial.replies[-1].status >= 400  # as a login that has expired is
        if refused and not (trial.page_came_back or self.would_leak()):
            return []
        return logins_among(trial.names)

    @property
    def leaked(self) -> bool:
        return bool(self.logins and self.trial and self.trial.page_came_back)

    def would_leak(self) -> list[SharedCache]:
        """The caches that would give a stranger what was sent to a login."""
        if not (trial := self.trial):
            return []
        return [
            cache
            for cache in CACHES
            if any(cache.shares(reply, [login], trial.got_304) for login, reply in trial.by_login())
        ]

    @property
    def varies_by_logins(self) -> list[str]:
        """By its own word, whatever was seen."""
        return [name for name in self.reply.vary if name in ("cookie", "authorization")]

    @property
    def was_hit(self) -> bool:
        return any(map(front.is_hit, self.plain))

    @property
    def not_the_page(self) -> str | None:
        """Why what came back says nothing of how the page itself is cached."""
        if self.redirect:
            return f"it redirects to {self.redirect}, and no redirect is followed"
        return None if 200 <= self.reply.status < 300 else f"it answers {self.reply.status}"


def mostly_unseen(pages: Sequence[Page]) -> str | None:
    """Why finding nothing in these would prove little."""
    unseen = [p for p in pages if p.failure or p.withheld or (p.not_the_page and not p.logins)]
    if len(unseen) <= len(pages) / 2:
        return None
    first = unseen[0]
    why = first.failure or first.not_the_page or "your headers were not sent"
    return f"{len(unseen):,} of {plural(len(pages), 'page')} could not be seen ({first.url}: {why})"
