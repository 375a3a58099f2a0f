"""Ways to get evidence for a gate that has none. One that was already taken is not advised."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cachectl.checklist.evidence import Evidence


@dataclass(frozen=True)
class Way:
    text: str
    is_taken: Callable[[Evidence], object] = lambda _: False
    in_vain: str = ""  # what to say in its place


ADD_APP = Way("add --app MODULE:ATTR", lambda e: e.app or e.probes)
ATTEST = Way("vouch for it under [[attestations]] in cachectl.toml")
EXAMINE_ALL = Way("add --full", lambda e: e.snapshot.keyspace.weight <= 1)
LIST_CRITICAL_TABLES = Way(
    "list critical_tables in cachectl.toml and give --dsn", lambda e: e.config.critical_tables
)
LIST_STALE_CHECKS = Way("list stale_checks", lambda e: e.config.stale_checks)
SET_MACHINE_MEMORY = Way(
    "set machine_memory", lambda e: all(node.ram_bytes for node in e.snapshot.nodes)
)
SET_METRICS_URL = Way("set metrics_url in cachectl.toml", lambda e: e.config.metrics_url)
USE_A_FILLED_SERVER = Way("run it on a server that the application has filled")


def add_service_run(scenario: str) -> Way:
    return Way(
        f"add --stampede FILE, from stampede-test --http --scenario {scenario}",
        lambda e: any(run.scenario == scenario for each in e.service_runs for run in each.runs),
    )


def observe(when: str) -> Way:
    in_vain = f"The observed traffic did not settle this gate. Traffic can do so only {when}."
    return Way(f"add --observe 10s {when}", lambda e: e.snapshot.observed, in_vain)


def advice_from(ways: Sequence[Way], evidence: Evidence) -> str:
    left = [way.text for way in ways if not way.is_taken(evidence)]
    remarks = [way.in_vain for way in ways if way.in_vain and way.is_taken(evidence)]
    return " ".join([f"To check this gate: {', or '.join(left)}.", *remarks])
