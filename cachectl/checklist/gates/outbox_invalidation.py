import re
from collections.abc import Iterator

from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.keyspace import globs


def judge(evidence: Evidence) -> Iterator[Verdict]:
    if evidence.config.critical_tables == ():
        yield Verdict("not-applicable", "config", "The config says that no table is critical.")
    status, paste = evidence.follower, evidence.snapshot.paste
    if status is None or not status.tables:
        return
    patterns = [stats.pattern for stats in evidence.snapshot.families()]
    for table in status.tables:
        if not table.evict:
            what = "evicts no key" if table.followed else "is not followed"
            template = evidence.suggested_templates.get(table.table, "KEY:{COLUMN}")
            install = ("install", "--table", table.table, "--evict", template)
            yield Verdict(
                "fail",
                "postgres",
                f"{table.table} {what}.",
                "Check that this template is how its keys are named, then:",
                [paste.cachectl("follow", *install)],
                only_absence=True,
            )
        if table.evict and patterns and not any(_matches(t, patterns) for t in table.evict):
            reason = f"No key looks like those that {table.table} evicts: {', '.join(table.evict)}."
            yield Verdict("warn", "keyspace", reason, "Check its templates against cachectl audit.")
        for problem in table.trigger_problems:
            fix = [paste.cachectl("follow", "install", "--table", table.table)]
            yield Verdict("fail", "postgres", f"{table.table}: {problem}.", "To repair it:", fix)
    for problem in status.follower_problems if any(t.evict for t in status.tables) else ():
        reason, fix = f"{problem[0].upper()}{problem[1:]}.", [paste.cachectl("follow", "run")]
        yield Verdict("fail", "postgres", reason, "Keep this running, as a service:", fix)
    names = ", ".join(table.table for table in status.tables)
    yield Verdict("pass", "postgres", f"Triggers are on {names}, and the follower is caught up.")


def _matches(template: str, patterns: list[str]) -> bool:
    literal = re.sub(r"[\\?\[\]]", r"\\\g<0>", template)
    glob = re.sub(r"(\{)\{|(\})\}|\{[^{}]*\}", lambda m: m[1] or m[2] or "*", literal)
    return any(globs.covers(glob, pattern) or globs.covers(pattern, glob) for pattern in patterns)


GATE = Gate(
    id="outbox-invalidation",
    holds_when="Critical tables are evicted from an outbox, or from the WAL.",
    settled_by="list critical_tables in cachectl.toml and give --dsn, or attest to another system.",
    judge=judge,
)
