"""Finds the ids that look like words, by comparing the shapes that share a prefix.

Shapes form a tree with a level for each `:`. Where a level has a crowd of siblings that all
continue alike, they are values (user names, slugs, tenants) and fold into one wildcard.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median

from cachectl.keynames.words import ID, OPEN, TEXT
from cachectl.keyspace.affixes import resolve_numbers, resolve_stems, templates_for
from cachectl.keyspace.classify import role_of

_LARGE_CROWD = 200
_WILDCARD = re.compile(rb"[\xfd-\xff]")
_HAS_WORD = re.compile(rb"(?<![A-Za-z])[A-Za-z]++(?!\xfd)|[\x80-\xf7]")
_ODD_WORD = re.compile(rb"[a-z][A-Z]|[A-Za-z]{16}")
_CODE = re.compile(rb"[a-z]{2}(?:[-_][A-Za-z]{2})?|[A-Z]{2,3}")  # locales, countries, currencies
# Many different things continue with these, where one thing's many tenants continue with others.
_COMMON_SEQUEL = re.compile(rb"(?:id|pk|list|all|count|detail|page|lock|meta|v\d+|by.*)\xff?")
# How a branch continues, when not with a word.
_ENDS, _ONLY_IDS = b"", ID


@dataclass(slots=True)
class _Entry:
    segments: list[bytes]
    keys: int


@dataclass(slots=True)
class _Branch:
    entries: list[_Entry] = field(default_factory=list)
    keys: int = 0
    sequels: set[bytes] = field(default_factory=set)
    rare: bool = False  # names a few fixed keys, not a population


def group(keys_by_shape: Mapping[bytes, int], *, final: bool) -> dict[bytes, bytes]:
    """Each shape's family. Until `final`, only large crowds fold: more keys may tell more."""
    entries = {shape: _Entry(shape.split(b":"), keys) for shape, keys in keys_by_shape.items()}
    pending = [(list(entries.values()), 0)] if entries else []
    while pending:
        siblings, depth = pending.pop()
        branches = _branches(siblings, depth)
        if final or len(branches) >= _LARGE_CROWD:
            branches = _renamed(branches, resolve_numbers(branches), depth)
            stems = resolve_stems({name: branch.keys for name, branch in branches.items()})
            branches = _renamed(branches, stems, depth)
            branches = _renamed(branches, _fold(branches, depth, final), depth)
        for branch in branches.values():
            deeper = [entry for entry in branch.entries if len(entry.segments) > depth + 1]
            # A lone name with no wildcard has nothing to fold.
            if len(deeper) > 1 or any(_WILDCARD.search(b"".join(e.segments)) for e in deeper):
                pending.append((deeper, depth + 1))
    return {shape: b":".join(entry.segments) for shape, entry in entries.items()}


def _branches(entries: list[_Entry], depth: int) -> dict[bytes, _Branch]:
    branches: dict[bytes, _Branch] = defaultdict(_Branch)
    for entry in entries:
        branch = branches[entry.segments[depth]]
        branch.entries.append(entry)
        branch.keys += entry.keys
        branch.sequels.add(_sequel(entry.segments[depth + 1 :]))
    for branch in branches.values():
        branch.rare = branch.keys <= 2 or (
            branch.keys <= 24
            and branch.keys <= 2 * len({tuple(e.segments[depth:]) for e in branch.entries})
        )
    return dict(branches)


def _sequel(tail: list[bytes]) -> bytes:
    """The next word in the name, with a wildcard if there are ids around it."""
    for segment in tail:
        if _HAS_WORD.search(segment):
            return segment + ID if _WILDCARD.search(b"".join(tail)) else segment
    return _ONLY_IDS if tail else _ENDS


def _renamed(
    branches: dict[bytes, _Branch], names: dict[bytes, bytes], depth: int
) -> dict[bytes, _Branch]:
    if not names:
        return branches
    for old, new in names.items():
        for entry in branches[old].entries:
            entry.segments[depth] = new
    return _branches([entry for branch in branches.values() for entry in branch.entries], depth)


def _fold(branches: dict[bytes, _Branch], depth: int, final: bool) -> dict[bytes, bytes]:
    """New names for the siblings that are values."""
    path = next(iter(branches.values())).entries[0].segments[:depth]
    hosts = {name: branch for name, branch in branches.items() if _WILDCARD.search(name)}
    named = {name: branch for name, branch in branches.items() if _HAS_WORD.search(name)}
    known = [name for name in hosts if OPEN in name]
    crowd = _crowd(named, hosts, path, final) - set(known)
    large = len(crowd) >= _LARGE_CROWD or (depth > 0 and (OPEN in hosts or TEXT in hosts))
    if depth and final and (large or path[-1] in (OPEN, TEXT)):
        # Text with a colon in it leaves a few odd branches beside and below the crowd.
        crowd |= {
            name
            for name, branch in named.items()
            if branch.keys <= 2
            and not any(role_of(b":".join(e.segments[depth:])).marked for e in branch.entries)
        }
    if not (crowd or hosts):
        return {}
    known += [n.replace(ID, OPEN) for n, host in hosts.items() if host.keys >= 8 and n not in crowd]

    def kind(segment: bytes) -> str:
        return role_of(b":".join([*path, segment])).kind

    plain = kind(OPEN)
    marked = sorted(name for name in crowd if kind(name) != plain)
    names = templates_for(sorted(crowd.difference(marked)), known, first=depth == 0)
    templates = templates_for(marked, [each for each in known if kind(each) != plain], first=True)
    sizes = Counter(templates.values())
    for name, template in templates.items():
        # In a search or a slug, "lock" is a word like any other, unless many end in it.
        prose = large and depth > 0 and (TEXT in hosts or b"-" in name)
        usual = template in hosts or sizes[template] >= 0.01 * len(crowd)
        if kind(template) == kind(name) and (usual or not prose):
            names[name] = template
        elif prose:
            names[name] = OPEN
    if final:
        strays = _strays(hosts, named).items()
        names = {old: new for old, new in strays if kind(old) == kind(new)} | names
    return names


def _crowd(
    named: dict[bytes, _Branch], hosts: dict[bytes, _Branch], path: list[bytes], final: bool
) -> set[bytes]:
    by_sequel: dict[bytes, list[bytes]] = defaultdict(list)
    for name, branch in named.items():
        for sequel in branch.sequels:
            by_sequel[sequel].append(name)
    folded = {sequel for name, host in hosts.items() if OPEN in name for sequel in host.sequels}
    after_ids = hosts[ID].sequels if ID in hosts else set()
    shared = [len(n) for s, n in by_sequel.items() if s not in (_ENDS, _ONLY_IDS) and len(n) >= 8]
    tenants = len(shared) >= 2 and sum(shared) >= 40
    crowd: set[bytes] = set()
    for sequel, names in by_sequel.items():
        worded = sequel not in (_ENDS, _ONLY_IDS)
        if len(names) >= (100 if path else _LARGE_CROWD):
            crowd.update(names if worded else _without_outliers(names, named))
        if not final:
            continue
        if worded and len(names) >= 30 and not _COMMON_SEQUEL.fullmatch(sequel):
            crowd.update(names)
        if worded and ((tenants and len(names) >= 8) or (path and sequel in folded)):
            crowd.update(names)
        rare = [name for name in names if named[name].rare]
        seen_before = path and (sequel in folded or (worded and sequel in after_ids))
        if seen_before or len(rare) >= _rare_crowd_size(sequel, path):
            crowd.update(rare)
        codes = [name for name in names if _CODE.fullmatch(name)]
        if len(codes) >= (6 if path else 16):
            crowd.update(codes)
    return crowd


def _rare_crowd_size(sequel: bytes, path: list[bytes]) -> int:
    """How many rare siblings are too many to be names that a programmer chose."""
    if sequel == _ONLY_IDS:
        return 32 if path else _LARGE_CROWD
    if sequel.endswith(ID) or any(map(_WILDCARD.search, path)):
        return 16
    if sequel == _ENDS:
        return 5 if path else 16
    return 4 if path else 8


def _without_outliers(names: list[bytes], branches: dict[bytes, _Branch]) -> list[bytes]:
    """`cache:product:*` is not one of the thousand `cache:<user name>:*`."""
    sizes = [branches[name].keys for name in names]
    limit = max(50 * median(sizes), 0.02 * sum(sizes))
    return [name for name, size in zip(names, sizes, strict=True) if size < limit]


def _strays(hosts: dict[bytes, _Branch], named: dict[bytes, _Branch]) -> dict[bytes, bytes]:
    """A few random ids spell a word by chance: `abc-*` among many `*`."""
    names: dict[bytes, bytes] = {}
    suspects = hosts | {name: branch for name, branch in named.items() if _ODD_WORD.search(name)}
    for name, host in sorted(hosts.items(), key=lambda item: -item[1].keys)[:20]:
        start, *_, end = _WILDCARD.split(name)
        if len(start) + len(end) + 1 != len(name):
            continue
        limit = min(host.keys / 20, max(2, host.keys / 2000))
        for other, stray in suspects.items():
            fits = other.startswith(start) and other.endswith(end) and stray.sequels <= host.sequels
            if fits and stray.keys <= limit and len(start) >= len(names.get(other, b"")) - 1:
                names[other] = name
    return names


def catchall_of(shape: bytes) -> bytes:
    return shape.partition(b":")[0] + b":" + OPEN


def coarsen(keys_by_shape: Mapping[bytes, int], limit: int) -> dict[bytes, bytes]:
    """At most `limit` families. The smallest join their first segment, or else the rest."""
    if len(keys_by_shape) <= limit:
        return {shape: shape for shape in keys_by_shape}
    ranked = sorted(keys_by_shape, key=lambda s: (not role_of(s).marked, -keys_by_shape[s], s))
    kept, rest = ranked[: limit * 3 // 4], ranked[limit * 3 // 4 :]
    parents = {shape: catchall_of(shape) for shape in rest if b":" in shape}
    common = dict(Counter(parents.values()).most_common(limit - len(kept) - 1))
    return {shape: shape for shape in kept} | {
        shape: parents[shape] if parents.get(shape) in common else OPEN for shape in rest
    }
