"""A loopback TCP proxy that makes a healthy server look dead or frozen, without touching it."""

import contextlib
import socket
import threading
from typing import Self

from cachectl.sandbox.processes import HOST


class FaultProxy:
    """`upstream` is a host and port, or the path of a unix socket. New connections follow it."""

    def __init__(self, upstream: tuple[str, int] | str) -> None:
        self.upstream = upstream
        self._listener = socket.create_server((HOST, 0), backlog=512)
        self.port: int = self._listener.getsockname()[1]
        self._flowing = threading.Event()
        self._flowing.set()
        self._dead = False
        self._reply_budget: float = float("inf")
        self._sockets: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def freeze(self) -> None:
        """Hold all traffic, in both directions, until `restore`."""
        self._dead = False
        self._flowing.clear()

    def kill(self) -> None:
        """Cut every connection, and each new one, until `restore`."""
        self._dead = True
        _cut(*self._sockets)
        self._flowing.set()

    def kill_after(self, reply_bytes: int) -> None:
        """`kill` once the server has sent this much more."""
        self._reply_budget = reply_bytes

    def restore(self) -> None:
        self._dead = False
        self._reply_budget = float("inf")
        self._flowing.set()

    def close(self) -> None:
        self.kill()
        _cut(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, self._connect() as server:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Registered before the check, so that a concurrent `kill` cannot miss them.
            self._sockets.update((client, server))
            if not self._dead:
                requests = threading.Thread(target=self._pump, args=(client, server), daemon=True)
                requests.start()
                self._pump(server, client, replies=True)
                requests.join()
            self._sockets.difference_update((client, server))

    def _connect(self) -> socket.socket:
        if isinstance(self.upstream, str):
            server = socket.socket(socket.AF_UNIX)
            server.connect(self.upstream)
        else:
            server = socket.create_connection(self.upstream)
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return server

    def _pump(self, source: socket.socket, sink: socket.socket, replies: bool = False) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(65_536):
                self._flowing.wait()
                if replies:
                    self._reply_budget -= len(data)
                    if self._reply_budget < 0:
                        self.kill()
                sink.sendall(data)
        _cut(source, sink)


def _cut(*sockets: socket.socket) -> None:
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
