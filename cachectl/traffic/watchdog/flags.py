"""Turns notifications on for as long as any run of cachectl needs them.

For each flag that cachectl added, a run subscribes to a channel. The last to leave it takes the
flag out. A subscription, unlike a key, is local to a node and dies with its holder.
"""

from cachectl.errors import CannotFinish
from cachectl.protocol.faults import Refusal
from cachectl.protocol.names import OWN
from cachectl.servers.info import Info
from cachectl.servers.link import Link

SETTING = "notify-keyspace-events"
Flags = frozenset[str]
MISSES, EVICTIONS, EXPIRIES = frozenset("Em"), frozenset("Ee"), frozenset("Ex")
_EVENTS = {"m": "keymiss", "e": "evicted", "x": "expired"}
_CHANNELS = {flag: f"{OWN}added:{flag}" for flag in ("E", *_EVENTS)}


def channels(flags: Flags, db: int) -> list[str]:
    return [f"__keyevent@{db}__:{event}" for flag, event in _EVENTS.items() if flag in flags]


def read_flags(link: Link) -> str | Refusal:
    reply = link.attempt("CONFIG", "GET", SETTING)
    if isinstance(reply, Refusal):
        return reply
    return str(reply[1].decode()) if reply else Refusal("ERR unknown setting")


def lacking(needed: Flags, flags: str | Flags) -> Flags:
    return needed - set(flags) - set("ex" if "A" in flags else "")


def why_not_add(added: Flags, flags: str, info: Info) -> str | None:
    """CONFIG GET sums most flags up as A, and from Redis 7 leaves out n, o and c beside it."""
    hides = "A" in flags and not info.text("redis_version").startswith("6.")
    sums_up = added & set("ex") and set("g$lshzxet") <= added | set(flags)
    if added and (hides or sums_up):
        return (
            f"{SETTING} {'has' if hides else 'would have'} the flag A, which hides other flags "
            f"that cachectl could erase by changing the setting; add {' and '.join(sorted(added))} "
            "to it yourself"
        )
    return None


def _current(link: Link) -> Flags:
    return frozenset(link.expect("CONFIG GET", read_flags(link)))


def _added_by_others(link: Link) -> Flags:
    reply = link.attempt("PUBSUB", "NUMSUB", *_CHANNELS.values())
    counts = [] if isinstance(reply, Refusal) else reply[1::2]
    return frozenset(flag for flag, count in zip(_CHANNELS, counts, strict=False) if count)


class FlagHold:
    """`registry` is a connection for the subscriptions alone."""

    def __init__(self, link: Link, registry: Link) -> None:
        self.link, self._registry = link, registry
        self._added: Flags = frozenset()
        self._subscribed: set[str] = set()
        self._theirs: Flags = frozenset()  # the setting, less what any cachectl has added

    def take(self, needed: Flags, *, consent: bool) -> None:
        first = not self._added
        # In this order: whoever has set a flag subscribed before doing so.
        missing = lacking(needed, _current(self.link))
        self._register(missing | _added_by_others(self.link))
        current = _current(self.link)  # the last holder may have left meanwhile
        if missing := lacking(needed, current):
            if not consent:
                raise CannotFinish("notifications were turned off meanwhile")
            self._register(missing)
        if first:
            self._theirs = current - self._added
        if missing:
            self.link.call("CONFIG", "SET", SETTING, "".join(sorted(current | missing)))

    def _register(self, added: Flags) -> None:
        self._added |= added
        for flag in added - self._subscribed:
            self._subscribed.add(flag)
            self._registry.attempt("SUBSCRIBE", _CHANNELS[flag])

    def release(self) -> Flags:
        """Returns those that stay because someone has changed the setting, and may rely on them."""
        try:
            while self._subscribed:
                self._registry.attempt("UNSUBSCRIBE", _CHANNELS[self._subscribed.pop()])
        except CannotFinish:
            self._registry.close()  # a lost connection has no subscription either
            self._subscribed.clear()
        if not self._added:
            return frozenset()
        others, current = _added_by_others(self.link), _current(self.link)
        ours = self._added - others
        untouched = current - self._added - others == self._theirs - self._added
        removed = ours if untouched else ours & {"m"}  # nobody relies on m
        # An A that has come since may hide flags, which writing the setting would lose.
        if "A" in current - self._theirs:
            removed = frozenset()
        if removed & current:
            self.link.call("CONFIG", "SET", SETTING, "".join(sorted(current - removed)))
        self._added = frozenset()
        return (ours & current) - removed
