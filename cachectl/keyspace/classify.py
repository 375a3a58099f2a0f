"""Decides each family's kind. Data is not cache until evidence says so.

In order of weight: the config, a framework's naming, entries of our own library, words in the
name, types, observed traffic, and TTLs.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from cachectl.config import DeclaredFamily
from cachectl.keynames import globs
from cachectl.keynames.frameworks import convention_of
from cachectl.keynames.kinds import Basis, Family, Role
from cachectl.keynames.markers import ends_in_secret_marker, is_lock_of_a_name, marker_in
from cachectl.keynames.vocabulary import without_idle_words
from cachectl.protocol.names import COUNTER_PREFIX, OWN_PREFIX

if TYPE_CHECKING:  # it loads numpy, which masking a name does not need
    from cachectl.keyspace.summary import FamilySummary

NEARLY_ALL = 0.95
_ENOUGH_EVENTS = 10
_LONGEST_LOCK_BYTES = 300
_NO_EVIDENCE = "nothing shows whether its keys can be loaded again"
_LIBRARY = "its keys are entries of cachectl.client"
_RANDOM_ID = re.compile(rb"[\w+/=-]{16,}\Z")


@dataclass(frozen=True)
class Usage:
    """What observed traffic did to a family."""

    fills: int  # values stored whole after a miss
    other_writes: int
    changes: int  # commands that build on the old value, such as INCR and LPOP


def _named(
    pattern: str, shape: bytes, examples: Sequence[bytes] = (), types: Collection[str] = ()
) -> Family:
    if shape.startswith(COUNTER_PREFIX):
        return Family(pattern, Role.STATE, "framework", "counts that are yet to be flushed")
    if shape.startswith(OWN_PREFIX):
        return Family(pattern, Role.OWN, "framework", "cachectl's own keys")
    row = convention_of(shape, examples, types)
    if row and not (row.role is Role.CACHE and is_lock_of_a_name(shape)):
        evidence = f"named like the {row.role.value.replace('-', ' ')} keys of {row.framework}"
        return Family(pattern, row.role, "framework", evidence, certain=not row.loose)
    if marker := marker_in(shape):
        role, word = marker
        return Family(pattern, role, "word", f"its name has the word '{word}'", certain=False)
    return Family(pattern, Role.UNKNOWN, "none", _NO_EVIDENCE, certain=False)


@lru_cache(maxsize=4096)
def role_of(shape: bytes) -> Role:
    """As far as a name alone shows it."""
    return _role_of_telling_words(without_idle_words(shape))


@lru_cache(maxsize=4096)
def _role_of_telling_words(shape: bytes) -> Role:
    return _named("", shape).role


def named_family(pattern: str) -> Family:
    """As far as its name alone shows it."""
    return _named(pattern, globs.to_shape(pattern))


def declared_family(declared: DeclaredFamily) -> Family:
    family = replace(
        named_family(declared.pattern),
        declared=True,
        no_ttl_reason=declared.no_ttl_reason,
        no_evict_reason=declared.no_evict_reason,
    )
    if not declared.kind:
        return family
    role = family.role if family.kind == declared.kind else Role(declared.kind)
    return replace(family, role=role, basis="config", evidence="the config says so", certain=True)


def library_family(pattern: str) -> Family:
    return Family(pattern, Role.CACHE, "library", _LIBRARY)


def classified(stats: "FamilySummary", usage: Usage | None = None) -> "FamilySummary":
    """`stats` with its family judged anew, from all that is now known."""
    old = stats.family
    if old.basis == "config":
        return stats
    examples = [key.name for key in stats.examples]
    family = _named(old.pattern, globs.to_shape(old.pattern), examples, stats.types)
    if family.basis != "framework":
        family = _from_keys(family, stats, usage)
    elif family.role is Role.CACHE and not family.certain:
        family = replace(family, certain=_expires_like_cache(stats))
    family = replace(
        family,
        declared=old.declared,
        no_ttl_reason=old.no_ttl_reason,
        no_evict_reason=old.no_evict_reason,
    )
    return replace(stats, family=family)


def _expires_like_cache(stats: "FamilySummary") -> bool:
    marked = marker_in(globs.to_shape(stats.pattern))
    return bool(stats.examined) and not (stats.without_ttl or stats.ttl_given or marked)


def _from_keys(family: Family, stats: "FamilySummary", usage: Usage | None) -> Family:
    def found(role: Role, basis: Basis, evidence: str, *, certain: bool = True) -> Family:
        return Family(family.pattern, role, basis, evidence, certain)

    if stats.library_entries:
        return library_family(family.pattern)
    if family.basis == "word":
        if support := _support(family, stats):
            return found(family.role, "word", f"{family.evidence}, and {support}")
        # What never expires is no copy.
        lasting = family.role is Role.SESSION_COPY and stats.without_ttl == stats.keys
        return replace(family, role=Role.TOKEN) if lasting else family
    if "stream" in stats.types:
        return found(Role.QUEUE, "type", "it holds streams")
    alone = stats.examined == 1 and "*" not in family.pattern
    if alone and list(stats.types) == ["list"] and (stats.without_ttl or stats.ttl_given):
        return found(Role.QUEUE, "type", "it is a single list that was written with no TTL")
    if usage and (used := by_usage(family, usage)).basis == "traffic":
        return used
    if stats.ttl_given:
        return replace(family, evidence="its TTLs were set by rejitter, not by the application")
    if stats.fields_expire:
        return found(Role.CACHE, "ttl", "its hashes' fields have a TTL", certain=False)
    # Keys of another type that last are another writer's, however few.
    expiring_types = {key.type for key in stats.examples_with_ttl}
    one_writer = all(key.type in expiring_types for key in stats.examples_without_ttl)
    if stats.examined and one_writer and stats.without_ttl <= (1 - NEARLY_ALL) * stats.keys:
        evidence = "nearly all its keys have a TTL, and nothing marks it as state"
        return found(Role.CACHE, "ttl", evidence, certain=False)
    return family


def by_usage(family: Family, usage: Usage) -> Family:
    """What traffic shows of a family whose name shows nothing."""
    if family.basis != "none":
        return family
    writes = usage.fills + usage.other_writes + usage.changes
    if usage.changes >= max(_ENOUGH_EVENTS, writes / 2):
        evidence = "its values were seen to be changed in place"
        return replace(family, role=Role.STATE, basis="traffic", evidence=evidence, certain=True)
    if usage.fills >= max(_ENOUGH_EVENTS, 0.9 * writes):
        # A cart that is made on first use looks the same.
        evidence = "its keys were seen to be written after a miss"
        return replace(family, role=Role.CACHE, basis="traffic", evidence=evidence, certain=False)
    return family


def _support(family: Family, stats: "FamilySummary") -> str | None:
    """What the keys show that bears the word out."""
    if family.role is Role.QUEUE and set(stats.types) & {"list", "stream", "zset"}:
        return "it holds lists, streams or sorted sets"
    if family.role is Role.LOCK and stats.examples_with_ttl:
        small = all(
            (key.bytes or 0) <= _LONGEST_LOCK_BYTES + len(key.name) for key in stats.examples
        )
        named = is_lock_of_a_name(globs.to_shape(family.pattern)) or ":lock:" in family.pattern
        if small and named and list(stats.types) == ["string"]:
            return "it holds short strings that expire"
    if family.role in (Role.SESSION, Role.TOKEN, Role.DENYLIST) and family.pattern.endswith("*"):
        before_id = globs.to_shape(family.pattern).rstrip(b"\xff:_.-")
        if ends_in_secret_marker(before_id) and all(
            _RANDOM_ID.search(k.name) for k in stats.examples
        ):
            return "a long token follows it"
    return None
