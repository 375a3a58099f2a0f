from collections.abc import Iterator

from cachectl.audit.eviction import HEADROOM, lower_limit
from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.checklist.ways import SET_MACHINE_MEMORY, USE_A_FILLED_SERVER
from cachectl.units import format_size


def judge(evidence: Evidence) -> Iterator[Verdict]:
    snapshot = evidence.snapshot
    rules = ("no-maxmemory", "memory-full", "eviction-velocity", "swapping")
    yield from evidence.findings("server", *rules)
    yield from evidence.findings("server", "fragmentation", status="warn")
    if not any(snapshot.families()):
        yield Verdict("unknown", "keyspace", "The database holds no keys.")
    for node in snapshot.nodes:
        ram = node.ram_bytes
        if not ram:
            yield Verdict("unknown", "server", "The server does not say how much RAM it has.")
        elif node.info.number("maxmemory"):
            # The headroom allows for a replication backlog of up to a tenth of the limit.
            backlog = max(node.info.sum_of_shown("repl_backlog_size") - node.limit_bytes / 10, 0)
            needed = node.limit_bytes * HEADROOM + backlog
            reason = (
                f"A memory limit of {format_size(node.limit_bytes)} needs {format_size(needed)} of "
                f"RAM. The machine has {format_size(ram)}."
            )
            fix = lower_limit(node, snapshot, 0.98 * node.limit_bytes * ram / needed)
            advice = "Add RAM (cachectl size says how much), or lower the limit:"
            yield Verdict("pass" if needed <= ram else "fail", "server", reason, advice, fix)


GATE = Gate(
    id="memory-sizing",
    holds_when="The limit leaves room for fragmentation, forks and replication buffers.",
    settled_by=(USE_A_FILLED_SERVER, SET_MACHINE_MEMORY),
    judge=judge,
)
