from cachectl.audit import fixes, phrases
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Verdicts
from cachectl.keynames.kinds import Role

# A denylist is not here: an entry that lasts is safe, and one that ends too soon is not.
_HARM = {
    Role.SESSION: "Such a login never ends.",
    Role.LIMIT: "Such a limit never resets, and locks its user out for good.",
    Role.TOKEN: "Such a token never lapses.",
}


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    for stats in snapshot.families(*_HARM):
        # A name with no id, such as a queue's one limiter, is bookkeeping and cannot pile up.
        if stats.lasting and "*" in stats.pattern and not stats.family.no_ttl_reason:
            yield Finding(
                "warning",
                f"{phrases.lacking_ttl(stats, snapshot.keyspace)}.",
                phrases.ttl_evidence(stats, snapshot.keyspace),
                f"{_HARM[stats.family.role]} Set a TTL in the code that writes these keys.",
                fix_lines.undecided(
                    "May the existing keys expire? If so, put their lifetime in place of DURATION:",
                    fixes.set_missing(snapshot, stats),
                ),
                stats.pattern,
            )
    yield from phrases.unseen_without_ttl(snapshot)


RULE = Rule(
    id="state-without-ttl",
    severity="warning",
    what="Sessions, rate limits or tokens never expire.",
    why="They pile up without bound. Worse, a login stays valid for ever, and a counter that lost "
    "its TTL between INCR and EXPIRE blocks its user for good.",
    fix="Set the TTL in the same command or script that writes the key. If the family is meant "
    "to last, give it a no_ttl_reason in cachectl.toml. Lists of revoked tokens are not reported.",
    check=check,
    parts=("keys",),
)
