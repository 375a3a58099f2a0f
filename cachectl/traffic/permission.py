"""Whether a server can be observed safely, and with which notifications."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cachectl.protocol.address import Endpoint
from cachectl.protocol.faults import Refusal
from cachectl.servers.policies import Reach, reach_of
from cachectl.servers.topology import Node
from cachectl.traffic.tap import DEAF, NoNotifications
from cachectl.traffic.watchdog.flags import Flags, lacking, read_flags, why_not_add
from cachectl.units import format_size

_LEAST_ROOM_SHARE = 0.05
_LEAST_ROOM_BYTES = 40 << 20  # what the server itself lets a subscriber's buffer reach, and more


@dataclass(frozen=True)
class FlagChanges:
    before: dict[Endpoint, str]  # the setting of each node on which it would change
    added: Flags


Ask = Callable[[FlagChanges], bool]  # says whether they may be made


def lacks_room(node: Node) -> str | None:
    """A server that cannot evict would refuse writes to make room for our connection's buffer."""
    limit, policy = node.info.number("maxmemory"), node.info.text("maxmemory_policy")
    expiring = any(record.get("expires") != "0" for record in node.info.records("db").values())
    reach = reach_of(policy)
    if limit == 0 or reach is Reach.ALL or (reach is Reach.EXPIRING and expiring):
        return None
    if problem := node.lacks_figures("maxmemory", "used_memory"):
        return f"MONITOR is unsafe without knowing the free memory, and {problem}"
    limit = node.info.need("maxmemory")
    room = limit - node.info.need("used_memory")
    if room >= max(_LEAST_ROOM_SHARE * limit, min(_LEAST_ROOM_BYTES, limit / 4)):
        return None
    free = format_size(max(room, 0))
    evicts = "cannot evict" if reach is not None else f"has the unknown policy '{policy}'"
    return f"{node.endpoint} {evicts} and has {free} free, too little for MONITOR's buffer"


def why_not_monitor(node: Node) -> str | None:
    """What is known before any setting is changed for it."""
    provider = node.address.provider
    if provider and provider.monitor_is_deaf:
        return DEAF
    if provider and provider.refuses("MONITOR"):
        return f"{provider.name} has no MONITOR"
    return lacks_room(node)


def changes_for(nodes: Sequence[Node], flags: Flags) -> FlagChanges:
    before, added = {}, frozenset[str]()
    for node in nodes:
        setting = read_flags(node.link)
        if isinstance(setting, Refusal):
            raise NoNotifications(setting.reason("CONFIG GET"))
        missing = lacking(flags, setting)
        if why := why_not_add(missing, setting, node.info):
            raise NoNotifications(why)
        if missing:
            before[node.endpoint], added = setting, added | missing
    return FlagChanges(before, added)


def agreed_flags(
    nodes: Sequence[Node], needed: Flags, wanted: Flags, ask: Ask
) -> tuple[Flags, bool]:
    """The flags to hold, with `wanted` if they can be had; and whether they may be set."""
    least = changes_for(nodes, needed)
    try:
        changes, flags = changes_for(nodes, needed | wanted), needed | wanted
    except NoNotifications:
        changes, flags = least, needed
    if (consent := ask(changes)) or not changes.added:
        return flags, consent
    if least.added:
        raise NoNotifications("notifications need your consent (--yes)")
    return needed, False
