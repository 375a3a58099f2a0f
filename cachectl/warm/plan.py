"""Sorts a file's keys into those to load, those that are there, and those that nothing fills."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from cachectl.coldstart.key_file import SavedKey
from cachectl.keynames.masking import ShowKey
from cachectl.servers.throttle import Throttle
from cachectl.servers.topology import Deployment, Node
from cachectl.warm.fillers import Filler, Start

_BATCH = 500


@dataclass(frozen=True)
class Errand:
    key: SavedKey
    filler: Filler
    start: Start


@dataclass
class WarmingPlan:
    missing: list[Errand] = field(default_factory=list)  # costliest first
    already_cached: int = 0
    unfit: Counter[str] = field(default_factory=Counter)  # by family
    past_top: int = 0


def errands_for(
    keys: Sequence[SavedKey], fillers: Sequence[Filler], top: int | None, show_key: ShowKey
) -> WarmingPlan:
    """With every key taken for missing."""
    plan = WarmingPlan()
    for key in keys:
        name = key.name
        starts = ((filler, filler.start_for(name)) for filler in fillers)
        errand = next((Errand(key, filler, start) for filler, start in starts if start), None)
        if errand is None:
            plan.unfit[key.family or show_key(name, "")] += 1
        elif len(plan.missing) == top:
            plan.past_top += 1
        else:
            plan.missing.append(errand)
    return plan


def without_the_cached(plan: WarmingPlan, deployment: Deployment, max_load: float) -> WarmingPlan:
    shares: dict[Node, list[bytes]] = {}
    for name in (errand.key.name for errand in plan.missing):
        shares.setdefault(deployment.node_for(name), []).append(name)
    cached = set[bytes]()
    for node, names in shares.items():
        throttle = Throttle(max_load, node.round_trips_s[0])
        for first in range(0, len(names), _BATCH):
            batch = names[first : first + _BATCH]
            with throttle.turn():
                replies = node.link.pipeline([("EXISTS", name) for name in batch])
            pairs = zip(batch, replies, strict=True)
            cached.update(name for name, reply in pairs if node.link.expect("EXISTS", reply))
    missing = [errand for errand in plan.missing if errand.key.name not in cached]
    return WarmingPlan(missing, len(cached), plan.unfit, plan.past_top)
