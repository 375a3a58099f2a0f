"""The loads that the current code runs inside, and what each learns of the reads within it."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter

from cachectl.client.databases.watch import Watch


@dataclass(eq=False)
class RunningLoad:
    loader: object  # of which cache
    keys: set[str]
    watch: Watch
    began: float = field(default_factory=perf_counter)  # with its locks already held
    inherited: dict[str, bytes] = field(default_factory=dict)  # the version of each tag
    context: dict[str, set[str]] = field(default_factory=dict)  # see `Spec.context`
    outdated: bool = False  # something that it read may be older than an eviction
    running: bool = True
    pid: int = field(default_factory=os.getpid)


LOADS: ContextVar[tuple[RunningLoad, ...]] = ContextVar("cachectl_loads", default=())
# While it is set, reads call their loaders and leave Redis alone.
BYPASS = ContextVar("cachectl_bypass", default=False)


def enclosing_loads() -> Sequence[RunningLoad]:
    """From the outermost. A task or a process that a loader started can outlive it."""
    loads = LOADS.get()
    return [load for load in loads if load.running and load.pid == os.getpid()] if loads else ()


def pass_on_context(loads: Sequence[RunningLoad], context: Mapping[str, str]) -> None:
    for load in loads:
        for name, part in context.items():
            load.context.setdefault(name, set()).add(part)


def lacks_context(load: RunningLoad, key: str, fields: Collection[str] | None) -> bool:
    """Whether it read a tenant's or a language's entry, and its own key could be anyone's."""
    if fields is not None:
        return not load.context.keys() <= set(fields)
    spelled = (re.escape(part) for parts in load.context.values() for part in parts)
    return not all(re.search(rf"(?<![^\W_]){part}(?![^\W_])", key) for part in spelled)


def pass_on_tags(loads: Sequence[RunningLoad], versions: Mapping[str, bytes] | None) -> None:
    """None is for tags whose versions could not be had."""
    for load in loads:
        if versions is None:
            load.outdated = True
            continue
        for key, version in versions.items():
            if load.inherited.setdefault(key, version) != version:
                load.outdated = True
