"""Gathers the evidence that the audit does not: probes of the app, the follower, an exporter."""

import contextlib
import datetime
import re
import urllib.request
from collections.abc import Sequence
from dataclasses import replace
from http.client import HTTPException
from typing import TYPE_CHECKING

from cachectl.checklist.evidence import Evidence
from cachectl.checklist.gate import Gate
from cachectl.errors import CannotFinish, UsageError
from cachectl.keynames.kinds import Family, Role
from cachectl.keyspace.survey import Progress
from cachectl.servers.topology import Deployment
from cachectl.stale.inspection import CheckOptions

if TYPE_CHECKING:
    from cachectl.discover.search import DiscoveryOptions

PROBE_PROCESSES, PROBE_CALLERS = 2, 25
_BY_FAMILY = re.compile(rb"^\w*hits\w*\{[^\n]*\b(?:family|prefix)=", re.MULTILINE)
_SETUP_FAULT = re.compile(rb"^\w+_setup_fault(?:\{.*\})? 1", re.MULTILINE)
_MOST_METRICS_BYTES = 20 << 20


def with_probes(
    evidence: Evidence, deployment: Deployment, app: str, gates: Sequence[Gate], progress: Progress
) -> Evidence:
    from cachectl.stampede.runner import Rig, run_all
    from cachectl.stampede.scenarios import APP, SCENARIOS

    # Gentle loads and a wide pool, so that the outcome is the cache's and not the machine's.
    scenarios = [
        replace(SCENARIOS["cold"], latency_s=0.4),
        replace(SCENARIOS["penetration"], latency_s=0.005, rate=300, duration_s=1.5),
        replace(SCENARIOS["race"], rate=300, duration_s=1),
        replace(SCENARIOS["outage"], rate=100),
    ]
    rig = Rig(PROBE_PROCESSES, PROBE_CALLERS, pool=200, app=app, check_setup=True)
    wanted = {gate.probe for gate in gates}
    pairs = [(scenario, APP) for scenario in scenarios if scenario.name in wanted]
    outcome = run_all(deployment, rig, pairs, progress)
    probes = {run.scenario.name: run for run in outcome.runs}
    return replace(
        evidence, app=outcome.app_settings, probes=probes, app_setup_fault=outcome.app_setup_fault
    )


def with_follower(evidence: Evidence, deployment: Deployment, dsn: str) -> Evidence:
    from cachectl.follow.status import read_status
    from cachectl.servers.postgres import connect
    from cachectl.servers.postgres_catalog import find_table

    families = [stats.family for stats in evidence.snapshot.families(Role.CACHE)]
    templates = {}
    with connect(dsn) as db:
        status = read_status(db, deployment, evidence.config.critical_tables or ())
        for each in status.tables:
            with contextlib.suppress(UsageError):  # `follow install` will say that it is not there
                table = None if each.evict else find_table(db, each.table)
                if table and table.primary_key:
                    templates[each.table] = _template(table.name, table.primary_key, families)
    return replace(evidence, follower=status, suggested_templates=templates)


def with_discovery(
    evidence: Evidence,
    deployment: Deployment,
    dsn: str,
    options: "DiscoveryOptions",
    progress: Progress,
) -> Evidence:
    """For the tables whose follower was looked at."""
    from cachectl.discover.search import discover
    from cachectl.servers.postgres import connect
    from cachectl.servers.postgres_catalog import resolve

    tables = evidence.follower.tables if evidence.follower else ()
    with connect(dsn) as db:
        try:
            found = discover(deployment, db, options, progress)
        except CannotFinish as error:  # the other evidence stands
            return replace(evidence, discovery_problem=str(error))
        keys = {each.table: resolve(db, each.table) for each in tables}
    caching = {
        table: [each for each in found.families if each.index.table.key == key]
        for table, key in keys.items()
    }
    left_out = found.tables_left_out.items()
    problems = (f"in {t.label}, {why}" for t, why in left_out if t.key in keys.values())
    return replace(evidence, caching=caching, discovery_problem=next(problems, found.unseen))


def with_stale_checks(
    evidence: Evidence, deployment: Deployment, dsn: str, options: CheckOptions, progress: Progress
) -> Evidence:
    from cachectl.stale.runner import Runner

    outcomes = []
    with Runner(dsn, options) as runner:
        for each in evidence.config.stale_checks:
            outcomes.append(runner.run(deployment, each, progress).outcome)
            if outcomes[-1].interrupted:
                raise KeyboardInterrupt
    return replace(evidence, stale=outcomes)


def with_edge(evidence: Evidence, today: datetime.date, progress: Progress) -> Evidence:
    from cachectl.edge.judge import judge_pages
    from cachectl.edge.probe import probe_all
    from cachectl.servers.http import HttpOptions

    pages = probe_all(evidence.config.edge_urls or (), HttpOptions(), progress)
    return replace(evidence, edge=judge_pages(pages, evidence.config, today))


def _template(table: str, columns: Sequence[str], families: list[Family]) -> tuple[str, bool]:
    """From the family that ends in the table's name and its key; and whether that is cache."""
    name = table.lower()
    names = "|".join(map(re.escape, (name, name.removesuffix("s"), re.sub("ies$", "y", name))))
    named = re.compile(rf"(?i)(?:[\w:.-]*:)?(?:{names})(?:[^\w*{{}}\\]\*|_\*){{{len(columns)}}}")
    fitting = [family for family in families if named.fullmatch(family.pattern)]
    pattern = fitting[0].pattern if fitting else ":".join([name, *"*" * len(columns)])
    fields = iter(columns)
    template = re.sub(r"\*", lambda _: f"{{{next(fields, '')}}}", pattern)
    return template, len(fitting) == 1 and fitting[0].droppable


def with_exporter(evidence: Evidence, url: str, timeout_s: float) -> Evidence:
    try:
        with urllib.request.urlopen(url, timeout=timeout_s) as response:
            metrics = response.read(_MOST_METRICS_BYTES)
    except (OSError, ValueError, HTTPException) as error:
        # Not its text, which can quote the URL and a password in it.
        why = getattr(error, "reason", None) or type(error).__name__
        return replace(evidence, exporter_problem=f"cannot be read ({why})")
    evidence = replace(evidence, exported_setup_fault=bool(_SETUP_FAULT.search(metrics)))
    if b"\ncachectl_hitrate_up 0" in metrics:
        return replace(evidence, exporter_problem="says that its last sample failed")
    found = _BY_FAMILY.search(metrics)
    return replace(evidence, exporter_problem=None if found else "has no hits by family")
