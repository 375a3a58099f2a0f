from collections.abc import Iterator

from cachectl.checklist.evidence import Evidence, Verdict
from cachectl.checklist.gate import Gate

_LONGEST_S = 5


def judge(evidence: Evidence) -> Iterator[Verdict]:
    yield from evidence.settings(
        lambda s: s.local_ttl <= _LONGEST_S or s.bus,
        f"copies last at most {_LONGEST_S} s or follow the bus",
        f"in-process copies last over {_LONGEST_S} s and hear of no eviction",
        "local_ttl=1, bus=True",
    )


GATE = Gate(
    id="tier-coherence",
    holds_when="In-process copies live 5 s at most, or follow an invalidation bus.",
    settled_by="add --app MODULE:ATTR, or attest to how the application keeps copies.",
    judge=judge,
)
