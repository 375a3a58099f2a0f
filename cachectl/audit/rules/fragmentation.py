from cachectl import units
from cachectl.audit import fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Threshold, Unchecked, Verdicts
from cachectl.units import format_size


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    info = node.memory_readings[-1]

    def waste(figure: str) -> float:
        readings = node.memory_readings
        ratio, wasted = (min(i.need(f"{figure}_{n}") for i in readings) for n in ("ratio", "bytes"))
        return wasted if ratio >= limits["ratio"] and wasted >= limits["bytes"] else 0

    def finding(figure: str, where: str, advice: str, fix: list[str]) -> Finding:
        ratio = info.need(f"{figure}_ratio")
        evidence = {
            "wasted_bytes": int(waste(figure)),
            f"{figure}_ratio": ratio,
            "mem_fragmentation_ratio": info.need("mem_fragmentation_ratio"),
        }
        message = f"{format_size(waste(figure))} is {where} ({figure}_ratio {ratio:.2f})."
        return Finding("warning", message, evidence, advice, fix)

    if "jemalloc" not in info.text("mem_allocator") or "allocator_frag_ratio" not in info:
        # The process's own code takes several megabytes, which is all that a small server shows.
        if waste("mem_fragmentation") >= 3 * limits["bytes"]:
            yield finding(
                "mem_fragmentation",
                "held beyond what the data needs",
                "Redis can defragment only when it is built with jemalloc. Restart the server, or "
                "fail over to a replica.",
                fix_lines.undecided(
                    "Will the clients follow to a new primary? If so:",
                    [snapshot.paste.redis_cli(node.endpoint, "FAILOVER")],
                ),
            )
        elif "mem_allocator" not in info or "jemalloc" in info.text("mem_allocator"):
            yield Unchecked("this server's INFO has no figures of its allocator")
        return
    if waste("allocator_frag"):
        floor = fixes.megabytes(min(waste("allocator_frag") / 4, 100 << 20))
        yield finding(
            "allocator_frag",
            "lost in gaps between keys",
            "Active defragmentation moves keys together while the server runs. If this build of "
            "Redis refuses the setting, restart the server or fail over.",
            fixes.configure(node, snapshot, active_defrag_ignore_bytes=floor, activedefrag="yes"),
        )
    if waste("allocator_rss"):
        yield finding(
            "allocator_rss",
            "free, but not yet returned to the system",
            "Defragmenting does not help with this. Release the pages:",
            [snapshot.paste.redis_cli(node.endpoint, "MEMORY", "PURGE")],
        )


RULE = Rule(
    id="fragmentation",
    severity="warning",
    what="The process holds much more memory than its data needs.",
    why="The waste does not count towards maxmemory, so the machine can run out first. "
    "mem_fragmentation_ratio alone misleads: an empty server shows 12 or more. This rule judges by "
    "the allocator's own figures, and only when the wasted bytes matter. One large write skews "
    "those figures for a while, so the rule rechecks a high reading for up to 18 seconds.",
    fix="Gaps between keys (allocator_frag) need active defragmentation. Pages that are free but "
    "kept (allocator_rss) need MEMORY PURGE. Without jemalloc, only a restart helps.",
    check_node=check_node,
    fields=("mem_fragmentation_ratio", "mem_fragmentation_bytes"),
    thresholds={
        "ratio": Threshold("1.4", units.parse_number, "least ratio of held to needed memory"),
        "bytes": Threshold("20mb", units.parse_size, "least waste"),
    },
)
