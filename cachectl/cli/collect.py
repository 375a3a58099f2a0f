"""Gathers for every command, with this run's options, progress and consent."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal

import click

from cachectl.audit.collect import collect
from cachectl.audit.snapshot import Snapshot
from cachectl.cli import billing
from cachectl.cli.invocation import Invocation
from cachectl.errors import CannotFinish, Exit
from cachectl.keyspace.summary import Keyspace
from cachectl.keyspace.survey import DEFAULT_SAMPLE, SurveyOptions, count_keys, survey
from cachectl.report.progress import ProgressLine
from cachectl.servers.interrupts import deferred_interrupt
from cachectl.servers.topology import Deployment
from cachectl.traffic.curve.result import Curve
from cachectl.traffic.curve.watch import watch_curve, why_no_curve
from cachectl.traffic.document import consent_plan
from cachectl.traffic.measure import MeasureOptions, Session, Wanted, flag_changes, measure
from cachectl.traffic.permission import FlagChanges
from cachectl.traffic.result import Traffic

Sample = int | Literal["usual"] | None  # None examines every key
_BESIDE_THE_PROBES = 100  # commands


class Observing:
    """Asks at most once, however many samples are taken."""

    def __init__(
        self,
        run: Invocation,
        duration_s: float,
        method: Wanted = "best",
        *,
        by_client: bool = False,
        with_history: bool = False,
    ) -> None:
        self._run, self._command = run, click.get_current_context().info_name
        self._options = MeasureOptions(
            duration_s, method, run.options.max_load, run.config.families, by_client, with_history
        )
        self._agreed: bool | None = True if run.options.yes else None

    def __call__(self, deployment: Deployment, session: Session | None = None) -> Traffic:
        with contextlib.nullcontext(session) if session else Session() as used:
            return measure(deployment, self._options, self._ask, used)

    def curve(self, deployment: Deployment) -> Curve:
        """Ctrl-C ends it early, with what it has."""
        options = self._options
        with deferred_interrupt() as interrupt, ProgressLine("Observing", "seconds") as progress:
            began = time.monotonic()

            def stopped() -> bool:
                progress(int(time.monotonic() - began), int(options.duration_s))
                return interrupt.is_set()

            return watch_curve(deployment, options.duration_s, options.max_load, self._ask, stopped)

    def with_curve(self, deployment: Deployment) -> tuple[Traffic, Curve | None]:
        """The curve is drawn only of a server that has evicted keys."""
        evicts = any(node.info.number("evicted_keys") for node in deployment.nodes)
        if not evicts or why_no_curve(deployment):
            return self(deployment), None
        self.settle_consent(deployment)
        options, ended = self._options, threading.Event()
        with self._run.connect() as other, ThreadPoolExecutor(1) as thread:
            arguments = options.duration_s, options.max_load, self._ask, ended.is_set
            drawing = thread.submit(watch_curve, other, *arguments)
            try:
                traffic = self(deployment)
                if not traffic.interrupted:
                    drawing.exception()
            finally:
                ended.set()
            curve = drawing.result()
        if traffic.server_hits is None or traffic.server_misses is None:
            return traffic, curve
        hits, misses = (
            traffic.server_hits - curve.own_hits,
            traffic.server_misses - curve.own_misses,
        )
        return replace(traffic, server_hits=max(hits, 0), server_misses=max(misses, 0)), curve

    def settle_consent(self, deployment: Deployment) -> None:
        """Now, since later there may be no way to ask."""
        self._ask(self._changes(deployment))
        self._agreed = bool(self._agreed)

    def show_plan(self) -> Exit:
        run = self._run
        with run.connect() as deployment:
            changes = self._changes(deployment)
        data = {"command": self._command, "dry_run": True, "nodes_to_change": list(changes.before)}
        run.emit(data, lambda: consent_plan(changes, run.pasteable))
        return Exit.DONE

    def _changes(self, deployment: Deployment) -> FlagChanges:
        if self._options.method not in ("best", "exact"):
            return FlagChanges({}, frozenset())
        return flag_changes(deployment, causes=self._options.asks_causes)

    def _ask(self, changes: FlagChanges) -> bool:
        if changes.added and self._agreed is None:
            run, plan = self._run, consent_plan(changes, self._run.pasteable)
            # With these there is nothing to fall back on.
            if self._options.method == "exact" and changes.added & set("Em"):
                self._agreed = run.consent("Go ahead?", {"command": self._command}, plan)
            else:
                self._agreed = run.offer("Go ahead? If not, the report has less detail", plan)
        return bool(self._agreed)


def take_snapshot(
    run: Invocation,
    deployment: Deployment,
    sample: Sample,
    traffic: Traffic | None = None,
    curve: Curve | None = None,
) -> Snapshot:
    if traffic and traffic.interrupted:
        raise KeyboardInterrupt
    is_billed = billing.bills(deployment.provider)
    if sample == "usual":
        sample = billing.SAMPLE if is_billed else DEFAULT_SAMPLE
    if is_billed:
        keys = sum(map(count_keys, deployment.nodes))
        commands = billing.FOR_A_PROBE * min(keys, sample or keys) + _BESIDE_THE_PROBES
        click.echo(billing.cost(deployment.provider, commands), err=True)
    options = SurveyOptions(sample, run.options.max_load, run.config.families)
    with ProgressLine("Examining") as progress:
        return replace(collect(deployment, run.pasteable, options, progress, traffic), curve=curve)


def take_dump_snapshot(run: Invocation, path: Path, sample: int | None) -> Snapshot:
    from cachectl.audit.dump import collect_dump
    from cachectl.sandbox.dump import load_dump

    began, options = time.monotonic(), SurveyOptions(sample, families=run.config.families)
    with contextlib.ExitStack() as stack:
        with ProgressLine("Loading", "bytes") as progress:
            dump = stack.enter_context(load_dump(path, progress))
        with ProgressLine("Examining") as progress:
            snapshot = collect_dump(dump, str(path), run.pasteable, options, progress)
    return replace(snapshot, took_s=time.monotonic() - began)


def take_whole_snapshot(
    run: Invocation,
    deployment: Deployment,
    sample: Sample = "usual",
    traffic: Traffic | None = None,
    curve: Curve | None = None,
) -> Snapshot:
    """For a command that has no use for a partial one."""
    snapshot = take_snapshot(run, deployment, sample, traffic, curve)
    if snapshot.keyspace.interrupted:
        raise KeyboardInterrupt
    if snapshot.keyspace.failure:
        raise CannotFinish(snapshot.keyspace.failure)
    return snapshot


def examine(run: Invocation, deployment: Deployment, sample: int) -> Keyspace:
    if billing.bills(deployment.provider):
        sample = min(sample, billing.SAMPLE)
    options = SurveyOptions(sample, run.options.max_load, run.config.families)
    with ProgressLine("Examining") as progress:
        keyspace = survey(deployment, options, progress)
    if keyspace.interrupted:
        raise KeyboardInterrupt
    return keyspace
