"""The loads that the current code runs inside, and what each learns of the reads within it."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter

from cachectl.client.databases.watch import Watch
from cachectl.protocol.reasons import Reason


@dataclass(eq=False)
class RunningLoad:
    loader: object  # of which cache
    keys: set[str]
    watch: Watch
    began: float = field(default_factory=perf_counter)  # with its locks already held
    inherited: dict[str, bytes] = field(default_factory=dict)  # the version of each tag
    context: set[str] = field(default_factory=set)  # the `context=` fields of what it read
    outdated: bool = False  # something that it read may be older than an eviction
    made_a_call_without_a_key: bool = False
    running: bool = True
    pid: int = field(default_factory=os.getpid)

    def why_unshared(self, own_context: Collection[str]) -> Reason | None:
        """Whether its value depends on more than a key with these `context=` fields says."""
        if self.made_a_call_without_a_key:
            return Reason.NO_KEY
        return None if self.context.issubset(own_context) else Reason.MISSING_CONTEXT


LOADS: ContextVar[tuple[RunningLoad, ...]] = ContextVar("cachectl_loads", default=())
# While it is set, reads call their loaders and leave Redis alone.
BYPASS = ContextVar("cachectl_bypass", default=False)


def enclosing_loads() -> Sequence[RunningLoad]:
    """From the outermost. A task or a process that a loader started can outlive it."""
    loads = LOADS.get()
    return [load for load in loads if load.running and load.pid == os.getpid()] if loads else ()


def pass_on_context(loads: Sequence[RunningLoad], fields: Collection[str]) -> None:
    for load in loads:
        load.context.update(fields)


def pass_on_tags(loads: Sequence[RunningLoad], versions: Mapping[str, bytes] | None) -> None:
    """None is for tags whose versions could not be had."""
    for load in loads:
        if versions is None:
            load.outdated = True
            continue
        for key, version in versions.items():
            if load.inherited.setdefault(key, version) != version:
                load.outdated = True
