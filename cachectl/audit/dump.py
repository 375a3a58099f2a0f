"""Reads a dump, in its private server, into a snapshot. All but the keys is the wrong server's."""

from dataclasses import replace

from cachectl.audit.collect import with_other_databases
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.keyspace.survey import Progress, SurveyOptions, survey
from cachectl.protocol.address import Endpoint, RedisAddress
from cachectl.protocol.providers import recognise
from cachectl.sandbox.dump import LoadedDump
from cachectl.servers.info import Info
from cachectl.servers.pasteable import Pasteable
from cachectl.servers.topology import Deployment, Node

NOT_SHOWN = "a dump does not show this"
_PARTS = ("info", "config", "clients", "slowlog", "cluster", "evictions", "access")
_TIMEOUT_S = 60


def collect_dump(
    dump: LoadedDump, name: str, paste: Pasteable, options: SurveyOptions, progress: Progress
) -> Snapshot:
    """Fixes name the server of `paste`, which is never contacted."""

    def open_database(db: int) -> Deployment:
        address = RedisAddress((Endpoint(str(dump.socket_path)),), db=db)
        node = Node(address.endpoints[0], address, _TIMEOUT_S, dump.greeting, dump.saved_at_ms)
        return Deployment(address, "standalone", [node])

    options = replace(options, max_load=1)
    with open_database(paste.address.db) as deployment:
        keyspace = survey(deployment, options, progress)
        if dump.gaps:
            keyspace = replace(keyspace, gaps=(*dump.gaps, *keyspace.gaps), complete=False)
        databases = {f"db{db}" for db in deployment.nodes[0].info.records("db")}
        info = Info(
            {n: text for n, text in deployment.nodes[0].info.fields.items() if n in databases}
        )
    provider = paste.address.provider or recognise(paste.address.name, {})
    paste = replace(paste, provider=provider)
    node = NodeSnapshot(paste.address.endpoints[0], info, missing=dict.fromkeys(_PARTS, NOT_SHOWN))
    snapshot = Snapshot("dump", (node,), keyspace, paste, filters_problem=NOT_SHOWN, dump=name)
    finished = not (keyspace.failure or keyspace.interrupted)
    return with_other_databases(snapshot, open_database, options, progress, finished)
