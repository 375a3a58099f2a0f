"""Looks closer at a few keys of each family, for evidence that a scan does not give."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cachectl.errors import CannotFinish
from cachectl.keynames import globs
from cachectl.keyspace import given_ttls
from cachectl.keyspace.classify import classified
from cachectl.keyspace.summary import ExaminedKey, FamilySummary
from cachectl.protocol.entries import MAGIC
from cachectl.protocol.faults import Refusal
from cachectl.protocol.names import CLIENTS_KEY
from cachectl.servers.link import Argument, Link
from cachectl.servers.throttle import Throttle
from cachectl.servers.topology import Deployment, Node

_MOST_FIELDS = 20
_FIELD_TTL_COUNTS = ("subexpiry", "keys_with_volatile_items")  # Redis's name, and Valkey's


class _Inspector:
    """It connects only if there is something to look for."""

    def __init__(self, deployment: Deployment, max_load: float) -> None:
        self._deployment = deployment
        self._throttle = Throttle(max_load, deployment.nodes[0].round_trips_s[0])
        self._links: dict[Node, tuple[Link, bool]] = {}

    def _link(self, node: Node) -> tuple[Link, bool]:
        """And whether its reads leave LRU and LFU state alone."""
        if node not in self._links:
            link = node.open_link()
            gentle = not isinstance(link.attempt("CLIENT", "NO-TOUCH", "ON"), Refusal)
            self._links[node] = link, gentle
        return self._links[node]

    def _ask(self, command: str, key: ExaminedKey, *arguments: Argument) -> Any:
        link, _ = self._link(self._deployment.node_for(key.name))
        with self._throttle.turn():
            return link.attempt(command, key.name, *arguments)

    def expects_library(self) -> bool:
        """The library stores entries through a script, and lists its running processes."""
        deployment = self._deployment
        if deployment.nodes[0].saved_at_ms:  # a dump holds no scripts, and reading it harms nothing
            return True
        scripted = [n for n in deployment.nodes if n.info.number("number_of_cached_scripts") != 0]
        return bool(scripted) and (self._link(scripted[0])[1] or deployment.may_hold(CLIENTS_KEY))

    def holds_entries(self, stats: FamilySummary) -> bool:
        if list(stats.types) != ["string"]:
            return False
        seen = False
        for key in stats.examples:
            head = self._ask("GETRANGE", key, 0, len(MAGIC) - 1)
            if head not in (MAGIC, b""):  # empty if it has gone since
                return False
            seen |= bool(head)
        return seen

    def fields_expire(self, stats: FamilySummary) -> bool | None:
        """None if the server would not say."""
        examples = stats.examples_without_ttl
        if not examples or any(key.type != "hash" for key in examples):
            return False
        for key in examples:
            reply = self._ask("HRANDFIELD", key, _MOST_FIELDS)
            if reply and not isinstance(reply, Refusal):
                reply = self._ask("HPTTL", key, "FIELDS", len(reply), *reply)
            if isinstance(reply, Refusal):
                return None
            if -1 in reply:
                return False
        return True


def _has_field_ttls(deployment: Deployment) -> bool:
    records = (node.info.record(f"db{node.address.db}") for node in deployment.nodes)
    return any(record.get(name, "0") != "0" for record in records for name in _FIELD_TTL_COUNTS)


def inspected(
    deployment: Deployment, families: Sequence[FamilySummary], max_load: float
) -> tuple[FamilySummary, ...]:
    """The families, classified with what was found. A lost server adds no evidence."""
    found = list(families)
    inspector = _Inspector(deployment, max_load)
    with contextlib.suppress(CannotFinish):
        given = given_ttls.patterns(deployment)
        library, field_ttls = inspector.expects_library(), _has_field_ttls(deployment)
        for place, stats in enumerate(found):
            undecided = stats.family.basis not in ("config", "framework")
            found[place] = replace(
                stats,
                ttl_given=any(globs.alike(pattern, stats.pattern) for pattern in given),
                library_entries=library and undecided and inspector.holds_entries(stats),
                fields_expire=field_ttls and inspector.fields_expire(stats),
            )
    return tuple(map(classified, found))
