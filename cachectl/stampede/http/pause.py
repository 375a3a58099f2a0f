"""Freezes Redis for a few seconds, and tells what that did to the requests.

The server ends a CLIENT PAUSE by its own clock, so nothing here has to survive to undo it.
"""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from cachectl.errors import CannotFinish
from cachectl.protocol.faults import Refusal
from cachectl.servers.topology import Deployment, Node
from cachectl.stampede.messages import Exchange
from cachectl.traffic.measure import join_replicas


@dataclass(frozen=True)
class PauseEffect:
    seconds: float
    requests: int  # that began during it
    errors: int  # of those
    held: int  # that began in its first half, and had no answer until it was over
    p50_ms: float | None
    p50_before_ms: float
    errors_after: int


@contextmanager
def pausable(deployment: Deployment) -> Iterator[list[Node]]:
    """Every node that could answer a read."""
    replicas, unreached = join_replicas(deployment)
    try:
        if unreached:
            raise CannotFinish("a replica cannot be reached, so it could not be paused")
        nodes = [*deployment.nodes, *replicas]
        pause(nodes, 0)  # so that a refusal comes before any load, and before any node is paused
        yield nodes
    finally:
        for node in replicas:
            node.close()


def pause(nodes: Sequence[Node], seconds: float) -> tuple[float, float]:
    """From when, and until when, all of them are paused."""
    asked_at = time.monotonic()
    for node in nodes:
        reply = node.link.attempt("CLIENT", "PAUSE", round(seconds * 1000))
        if isinstance(reply, Refusal):
            raise CannotFinish(f"cannot pause {node.endpoint}: {reply.reason('CLIENT PAUSE')}")
    return time.monotonic(), asked_at + seconds


def effect_of(
    seconds: float, span: tuple[float, float], answers: Sequence[Exchange], p50_before_ms: float
) -> PauseEffect:
    began_at, ended_at = span
    during = [each for each in answers if began_at <= each.began_at < ended_at]
    early = (each for each in during if each.began_at < (began_at + ended_at) / 2)
    # Later ones would be helped by the end of the pause.
    waits_ms = [(each.ended_at - each.began_at) * 1000 for each in during[: len(during) // 2 + 1]]
    return PauseEffect(
        seconds,
        len(during),
        sum(each.failed for each in during),
        sum(each.ended_at >= ended_at for each in early),
        round(statistics.median(waits_ms), 3) if waits_ms else None,
        p50_before_ms,
        sum(each.failed for each in answers if each.began_at >= ended_at),
    )
