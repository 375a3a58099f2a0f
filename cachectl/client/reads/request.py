"""What a caller asks for. Nothing here changes once the read has begun."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from cachectl.client.guard.bloom_guard import GuardedId
from cachectl.client.values.forms import Form


@dataclass(slots=True)
class Spec:
    """How the entry under a key is read and stored."""

    form: Form
    tags: tuple[str, ...] = ()  # their records' keys
    family: str | None = None
    id_of: Callable[[str], GuardedId] | None = None  # by key, for a Bloom filter to judge
    has_odd_id: Callable[[str], bool] | None = None
    context: Collection[str] = ()  # the names of the key's fields that come from `context=`


@dataclass(slots=True)
class Request:
    loader: Callable[..., Any]
    spec: Spec
    ttl_s: float
    timeout_s: float
    background: bool  # the loader needs nothing of its caller's thread or task
    batch: bool = False  # the loader takes the missing keys, and returns a dict
    own_specs: Mapping[str, Spec] | None = None  # of the keys that a function's `.key` made
    has_missed: bool = False  # the caller has just read the key itself
    always_answers: bool = False  # where the cache would raise, the caller runs its loader

    def spec_of(self, key: str) -> Spec:
        return self.own_specs.get(key, self.spec) if self.own_specs else self.spec
