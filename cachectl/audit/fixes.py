"""The commands that fixes are made of."""

import math
import re

from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.bloom.health import FilterHealth
from cachectl.findings import fix_lines
from cachectl.findings.fix_lines import Setting
from cachectl.keynames import globs
from cachectl.keyspace.summary import FamilySummary
from cachectl.protocol.filters.layout import Origin

_MIB = 1 << 20
_MOST_SPELLINGS = 4
_LOAD = "cache.get_or_load(key, load, ttl=300)"
# Each change to an application: with cachectl.client, and in words.
_CHANGES = {
    "share": (
        _LOAD,
        "on a miss, take a lock in Redis with SET NX and a TTL of a few seconds. The caller that "
        "gets it loads and stores the value. The others wait briefly, and read the key again.",
    ),
    "not-found": (
        _LOAD,
        "when there is no such row, store a marker under the key with a TTL of about 30 seconds, "
        "and treat that marker as not found. Delete the key when the row is created.",
    ),
    "evict": (
        "cache.invalidate(key)",
        "where a row changes, delete its key once the transaction has committed, and leave it to "
        "the next read to store the new value.",
    ),
}


def configure(node: NodeSnapshot, snapshot: Snapshot, **settings: object) -> list[str]:
    """The provider's own way; else CONFIG SET; else, where that is refused, redis.conf's lines."""
    pairs = [(name.replace("_", "-"), str(value)) for name, value in settings.items()]
    if provider := snapshot.paste.provider:
        return [provider.setting(*pair) for pair in pairs]
    if not node.takes_settings:
        return [Setting(f"{name} {value}") for name, value in pairs]
    return [snapshot.paste.redis_cli(node.endpoint, "CONFIG", "SET", *pair) for pair in pairs]


def in_application(snapshot: Snapshot, pattern: str, change: str) -> list[str]:
    """Python, unless the family's keys are those of another language."""
    python, words = _CHANGES[change]
    if language := snapshot.other_languages.get(pattern):
        return fix_lines.comment(f"In the {language} application: {words}")
    return fix_lines.undecided("In the application, with cachectl.client:", [python])


def megabytes(size_bytes: float) -> str:
    return f"{math.ceil(size_bytes / _MIB)}mb"


def selectors(stats: FamilySummary) -> list[str]:
    """Globs for the family. A pattern with no word of its own, such as `*`, would match any key."""
    if re.search(rb"[0-9A-Za-z\x80-\xfe]", globs.to_shape(stats.pattern)):
        return [stats.pattern]
    names = [key.name for key in stats.examples]
    if (schemes := {name.partition(b"://")[0] for name in names}) <= {b"http", b"https"}:
        return sorted(f"{scheme.decode()}://*" for scheme in schemes)
    if not all(re.fullmatch(rb"\d{1,8}|[0-9a-f]{8}[0-9a-f-]{0,56}", name) for name in names):
        return []
    digit = "[0-9]" if all(map(bytes.isdigit, names)) else "[0-9a-f]"
    spellings = sorted({re.sub("[^-]", digit, name.decode()) for name in names})
    return spellings if len(spellings) <= _MOST_SPELLINGS else []


def rejitter(snapshot: Snapshot, stats: FamilySummary, *options: str) -> list[str]:
    """The commands for one family alone, though its glob may match others too."""
    if stats.family.kind == "state":
        options = ("--include-state", *options)
    elif stats.family.kind == "unknown" or stats.family.basis == "traffic":  # rejitter sees none
        options = ("--include-unknown", *options)
    commands = []
    for glob in selectors(stats):
        others = [
            word
            for other in snapshot.families()
            if globs.covers(glob, other.pattern) and not globs.covers(other.pattern, glob)
            for word in ("--except", other.pattern)
        ]
        commands.append(snapshot.paste.cachectl("rejitter", *options, *others, operand=glob))
    return commands


def set_missing(snapshot: Snapshot, stats: FamilySummary, ttl: str = "DURATION") -> list[str]:
    """The commands that give a TTL to the family's keys that have none, and move no other."""
    return rejitter(snapshot, stats, "--set-missing", ttl, "--missing-only")


def rebuild(snapshot: Snapshot, health: FilterHealth) -> str:
    """The command that built a filter, as far as the filter remembers it."""
    origin = health.filter.origin if health.filter else Origin(table=health.name)
    source = ["--query", origin.query] if origin.query else ["--table", origin.table or health.name]
    if not origin.query:
        source += [word for column in origin.columns for word in ("--column", column)]
        source += ["--where", origin.where] if origin.where else []
    return snapshot.paste.cachectl("bloom", "build", *source, "--name", health.name)
