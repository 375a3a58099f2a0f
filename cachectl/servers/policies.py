"""Which keys an eviction policy can drop."""

from enum import IntEnum


class Reach(IntEnum):
    NONE = 0
    EXPIRING = 1
    ALL = 2


def reach_of(policy: str) -> Reach | None:
    """None for a policy that is neither Redis's nor Valkey's."""
    if policy == "noeviction":
        return Reach.NONE
    return {"volatile": Reach.EXPIRING, "allkeys": Reach.ALL}.get(policy.partition("-")[0])
