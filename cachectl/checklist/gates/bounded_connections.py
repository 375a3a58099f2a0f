from collections.abc import Iterator

from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.checklist.ways import ADD_APP, Way


def judge(evidence: Evidence) -> Iterator[Verdict]:
    snapshot = evidence.snapshot
    yield from evidence.findings("server", "client-limit")
    yield from evidence.findings("server", "client-buffers", "idle-clients", status="warn")
    yield from evidence.settings(
        lambda s: s.redis_timeout <= 0.25,
        "the pool is bounded and checked, and waits 250 ms at most",
        "the Redis timeout is over 250 ms",
        "redis_timeout=0.25",
    )
    yield from evidence.settings(
        lambda s: s.health_check_interval,
        "",
        "connections get no health checks",
        "health_check_interval=1",
    )
    # Beside its pool, a client has one connection for renewals and one for the bus.
    pools = [report.settings for report in snapshot.reports] or list(filter(None, [evidence.app]))
    wanted = sum(settings.max_connections + 2 for settings in pools)
    allowed = min(node.max_clients or 0 for node in snapshot.nodes)
    if 0 < allowed < wanted:
        reason = (
            f"The pools can open {wanted:,} connections, but the server allows only {allowed:,}."
        )
        yield Verdict("fail", "clients", reason, "Lower max_connections, or raise maxclients.")


GATE = Gate(
    id="bounded-connections",
    holds_when="Pools are bounded, timeouts are 250 ms or less, and connections are checked.",
    settled_by=(ADD_APP, Way("attest to the application's pool settings")),
    judge=judge,
)
