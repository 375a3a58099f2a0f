"""Gathers for every command, with this run's options, progress and consent."""

from cachectl.audit.collect import collect
from cachectl.audit.snapshot import Snapshot
from cachectl.cli.invocation import Invocation
from cachectl.errors import CannotFinish
from cachectl.keyspace.summary import Keyspace
from cachectl.keyspace.survey import DEFAULT_SAMPLE, SurveyOptions, survey
from cachectl.protocol.address import Endpoint
from cachectl.report.progress import ProgressLine
from cachectl.servers.topology import Deployment
from cachectl.traffic.document import consent_plan
from cachectl.traffic.measure import MeasureOptions, Wanted, measure
from cachectl.traffic.result import Traffic


class Observing:
    """Asks at most once, however many samples are taken."""

    def __init__(self, run: Invocation, duration_s: float, method: Wanted = "best") -> None:
        self._run = run
        self._options = MeasureOptions(
            duration_s, method, run.options.max_load, run.config.families
        )
        self._agreed: bool | None = True if run.options.yes else None

    def __call__(self, deployment: Deployment) -> Traffic:
        return measure(deployment, self._options, self._ask)

    def _ask(self, changes: dict[Endpoint, str]) -> bool:
        if changes and self._agreed is None:
            run, plan = self._run, consent_plan(changes, self._run.pasteable)
            if self._options.method == "exact":  # there is nothing to fall back on
                self._agreed = run.consent("Go ahead?", {"command": "hitrate"}, plan)
            else:
                self._agreed = run.offer("Go ahead? Otherwise the rates are estimated", plan)
        return bool(self._agreed)


def take_snapshot(
    run: Invocation, deployment: Deployment, sample: int | None, observe_s: float | None
) -> Snapshot:
    traffic = None
    if observe_s:
        traffic = Observing(run, observe_s)(deployment)
        if traffic.interrupted:
            raise KeyboardInterrupt
    options = SurveyOptions(sample, run.options.max_load, run.config.families)
    with ProgressLine("Examining") as progress:
        return collect(deployment, run.pasteable, options, progress, traffic)


def take_whole_snapshot(
    run: Invocation,
    deployment: Deployment,
    sample: int | None = DEFAULT_SAMPLE,
    observe_s: float | None = None,
) -> Snapshot:
    """For a command that has no use for a partial one."""
    snapshot = take_snapshot(run, deployment, sample, observe_s)
    if snapshot.keyspace.interrupted:
        raise KeyboardInterrupt
    if snapshot.keyspace.failure:
        raise CannotFinish(snapshot.keyspace.failure)
    return snapshot


def examine(run: Invocation, deployment: Deployment, sample: int) -> Keyspace:
    options = SurveyOptions(sample, run.options.max_load, run.config.families)
    with ProgressLine("Examining") as progress:
        keyspace = survey(deployment, options, progress)
    if keyspace.interrupted:
        raise KeyboardInterrupt
    return keyspace
