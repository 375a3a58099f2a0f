"""A commented config file, written from what a server holds."""

import datetime
import json

from cachectl import units
from cachectl.keyspace import globs
from cachectl.keyspace.kinds import Role
from cachectl.keyspace.summary import FamilyStats, Keyspace

_MOST_FAMILIES = 60


def _quoted(text: str) -> str:
    return json.dumps(
        text, ensure_ascii=False
    )  # for printable text, TOML spells strings as JSON does


def starter_config(keyspace: Keyspace, url: str, today: datetime.date) -> str:
    theirs = [s for s in keyspace.families if s.family.role is not Role.OWN and s.pattern]
    shown = theirs[:_MOST_FAMILIES]
    # The first match wins, so a pattern comes after all those that it covers.
    ordered = sorted(shown, key=lambda a: sum(globs.covers(a.pattern, b.pattern) for b in shown))
    seen = "all its keys" if keyspace.complete else f"a sample of {keyspace.examined:,} keys"
    until = today + datetime.timedelta(90)
    return f"""\
# cachectl's settings. 'cachectl man config' describes them.
version = 1

# -u and REDIS_URL come first. Keep the password in REDISCLI_AUTH.
# url = {_quoted(url)}

# Tables whose changes must reach the cache through an outbox; [] if there are none.
# critical_tables = ["users"]

# The families found in {seen}. Where a kind is wrong, uncomment the family and change it:
# "cache" may be dropped, "state" must not be, and "index" tells what to invalidate.
# The first match wins, so uncomment any narrower pattern above it too.
{"".join(map(_family, ordered))}
# [thresholds.big-key]
# bytes = "5mb"

# A waiver hides a rule's findings, or with gate = "..." lets a gate pass, until a date.
# [[waivers]]
# rule = "missing-ttl"
# family = "search:*"
# reason = "Why this is acceptable for now"
# until = {until}

# An attestation stands in for evidence that cachectl cannot gather.
# [[attestations]]
# gate = "outbox-invalidation"
# reason = "Debezium evicts from the WAL"
# until = {until}
"""


def _family(stats: FamilyStats) -> str:
    facts = [units.plural(stats.keys, "key")]
    facts += [units.format_size(stats.bytes)] if stats.bytes else []
    facts += [f"{stats.without_ttl:,} without a TTL"] * bool(stats.without_ttl)
    lines = [
        f"[[families]]  # {', '.join(facts)}",
        f"pattern = {_quoted(stats.pattern)}",
        f'kind = "{stats.family.kind}"',
    ]
    if stats.without_ttl and stats.family.kind == "cache":
        lines.append('# no_ttl_reason = "Only if they are meant to last"')
    return "\n" + "".join(f"# {line}\n" for line in lines)
