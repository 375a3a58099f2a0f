"""Finds the families whose readers rewrite keys that Redis served them as hits."""

import contextlib
from typing import Literal

from cachectl import values
from cachectl.errors import CannotFinish
from cachectl.keyspace.inner_expiry import ValueLooks
from cachectl.keyspace.summary import Keyspace
from cachectl.servers.topology import Deployment
from cachectl.traffic.result import Traffic

_LOOKED_AT = 8


def refilled_by(
    deployment: Deployment, keyspace: Keyspace, observed: Traffic, max_load: float
) -> dict[str, Literal["version", "time"]]:
    """It reads a few values of each cache family that was seen to be overwritten."""
    overwritten = {
        each.family.pattern
        for each in observed.families
        if each.family.kind == "cache" and each.signs and each.signs.overwrites
    }
    looks = ValueLooks(deployment, max_load)
    found: dict[str, Literal["version", "time"]] = {}
    with contextlib.suppress(CannotFinish):
        for stats in keyspace.families:
            if stats.pattern not in overwritten:
                continue
            names = [key.name for key in stats.examples[:_LOOKED_AT]]
            strings = (raw for _, look, own in looks.by_node(names) for raw in look.strings(own))
            envelopes = [values.envelope(raw) for raw in strings if raw and isinstance(raw, bytes)]
            if envelopes and all(each and each.version for each in envelopes):
                found[stats.pattern] = "version"
            elif (stats.inner_expiry and stats.inner_expiry.lags) or any(
                each and each.name == "dogpile entry" for each in envelopes
            ):
                found[stats.pattern] = "time"
    return found
