from cachectl.audit import phrases
from cachectl.audit.rule import Finding, Limits, Rule, Verdicts
from cachectl.audit.snapshot import Snapshot
from cachectl.keyspace.kinds import Role

_HARM = {
    Role.SESSION: ("Such a login never ends.", "14d"),
    Role.LIMIT: ("Such a limit never resets, and locks its user out for good.", "1h"),
    Role.TOKEN: ("Such a token never lapses.", "14d"),
}


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    for stats in snapshot.families(*_HARM):
        # A name with no id, such as a queue's one limiter, is bookkeeping and cannot pile up.
        if stats.without_ttl and "*" in stats.pattern and not stats.family.no_ttl_reason:
            harm, ttl = _HARM[stats.family.role]
            yield Finding(
                "warning",
                f"{phrases.lacking_ttl(stats, snapshot.keyspace)}.",
                phrases.ttl_evidence(stats, snapshot.keyspace),
                f"{harm} Choose how long it should last, then:",
                [phrases.set_missing(snapshot, stats, ttl)],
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
    "to last, as a list of revoked tokens may be, give it a no_ttl_reason in cachectl.toml.",
    check=check,
    parts=("keys",),
)
