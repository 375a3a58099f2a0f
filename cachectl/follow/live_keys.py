"""Whether the keys that a template evicts exist.

If none does, it may be misspelt. If any does before it is followed, it may be stale already.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from cachectl.errors import CannotFinish
from cachectl.follow import keys
from cachectl.servers.postgres_catalog import Relation
from cachectl.servers.scan import BATCH, scan
from cachectl.servers.throttle import DEFAULT_MAX_LOAD, Throttle
from cachectl.servers.topology import Deployment

_MOST_CALLS = 200  # for each node, so that a health check stays quick


@dataclass(frozen=True)
class LiveKeys:
    exist: bool | None  # None if that is not known
    warning: str | None = None


def _look_for(deployment: Deployment, text: str, table: Relation) -> LiveKeys:
    template = keys.parse(text)
    fits, whole = template.any_row_matcher(keys.kinds_of(table)), not deployment.unreachable
    for node in deployment.nodes:
        link = node.open_link()
        try:
            batches = scan(link, Throttle(DEFAULT_MAX_LOAD, node.round_trips_s[0]), template.match)
            if any(any(map(fits, names)) for names in itertools.islice(batches, _MOST_CALLS)):
                return LiveKeys(True)
            whole &= next(batches, None) is None
        except CannotFinish as error:
            return LiveKeys(None, f"whether '{text}' matches any key is not known: {error}")
        finally:
            node.close_link(link)
    among = "" if whole else f" in a sample of about {_MOST_CALLS * BATCH:,} a shard"
    return LiveKeys(False if whole else None, f"the template '{text}' matches no live key{among}")


def survey(
    deployment: Deployment, templates: Iterable[str], table: Relation
) -> dict[str, LiveKeys]:
    """By template. Tags are left out, since a key's name does not show them."""
    return {text: _look_for(deployment, text, table) for text in templates if not keys.is_tag(text)}
