from collections.abc import Iterator

from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate
from cachectl.checklist.ways import EXAMINE_ALL, Way


def judge(evidence: Evidence) -> Iterator[Verdict]:
    snapshot = evidence.snapshot
    rules = ("eviction-policy", "evictable-state", "unevictable-memory", "no-maxmemory")
    yield from evidence.findings("server", *rules)
    yield from evidence.findings("server", "bloom-evictable", status="warn")
    kinds = {resident.family.kind for resident in snapshot.residents()}
    policies = " and ".join(dict.fromkeys(node.policy for node in snapshot.nodes))
    if not kinds:
        yield Verdict("unknown", "keyspace", "There are no keys to judge the policy by.")
    elif kinds == {"unknown"}:
        reason = "No family is known to be either cache or state."
        yield Verdict(
            "unknown", "keyspace", reason, "Run cachectl init to say which families are cache."
        )
    held = " and ".join(sorted(kinds)).replace("unknown", "keys of unknown kind")
    if policies:
        yield Verdict("pass", "server", f"{policies} suits {held}.")


GATE = Gate(
    id="eviction-policy",
    holds_when="The eviction policy is deliberate, and fits the keys.",
    settled_by=(EXAMINE_ALL, Way("run it as a user with INFO, on a server that holds keys")),
    judge=judge,
)
