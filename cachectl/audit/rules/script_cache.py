from cachectl import units
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Threshold, Verdicts
from cachectl.units import format_size, plural


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    scripts = int(node.info.need("number_of_cached_scripts"))
    if scripts >= limits["scripts"]:
        size = int(node.info.sum_of_shown("used_memory_scripts", "used_memory_lua")) or None
        taken = f", in {format_size(size)}" if size else ""
        yield Finding(
            "warning",
            f"{plural(scripts, 'script')} are cached{taken}.",
            {"scripts": scripts, "bytes": size},
            "A client is building values into the text of its Lua scripts. Pass the values as "
            "arguments instead.",
            fix_lines.undecided(
                "Does every client load its scripts again after NOSCRIPT? If so:",
                [snapshot.paste.redis_cli(node.endpoint, "SCRIPT", "FLUSH", "ASYNC")],
            ),
        )


RULE = Rule(
    id="script-cache",
    severity="warning",
    what="Lua scripts are piling up.",
    why="Each distinct script text is kept, so scripts with values written into them leak memory "
    "that eviction cannot free.",
    fix="Pass values in KEYS and ARGV, then flush the scripts once.",
    check_node=check_node,
    fields=("number_of_cached_scripts",),
    thresholds={"scripts": Threshold("1000", units.parse_count, "reported from here")},
)
