"""What state the filters are in, from their headers alone."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from cachectl.bloom.store import FilterStore, indexed_names
from cachectl.errors import UsageError
from cachectl.protocol.filters.layout import NO_CAPTURE, PREFIX, Filter, FilterKeys, Unusable
from cachectl.servers.info import Info, total
from cachectl.servers.policies import Reach, reach_of
from cachectl.servers.scan import scan, why_no_scan
from cachectl.servers.throttle import Throttle
from cachectl.servers.topology import Deployment

Keeper = Literal["follower", "application", "nobody"]

_DECLARATION_LASTS_MS = 86_400_000
_LIVE_KEY = re.compile(re.escape(PREFIX) + r"\{([^{}]+)\}")


@dataclass(frozen=True)
class FilterHealth:
    name: str
    key: str
    state: Literal["ready", "invalidated"] | Unusable
    building: bool
    evictable: bool | None  # the server's policy may evict it. None if it does not say
    now_ms: int
    filter: Filter | None  # None unless it is ready or invalidated

    @property
    def fill(self) -> float:
        """Entries against capacity. Over 1, it lets more through than it was built to."""
        return self.filter.entries / self.filter.capacity if self.filter else 0

    @property
    def present_error_rate(self) -> float:
        live = self.filter
        return live.shape.error_rate_at(live.entries) if live and not live.spoiled else 1

    @property
    def followed(self) -> bool:
        """Whether it was built under a follower's triggers, running or not."""
        return self.filter is not None and self.filter.capture != NO_CAPTURE

    @property
    def lease_left_s(self) -> float:
        return max(self.filter.lease_until_ms - self.now_ms, 0) / 1000 if self.filter else 0

    @property
    def lease_lapsed(self) -> bool:
        return bool(self.filter and self.filter.lease_until_ms) and not self.lease_left_s

    @property
    def keeper(self) -> Keeper:
        """Who keeps it current."""
        if self.filter is None or self.filter.spoiled:
            return "nobody"
        if self.lease_left_s:
            return "follower"
        declared = self.now_ms - self.filter.declared_at_ms < _DECLARATION_LASTS_MS
        return "application" if declared else "nobody"


def _may_evict_any_key(info: Info) -> bool | None:
    limit, reach = info.number("maxmemory"), reach_of(info.text("maxmemory_policy"))
    if limit == 0 or reach in (Reach.NONE, Reach.EXPIRING):
        return False
    return True if limit and reach else None


def health_of(store: FilterStore) -> FilterHealth:
    seen, info = store.read(), store.node.info
    live = seen.live if isinstance(seen.live, Filter) else None
    return FilterHealth(
        name=store.keys.name,
        key=store.keys.live.decode(),
        state=seen.live
        if isinstance(seen.live, str)
        else ("invalidated" if seen.live.spoiled else "ready"),
        building=isinstance(seen.draft, Filter),
        evictable=_may_evict_any_key(info),
        now_ms=seen.now_ms,
        filter=live,
    )


def list_filters(deployment: Deployment, also: Iterable[str] = ()) -> list[FilterHealth]:
    """One call, and one more for each filter. An evicted filter is listed as missing."""
    found = []
    for name in sorted({*indexed_names(deployment), *also}):
        with contextlib.suppress(UsageError):  # a name that cachectl did not put there
            found.append(health_of(FilterStore(deployment, FilterKeys(name))))
    return found


def scanned_names(deployment: Deployment, max_load: float) -> set[str]:
    """The filters on servers that may have evicted keys, and so the index of names."""
    names: set[str] = set()
    evicted = total((node.info for node in deployment.nodes), "evicted_keys")
    if evicted or (evicted is None and not why_no_scan(deployment.nodes[0].link)):
        for node in deployment.nodes:
            throttle = Throttle(max_load, node.round_trips_s[0])
            for batch in scan(node.open_link(), throttle, PREFIX.encode() + b"*"):
                matches = (_LIVE_KEY.fullmatch(key.decode(errors="replace")) for key in batch)
                names.update(match[1] for match in matches if match)
    return names
