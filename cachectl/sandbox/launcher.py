"""Starts servers, alone or as a replicated, Sentinel or Cluster topology."""

import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from cachectl.sandbox.certificates import Certificates, make_certificates
from cachectl.sandbox.postgres_server import PostgresServer
from cachectl.sandbox.processes import HOST, Workspace, wait_until
from cachectl.sandbox.redis_server import RedisServer

SERVICE = "cache"
_SLOTS = 16_384


@dataclass(frozen=True)
class SentinelGroup:
    primary: RedisServer
    replica: RedisServer
    sentinel: RedisServer

    @property
    def url(self) -> str:
        scheme, _, rest = self.primary.url.partition("://")
        return f"{scheme}+sentinel://{rest.rpartition(':')[0]}:{self.sentinel.port}/{SERVICE}/0"


@dataclass(frozen=True)
class Cluster:
    primaries: list[RedisServer]
    replicas: list[RedisServer]  # replicas[i] follows primaries[i]

    @property
    def url(self) -> str:
        return self.primaries[0].url


def _ask(server: RedisServer, *command: str | int) -> Any:
    with server.client(decode_responses=True) as client:
        # Split words reach the server without redis-py's reshaping of the reply.
        return client.execute_command(*command)


class Sandbox:
    """Everything it starts ends on `close`, or within seconds of this process's death."""

    def __init__(self) -> None:
        self._workspace = Workspace()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._workspace.close()

    @cached_property
    def certificates(self) -> Certificates:
        return make_certificates(self._workspace.folder("tls"))

    def redis(
        self, *directives: str, password: str | None = None, tls: bool = False
    ) -> RedisServer:
        """A standalone server. `directives` are lines of redis.conf."""
        certificates = self.certificates if tls else None
        return RedisServer(
            self._workspace, directives, password=password, certificates=certificates
        )

    def replica(self, primary: RedisServer, *directives: str) -> RedisServer:
        server = self.redis(
            f"replicaof {HOST} {primary.port}",
            *directives,
            password=primary.password,
            tls=primary.certificates is not None,
        )
        _wait_for_sync(server)
        return server

    def sentinel(
        self,
        *directives: str,
        password: str | None = None,
        own_password: str | None = None,
        tls: bool = False,
    ) -> SentinelGroup:
        """A primary, a replica and one Sentinel that fails over after a second."""
        primary = self.redis(*directives, password=password, tls=tls)
        replica = self.replica(primary, *directives)
        lines = [
            f"sentinel monitor {SERVICE} {HOST} {primary.port} 1",
            f"sentinel down-after-milliseconds {SERVICE} 1000",
            f"sentinel failover-timeout {SERVICE} 3000",
            *([f"sentinel auth-pass {SERVICE} {password}"] if password else []),
        ]
        sentinel = RedisServer(
            self._workspace,
            lines,
            password=own_password,
            certificates=primary.certificates,
            sentinel=True,
        )
        wait_until(
            lambda: (
                "master-link-status', 'ok" in str(_ask(sentinel, "SENTINEL", "SLAVES", SERVICE))
            ),
            "Sentinel to find the replica",
        )
        return SentinelGroup(primary, replica, sentinel)

    def cluster(
        self,
        *directives: str,
        shards: int = 3,
        replicas: int = 0,
        password: str | None = None,
        tls: bool = False,
    ) -> Cluster:
        """`shards` primaries, of which the first `replicas` have one replica each."""
        settings = ("cluster-enabled yes", "cluster-node-timeout 3000", *directives)
        nodes = [
            self.redis(*settings, password=password, tls=tls) for _ in range(shards + replicas)
        ]
        for index, node in enumerate(nodes[:shards]):
            slots = range(index * _SLOTS // shards, (index + 1) * _SLOTS // shards)
            _ask(node, "CLUSTER", "ADDSLOTS", *slots)
            _ask(node, "CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(nodes):
            for other in nodes[:index]:
                _ask(node, "CLUSTER", "MEET", HOST, other.port)
        _wait_for_all(nodes, "NODES", "master", len(nodes))
        for primary, replica in zip(nodes, nodes[shards:], strict=False):
            _ask(replica, "CLUSTER", "REPLICATE", _ask(primary, "CLUSTER", "MYID"))
            _wait_for_sync(replica)
            # CLUSTER SLOTS hides a replica until it has replicated something.
            _ask(primary, "PUBLISH", "sandbox", "")
            _ask(primary, "FLUSHALL")
        _wait_for_all(nodes, "INFO", "cluster_state:ok", 1)
        _wait_for_all(nodes, "SLOTS", HOST, len(nodes))
        return Cluster(nodes[:shards], nodes[shards:])

    def spawn(self, command: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Any other program that must end with the sandbox."""
        return self._workspace.spawn(command, self._workspace.folder("program"), env=env)

    def postgres(self, *settings: str, primary: PostgresServer | None = None) -> PostgresServer:
        """`settings` are lines of postgresql.conf. With `primary`, a streaming standby of it."""
        return PostgresServer(self._workspace, settings, primary=primary)


def _wait_for_sync(replica: RedisServer) -> None:
    wait_until(
        lambda: _ask(replica, "INFO", "replication").get("master_link_status") == "up",
        "the replica to sync",
    )


def _wait_for_all(nodes: list[RedisServer], subcommand: str, text: str, times: int) -> None:
    wait_until(
        lambda: all(str(_ask(node, "CLUSTER", subcommand)).count(text) == times for node in nodes),
        "the cluster to form",
    )
