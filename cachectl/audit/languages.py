"""Finds the observed families that a program in another language writes: Python is no fix there."""

import contextlib

from cachectl import values
from cachectl.errors import CannotFinish
from cachectl.keynames import globs
from cachectl.keynames.frameworks import convention_of
from cachectl.keyspace.inner_expiry import ValueLooks
from cachectl.keyspace.summary import FamilySummary, Keyspace
from cachectl.servers.topology import Deployment
from cachectl.traffic.result import Traffic

_PYTHON = "Python"
_MOST_FAMILIES, _LOOKED_AT = 30, 2
# By how the name of a layer of the value starts.
_OF_FORMATS = {
    _PYTHON: ("pickle", "cachelib entry", "dogpile entry", "cachectl entry"),
    "Ruby": ("Marshal", "Rails entry"),
    "PHP": ("PHP serialize", "igbinary", "Symfony item"),
    "JavaScript": ("Keyv entry", "V8 serialization"),
    "Java": ("Java serialization",),
    ".NET": (".NET BinaryFormatter",),
}
# Any other in frameworks.toml is Python's.
_OF_FRAMEWORKS = {
    "Ruby": ("Rails", "Rack::Attack", "Sidekiq"),
    "PHP": ("Laravel", "Symfony", "Magento"),
    "JavaScript": ("BullMQ", "connect-redis"),
    "Java": ("Spring Session", "Redisson"),
    "Go": ("Asynq",),
}


def other_languages(
    deployment: Deployment, keyspace: Keyspace, observed: Traffic, max_load: float
) -> dict[str, str]:
    """By pattern. It reads a few values of the families that were seen to be used."""
    used = [each.family.pattern for each in observed.families if not each.family.role.marked]
    stored = {stats.pattern: stats for stats in keyspace.families}
    known = {pattern: _by_name(stats) for pattern, stats in stored.items()}
    looks = ValueLooks(deployment, max_load)
    with contextlib.suppress(CannotFinish):
        for pattern in [each for each in used if each in stored][:_MOST_FAMILIES]:
            known[pattern] = known[pattern] or _by_values(stored[pattern], looks)
    # Plain JSON shows no language, and a key that is never stored has no value. Its neighbours may.
    around = set(filter(None, known.values()))
    usual = None if _PYTHON in around else min(around, default=None)
    found = {pattern: known.get(pattern) or usual for pattern in used}
    return {pattern: each for pattern, each in found.items() if each and each != _PYTHON}


def _by_name(stats: FamilySummary) -> str | None:
    if stats.library_entries:
        return _PYTHON
    examples = [key.name for key in stats.examples]
    row = convention_of(globs.to_shape(stats.pattern), examples, stats.types)
    if row is None or row.loose:
        return None
    return next((each for each, own in _OF_FRAMEWORKS.items() if row.framework in own), _PYTHON)


def _by_values(stats: FamilySummary, looks: ValueLooks) -> str | None:
    names = [key.name for key in stats.examples if key.type == "string"][:_LOOKED_AT]
    strings = (raw for _, look, own in looks.by_node(names) for raw in look.strings(own))
    layers = (name for raw in strings if isinstance(raw, bytes) for name in values.read(raw).layers)
    found = (each for name in layers for each, own in _OF_FORMATS.items() if name.startswith(own))
    return next(found, None)
