"""Evictions that need a walk of the keyspace: a glob, or every key of a template.

They wait in Postgres, and are done between batches, so that they delay no other eviction.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from itertools import takewhile
from typing import NamedTuple

from cachectl.follow import keys, state
from cachectl.follow.colon_values import ColonValues
from cachectl.follow.evictor import Evictor
from cachectl.follow.state import SQL, Followed
from cachectl.keynames import globs
from cachectl.servers.link import Link
from cachectl.servers.postgres import Connection
from cachectl.servers.scan import scan
from cachectl.servers.throttle import Throttle
from cachectl.servers.topology import Deployment

_MOST_IN_ONE_WALK = 200_000


class Sweep(NamedTuple):
    table_id: str
    template: str
    head: str | None  # None for the keys of every row


def of_every_row(followed: Followed) -> set[Sweep]:
    return {Sweep(followed.id, template, None) for template in followed.evict}


def enqueue(db: Connection, sweeps: Collection[Sweep]) -> None:
    db.execute(SQL["add_sweeps"], [list(column) for column in zip(*sweeps, strict=True)])


def walk(
    db: Connection,
    deployment: Deployment,
    evictor: Evictor,
    kinds: Mapping[str, keys.Kinds],
    max_load: float,
) -> Iterator[int]:
    """One walk for all the waiting sweeps, a step at a time. Yields how many keys each evicted."""
    rows = db.execute(SQL["sweeps"], [_MOST_IN_ONE_WALK]).fetchall()
    if not rows:
        return
    sweeps = {Sweep(*row[1:]) for row in rows}
    starts = [(sweep.head or keys.parse(sweep.template).start).encode() for sweep in sweeps]
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(min(starts), max(starts), strict=False))
    match = globs.quote(bytes(byte for byte, _ in pairs)) + b"*"  # what they all start with
    is_stale = _matcher(db, sweeps, kinds)
    for node in deployment.nodes:
        with closing(Link(node.endpoint, node.address, node.timeout_s)) as link:
            for names in scan(link, Throttle(max_load, node.round_trips_s[0]), match):
                yield evictor.evict_found([name for name in names if is_stale(name)])
    db.execute(SQL["end_sweeps"], [[row[0] for row in rows], evictor.count_batch()])


def _matcher(
    db: Connection, sweeps: set[Sweep], kinds: Mapping[str, keys.Kinds]
) -> Callable[[bytes], bool]:
    whole, swept = [], {sweep.table_id for sweep in sweeps if sweep.head is None}
    colons = {
        each.id: ColonValues.read(db, each.id).with_present(db, each, kinds.get(each.id, {}))
        for each in (state.read(db).tables if swept else ())
        if each.id in swept
    }
    heads: dict[tuple[str, int], set[bytes]] = {}  # by template and length, for one probe each
    for table_id, template, head in sweeps:
        if head is None:
            is_a_value = (
                colons[table_id].has if table_id in colons and colons[table_id].digests else None
            )
            whole.append(keys.parse(template).any_row_matcher(kinds.get(table_id, {}), is_a_value))
        else:
            heads.setdefault((template, len(head.encode())), set()).add(head.encode())
    probes = [
        (size, known, keys.parse(text).rest_matcher()) for (text, size), known in heads.items()
    ]
    return lambda name: (
        any(fits(name) for fits in whole)
        or any(name[:size] in known and fits(name, size) for size, known, fits in probes)
    )
