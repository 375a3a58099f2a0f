"""Whether the keys that a template evicts exist. If none does, it may be misspelt."""

import itertools
from collections.abc import Iterable

from cachectl.errors import CannotFinish
from cachectl.follow import keys
from cachectl.keynames import globs
from cachectl.servers.postgres_catalog import Relation
from cachectl.servers.scan import BATCH, scan
from cachectl.servers.throttle import DEFAULT_MAX_LOAD, Throttle
from cachectl.servers.topology import Deployment

_MOST_CALLS = 200  # for each node, so that a health check stays quick


def template_warnings(
    deployment: Deployment, templates: Iterable[str], table: Relation
) -> list[str]:
    found = (_warning(deployment, text, table) for text in templates if not keys.is_tag(text))
    return [warning for warning in found if warning]


def _warning(deployment: Deployment, text: str, table: Relation) -> str | None:
    template = keys.parse(text)
    glob = b"*".join(globs.quote(literal.encode()) for literal in template.literals) + b"*"
    fits, whole = template.any_row_matcher(keys.kinds_of(table)), not deployment.unreachable
    for node in deployment.nodes:
        link = node.open_link()
        try:
            batches = scan(link, Throttle(DEFAULT_MAX_LOAD, node.round_trips_s[0]), glob)
            if any(any(map(fits, names)) for names in itertools.islice(batches, _MOST_CALLS)):
                return None
            whole &= next(batches, None) is None
        except CannotFinish as error:
            return f"whether '{text}' matches any key is not known: {error}"
        finally:
            node.close_link(link)
    among = "" if whole else f" in a sample of about {_MOST_CALLS * BATCH:,} a shard"
    return f"the template '{text}' matches no live key{among}"
