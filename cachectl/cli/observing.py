"""Consent to observe traffic, which `hitrate`, `audit` and `checklist` ask for in the same way."""

from cachectl.cli.invocation import Invocation
from cachectl.servers.address import Endpoint
from cachectl.servers.topology import Deployment
from cachectl.traffic.document import consent_plan
from cachectl.traffic.measure import Options, Wanted, measure
from cachectl.traffic.result import Traffic


class Observing:
    """Asks at most once, however many samples are taken."""

    def __init__(self, run: Invocation, duration_s: float, method: Wanted = "best") -> None:
        self._run = run
        self._options = Options(duration_s, method, run.option("max_load"), run.config.families)
        self._agreed: bool | None = True if run.option("yes") else None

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
