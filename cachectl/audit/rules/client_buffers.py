from cachectl import units
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.units import format_size, plural


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    def kill(ids: list[int]) -> list[str]:
        words = ("CLIENT", "KILL", "ID")
        return [snapshot.paste.redis_cli(node.endpoint, *words, str(id)) for id in ids[:5]]

    slow = [c for c in node.clients if c.output_bytes >= limits["bytes"] and "S" not in c.flags]
    if slow:
        held = sum(client.output_bytes for client in slow)
        yield Finding(
            "critical" if 0 < (node.info.number("maxmemory") or 0) < 4 * held else "warning",
            f"{format_size(held)} of replies wait for {plural(len(slow), 'slow client')}.",
            {"clients": len(slow), "output_bytes": held},
            "Waiting replies count towards maxmemory, so they can push keys out. To disconnect the "
            "slow clients:",
            kill([client.id for client in sorted(slow, key=lambda c: -c.output_bytes)]),
        )
    if monitors := [client.id for client in node.clients if "O" in client.flags]:
        yield Finding(
            "warning",
            f"MONITOR is running, on {plural(len(monitors), 'connection')}.",
            {"monitors": len(monitors)},
            "MONITOR slows the server. If its client stops reading, the unread output can fill "
            "memory and evict the whole cache. To end MONITOR:",
            kill(monitors),
        )


RULE = Rule(
    id="client-buffers",
    severity="critical",
    what="Replies pile up for a client that reads slowly, or MONITOR is left running.",
    why="Output buffers of ordinary clients have no limit by default and count towards maxmemory, "
    "so one stalled reader can evict the whole cache.",
    fix="Disconnect the client. From Redis 7, maxmemory-clients 10% does that by itself.",
    check_node=check_node,
    parts=("clients",),
    thresholds={"bytes": Threshold("16mb", units.parse_size, "waiting for one client")},
)
