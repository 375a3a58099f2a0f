"""Turns `keymiss` notifications on for as long as any run of cachectl needs them.

Each run subscribes to a channel that names the flags which cachectl added. The last to leave
takes those flags out. A subscription, unlike a key, is local to a node and dies with its holder.
"""

from collections.abc import Collection

from cachectl.errors import CannotFinish
from cachectl.protocol.faults import Refusal
from cachectl.protocol.names import OWN
from cachectl.servers.info import Info
from cachectl.servers.link import Link

SETTING = "notify-keyspace-events"
NEEDED = frozenset("Em")
_ADDED = OWN + "added:"
_CHANNELS = {_ADDED + flags: frozenset(flags) for flags in ("E", "m", "Em")}


def read_flags(link: Link) -> str | Refusal:
    reply = link.attempt("CONFIG", "GET", SETTING)
    if isinstance(reply, Refusal):
        return reply
    return str(reply[1].decode()) if reply else Refusal("ERR unknown setting")


def hides_flags(flags: Collection[str], info: Info) -> bool:
    """From Redis 7, CONFIG GET leaves out n, o and c beside A, so setting it again loses them."""
    return "A" in flags and not info.text("redis_version").startswith("6.")


def _current(link: Link) -> frozenset[str]:
    return frozenset(link.expect("CONFIG GET", read_flags(link)))


def _added_by_others(link: Link) -> frozenset[str]:
    reply = link.attempt("PUBSUB", "NUMSUB", *_CHANNELS)
    counts = [] if isinstance(reply, Refusal) else reply[1::2]
    held = (flags for flags, count in zip(_CHANNELS.values(), counts, strict=False) if count)
    return frozenset().union(*held)


class FlagHold:
    """`registry` is a connection for the subscription alone."""

    def __init__(self, link: Link, registry: Link, *, consent: bool) -> None:
        self.link, self._registry, self._consent = link, registry, consent
        self._added: frozenset[str] = frozenset()
        self._ours: frozenset[str] = frozenset()  # the whole setting, as we left it

    def take(self) -> None:
        # In this order: whoever has set the flags subscribed before doing so.
        missing = NEEDED - _current(self.link)
        self._register(missing | _added_by_others(self.link))
        current = _current(self.link)  # the last holder may have left meanwhile
        self._ours = current | NEEDED
        if missing := NEEDED - current:
            if not self._consent:
                raise CannotFinish("keymiss notifications were turned off meanwhile")
            self._register(missing)
            self.link.call("CONFIG", "SET", SETTING, "".join(sorted(self._ours)))

    def _register(self, added: frozenset[str]) -> None:
        if added - self._added:
            self._unregister()
            self._added |= added
            self._registry.attempt("SUBSCRIBE", _ADDED + "".join(sorted(self._added)))

    def _unregister(self) -> None:
        if self._added:
            try:
                self._registry.attempt("UNSUBSCRIBE")
            except CannotFinish:
                self._registry.close()  # a lost connection has no subscription either

    def release(self) -> None:
        if not self._added:
            return
        self._unregister()
        if not _added_by_others(self.link):
            current = _current(self.link)
            # If someone has changed the setting since, they may rely on E. Nobody relies on m.
            restored = current - (self._added if current == self._ours else self._added & {"m"})
            # An A that has come since may hide flags, which writing the setting would lose.
            if restored != current and "A" not in current - self._ours:
                self.link.call("CONFIG", "SET", SETTING, "".join(sorted(restored)))
        self._added = frozenset()
