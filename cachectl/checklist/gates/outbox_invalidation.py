from collections.abc import Iterator

from cachectl.checklist.coverage import uncovered, unevicted
from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.checklist.ways import LIST_CRITICAL_TABLES, LIST_STALE_CHECKS, Way
from cachectl.findings import fix_lines


def judge(evidence: Evidence) -> Iterator[Verdict]:
    if evidence.config.critical_tables == ():
        yield Verdict("not-applicable", "config", "The config says that no table is critical.")
    else:
        yield from evidence.staleness()
        yield from uncovered(evidence)
    status, paste = evidence.follower, evidence.snapshot.paste
    if status is None or not status.tables:
        return
    from cachectl.follow.document import describe_slot  # it brings psycopg

    if problem := evidence.discovery_problem:
        yield Verdict("unknown", "discover", f"It is not known what caches the tables: {problem}.")
    for table in status.tables:
        found = list(unevicted(evidence, table))
        yield from found
        if not table.evict and not any(each.status == "fail" for each in found):
            what = "evicts no key" if table.followed else "is not followed"
            template, sure = evidence.suggested_templates.get(table.table, ("KEY:{COLUMN}", False))
            fix = [paste.cachectl("follow", "install", "--table", table.table, "--evict", template)]
            question = (
                "Does this template match the keys that cache the table, and may they be deleted "
                "as rows change? If so:"
            )
            yield Verdict(
                "fail",
                "postgres",
                f"{table.table} {what}.",
                "Evict the table's keys as its rows change.",
                fix if sure else fix_lines.undecided(question, fix),
                only_absence=True,
            )
        for warning in table.warnings:
            advice = (
                "Check the table's key templates against the families that cachectl audit lists."
            )
            yield Verdict("warn", "keyspace", f"{table.table}: {warning}.", advice)
        for problem in table.source_problems:
            fix = [paste.cachectl("follow", "install", "--table", table.table)]
            yield Verdict("fail", "postgres", f"{table.table}: {problem}.", "To repair it:", fix)
    for problem in status.follower_problems if any(t.evict for t in status.tables) else ():
        reason, fix = f"{problem[0].upper()}{problem[1:]}.", [paste.cachectl("follow", "run")]
        yield Verdict("fail", "postgres", reason, "Keep this running, as a service:", fix)
    for each in status.abandoned_slots:
        advice = f"In Postgres, run SELECT pg_drop_replication_slot('{each.name}')."
        yield Verdict(
            "fail",
            "postgres",
            f"The replication slot {describe_slot(each)}, and nothing reads it.",
            advice,
        )
    kept = f" The slot {describe_slot(status.slot)}." if status.slot else ""
    if status.slot and status.slot.limit_bytes is None:
        advice = (
            "Set max_slot_wal_keep_size in Postgres, or WAL will fill the Postgres disk while the "
            "follower is stopped."
        )
        yield Verdict("warn", "postgres", kept.strip(), advice)
    names = ", ".join(table.table for table in status.tables)
    yield Verdict("pass", "postgres", f"The follower is caught up with {names}.{kept}")


GATE = Gate(
    id="outbox-invalidation",
    holds_when="Critical tables are evicted from an outbox, or from the WAL.",
    settled_by=(LIST_CRITICAL_TABLES, LIST_STALE_CHECKS, Way("attest to another system")),
    judge=judge,
)
