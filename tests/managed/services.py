"""Each service's ways, from the documents that cachectl/protocol/providers.py lists."""

import subprocess
from dataclasses import replace

from cachectl.sandbox.binaries import openssl_program
from cachectl.sandbox.certificates import Certificates
from tests.managed.stand_in import NOPERM, StandIn, Ways

_RUNNING = "debug bgsave bgrewriteaof failover acl|setuser"
_HIDDEN = {"total_system_memory": None, "server_time_usec": None}
_CLUSTER = {"redis_mode": "cluster", "server_mode": "cluster", "cluster_enabled": "1"}
_EVERY_SLOT = "del unlink mget exists"
_REDIS_SOFTWARE = Ways(
    refused=f"{_RUNNING} select cluster|slots client|tracking memory|purge",
    settings="notify-keyspace-events slowlog-log-slower-than",
    info=_HIDDEN | {"maxmemory": None},
    one_slot="watch",
)
SERVICES = {
    "ElastiCache": Ways(f"{_RUNNING} config", info=_HIDDEN | {"os": "Amazon ElastiCache"}),
    "ElastiCache Serverless": Ways(
        f"{_RUNNING} config monitor memory object slowlog keys client|id client|list "
        "client|tracking client|kill",
        sections="server replication cluster",
        info=_HIDDEN
        | _CLUSTER
        | {"os": "Amazon ElastiCache", "run_id": "0", "master_replid": None},
        one_slot=_EVERY_SLOT,
        as_cluster=True,
    ),
    "MemoryDB": Ways(
        f"{_RUNNING} config module",
        info=_HIDDEN | _CLUSTER | {"os": "Amazon MemoryDB"},
        one_slot=_EVERY_SLOT,
        as_cluster=True,
    ),
    "Memorystore for Redis": Ways(
        f"{_RUNNING} client cluster command config monitor object",
        tls="no key identifier",
        provider="memorystore",
    ),
    "Memorystore for Valkey": Ways(
        f"{_RUNNING} config monitor client|no-touch", NOPERM, provider="memorystore-valkey"
    ),
    "Azure Cache for Redis": Ways(
        f"{_RUNNING} config acl", info={"maxfragmentationmemory_reservation": "30000000"}
    ),
    "Azure Managed Redis": replace(_REDIS_SOFTWARE, provider="azure-managed"),
    "Redis Cloud": replace(_REDIS_SOFTWARE, provider="redis-cloud"),
    "Active-Active": replace(_REDIS_SOFTWARE, one_slot="del unlink", provider="redis-cloud"),
    "Upstash": Ways(
        "debug bgsave failover object slowlog client|tracking client|no-touch",
        sections="server clients memory stats cluster keyspace",
        info=_HIDDEN | {"upstash_version": "1.19.8", "used_memory": "0", "run_id": None},
        settings="notify-keyspace-events",
        deaf_monitor=True,
    ),
    "Heroku": Ways(f"{_RUNNING} config", tls="self-signed", provider="heroku"),
    "Dragonfly": Ways(
        "object client|no-touch client|tracking command|getkeys readonly",
        info={"dragonfly_version": "df-v1.30.0"},
        announces_misses=False,
    ),
    "Garnet without Lua": Ways(
        "eval evalsha script",
        "ERR This instance has Lua scripting support disabled",
        info={"garnet_version": "1.0.80"},
        answers={"object|idletime": 0},
    ),
    "Envoy": Ways(
        "cluster command dbsize memory monitor randomkey script select subscribe",
        "ERR unknown command '{}', with args beginning with: ",
        # As Envoy 1.40 answers before two shards.
        sections="server clients memory stats",
        answers={"info|all": b"", "scan|0": [b"6", [b"a"], b"2", [b"b"]]},
    ),
}


def certificates(folder, kind):
    """For localhost. Neither kind has the extensions that Python wants from 3.13."""
    (folder / "bare.cnf").write_text(
        "[req]\ndistinguished_name = name\n[name]\n"
        "[ca]\nbasicConstraints = CA:true\n"
        "[leaf]\nsubjectAltName = DNS:localhost\nauthorityKeyIdentifier = none\n"
    )
    request = "req -config bare.cnf -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    signer = "-signkey tls.key" if kind == "self-signed" else "-CA ca.crt -CAkey ca.key"
    for step in (
        f"{request} -x509 -extensions ca -days 2 -subj /CN=private -keyout ca.key -out ca.crt",
        f"{request} -subj /CN=localhost -keyout tls.key -out tls.csr",
        f"x509 -req -in tls.csr {signer} -set_serial 1 -days 2 -extfile bare.cnf "
        "-extensions leaf -out tls.crt",
    ):
        command = [openssl_program(), *step.split()]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return Certificates(folder / "ca.crt", folder / "tls.crt", folder / "tls.key")


def stand_in(server, name, **changes):
    ways = replace(SERVICES[name], **changes)
    return StandIn(server, ways, certificates=ways.tls and certificates(server.folder, ways.tls))
