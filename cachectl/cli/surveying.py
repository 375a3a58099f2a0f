"""Examines the keyspace with this run's options, showing progress."""

from cachectl.audit.collect import collect
from cachectl.audit.snapshot import Snapshot
from cachectl.cli.invocation import Invocation
from cachectl.errors import CannotFinish
from cachectl.keyspace.summary import Keyspace
from cachectl.keyspace.survey import DEFAULT_SAMPLE, SurveyOptions, survey
from cachectl.report.progress import ProgressLine
from cachectl.servers.topology import Deployment


def take_snapshot(
    run: Invocation, deployment: Deployment, sample: int | None, observe_s: float | None
) -> Snapshot:
    traffic = None
    if observe_s:
        from cachectl.cli.observing import Observing

        traffic = Observing(run, observe_s)(deployment)
        if traffic.interrupted:
            raise KeyboardInterrupt
    options = SurveyOptions(sample, run.option("max_load"), run.config.families)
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
    options = SurveyOptions(sample, run.option("max_load"), run.config.families)
    with ProgressLine("Examining") as progress:
        keyspace = survey(deployment, options, progress)
    if keyspace.interrupted:
        raise KeyboardInterrupt
    return keyspace
