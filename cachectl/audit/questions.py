"""The one question about families whose kind is in doubt, and the config that answers it."""

import json
import re
from collections.abc import Iterable, Mapping

from cachectl.audit import fixes
from cachectl.audit.snapshot import Snapshot
from cachectl.findings import fix_lines
from cachectl.keynames import globs
from cachectl.keynames.kinds import Kind
from cachectl.keyspace.summary import FamilySummary


def quoted(text: str) -> str:
    """A TOML string in which no shell finds a command, even where `#` starts no comment."""
    # For printable text, TOML spells strings as JSON does.
    return re.sub("[$`!]", lambda m: f"\\u{ord(m[0]):04x}", json.dumps(text, ensure_ascii=False))


def narrowest_first(patterns: Iterable[str]) -> list[str]:
    """The first match wins, so a pattern comes after all those that it covers."""
    listed = list(dict.fromkeys(patterns))
    inside = {a: sum(a != b and globs.covers(a, b) for b in listed) for a in listed}
    return sorted(listed, key=inside.__getitem__)


def entries(
    answers: Mapping[str, Kind], snapshot: Snapshot, table: str = "families"
) -> list[list[str]]:
    """The config's lines for each glob. A family inside one of them keeps its own evidence."""
    inside = (
        resident.stats.pattern
        for resident in snapshot.residents()
        if not resident.family.declared
        and any(globs.covers(glob, resident.stats.pattern) for glob in answers)
    )
    return [
        [f"[[{table}]]", f"pattern = {quoted(glob)}"]
        + ([f'kind = "{answers[glob]}"'] if glob in answers else [])
        for glob in narrowest_first([*answers, *inside])
    ]


def question(asked: Iterable[FamilySummary], snapshot: Snapshot) -> list[str]:
    """Steps of a fix. Each family is offered as state, the answer that loses nothing."""
    families = list(asked)
    new = [
        glob for stats in families if not stats.family.declared for glob in fixes.selectors(stats)
    ]
    steps = fix_lines.comment(
        "Are these families cache, which can be loaded again, or state, which must be kept? Run "
        "cachectl init to answer. Or add these lines to cachectl.toml, and change state to cache "
        "where that is true."
    )
    for entry in entries(dict.fromkeys(new, "state"), snapshot):
        steps.append("\n".join(f"#   {line}" for line in entry))
    for pattern in dict.fromkeys(stats.pattern for stats in families if stats.family.declared):
        steps.append(f'#   # In the entry for {quoted(pattern)}:\n#   kind = "state"')
    return steps
