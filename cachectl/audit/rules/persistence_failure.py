from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Verdicts

_STATUSES = {
    "rdb_last_bgsave_status": ("snapshot", "BGSAVE"),
    "aof_last_write_status": ("AOF write", "BGREWRITEAOF"),
    "aof_last_bgrewrite_status": ("AOF rewrite", "BGREWRITEAOF"),
}


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    for status, (what, retry) in _STATUSES.items():
        if node.info.text(status) == "err":
            yield Finding(
                "critical",
                f"The last {what} failed. The server may refuse all writes until a later {what} "
                "succeeds.",
                {status: "err"},
                "The server's log gives the cause, often a full disk. Fix that, then retry the "
                f"{what}:",
                [snapshot.paste.redis_cli(node.endpoint, retry)],
            )


RULE = Rule(
    id="persistence-failure",
    severity="critical",
    what="The last save to disk failed.",
    why="By default Redis then refuses writes with MISCONF, deletions included, so invalidation "
    "stops working.",
    fix="Free disk space, or the memory that the fork needs. On a pure cache, you can turn "
    'snapshots off instead with save "".',
    check_node=check_node,
    fields=("rdb_last_bgsave_status",),
)
