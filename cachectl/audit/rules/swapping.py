from cachectl import units
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.servers.info import Info
from cachectl.units import format_size

# Allocated but perhaps never touched, and so not resident even without swap.
_UNTOUCHED = ("mem_replication_backlog", "mem_clients_slaves", "mem_clients_normal")


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    def shortfall(info: Info) -> tuple[float, float]:
        needed = info.need("used_memory") - info.sum_of_shown(*_UNTOUCHED)
        return needed - info.need("used_memory_rss"), needed

    absent, needed = min(map(shortfall, node.memory_readings))
    resident = needed - absent
    if 0 < resident < limits["resident"] * needed and absent >= limits["bytes"]:
        # Nobody has a shell on a provider's machine.
        process = None if snapshot.paste.provider else node.info.number("process_id")
        yield Finding(
            "critical",
            f"Only {format_size(resident)} of {format_size(needed)} is in RAM, so the rest is "
            "probably swapped out.",
            {"used_memory_rss": int(resident), "needed_bytes": int(needed)},
            "Check for swapping on the server's machine. Then add RAM or lower maxmemory.",
            [f"grep VmSwap /proc/{process:.0f}/status"] if process else [],
        )


RULE = Rule(
    id="swapping",
    severity="critical",
    what="Part of the data seems to be swapped out.",
    why="Redis has one main thread, so every client waits while one key is read back from disk.",
    fix="Add RAM, or lower maxmemory until the server fits, and keep other programs off its "
    "machine.",
    check_node=check_node,
    fields=("used_memory", "used_memory_rss"),
    thresholds={
        "resident": Threshold("80%", units.parse_percent, "reported when less is in RAM"),
        "bytes": Threshold("100mb", units.parse_size, "least shortfall"),
    },
)
