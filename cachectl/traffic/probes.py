"""Tells a scan's probes, which Redis counts as hits, from an application's reads."""

from cachectl.servers.info import Info


def probe_hits(info: Info) -> float:
    """Since the statistics were reset. TYPE gives a scan away."""
    types = info.calls("type")
    keys = max(types, info.calls("memory"))  # SCAN can tell the type too
    once_a_key = sum(min(info.calls(name), keys) for name in ("pttl", "getrange", "hpttl"))
    return types + info.calls("object") + once_a_key + info.calls("pexpiretime")
