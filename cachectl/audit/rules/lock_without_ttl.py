from cachectl.audit import fixes, phrases
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Verdicts
from cachectl.keynames.kinds import Role
from cachectl.keynames.masking import mask


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    for stats in snapshot.families(Role.LOCK):
        if stats.lasting and not stats.family.no_ttl_reason:
            examples = stats.examples_without_ttl
            yield Finding(
                "critical" if stats.family.certain else "warning",
                f"{phrases.lacking_ttl(stats, snapshot.keyspace)}.",
                phrases.ttl_evidence(stats, snapshot.keyspace)
                | {"examples": [mask(key.name, stats.pattern) for key in examples[:5]]},
                "If its holder dies, such a lock is never freed. Take locks with SET NX PX.",
                fix_lines.undecided(
                    "A TTL frees a lock even while it is in use. How long can the locked work "
                    "take? Use a longer DURATION than that:",
                    fixes.set_missing(snapshot, stats),
                ),
                stats.pattern,
            )
    yield from phrases.unseen_without_ttl(snapshot)


RULE = Rule(
    id="lock-without-ttl",
    severity="critical",
    what="A lock has no TTL.",
    why="When its holder crashes, the lock stays, and the work that it guards never runs again. "
    "The usual cause is SETNX followed by EXPIRE, with a crash in between. The finding is not "
    "critical if only a word in the keys' names suggests that they are locks.",
    fix="Take the lock and set its TTL in one command: SET name token NX PX 30000. Give the stuck "
    "locks a TTL rather than deleting them, in case a holder is still at work.",
    check=check,
    parts=("keys",),
)
