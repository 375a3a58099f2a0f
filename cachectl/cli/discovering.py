"""A discovery for any command, with this run's options and progress."""

from collections.abc import Collection

from cachectl.cli import billing
from cachectl.cli.invocation import Invocation
from cachectl.discover.result import Discovery
from cachectl.discover.search import DiscoveryOptions, discover
from cachectl.keyspace.survey import DEFAULT_SAMPLE
from cachectl.report.progress import ProgressLine
from cachectl.servers.postgres import Connection
from cachectl.servers.topology import Deployment
from cachectl.stale.runner import DEFAULT_TIMEOUT_S


def options_of(
    run: Invocation,
    *,
    sample: int | None = None,
    timeout_s: float | None = None,
    ignored: Collection[str] = (),
) -> DiscoveryOptions:
    usual = billing.SAMPLE if billing.bills(run.provider) else DEFAULT_SAMPLE
    limits = sample or usual, run.options.max_load, timeout_s or DEFAULT_TIMEOUT_S
    return DiscoveryOptions(*limits, run.config.families, ignored)


def cost_of(run: Invocation, options: DiscoveryOptions, more_for_a_key: int = 0) -> str | None:
    return billing.cost(run.provider, (billing.FOR_A_DISCOVERY + more_for_a_key) * options.sample)


def discover_with(deployment: Deployment, db: Connection, options: DiscoveryOptions) -> Discovery:
    with ProgressLine("Discovering", "families") as progress:
        return discover(deployment, db, options, progress)
