"""A scratch folder and child processes that end with their owner, even after `kill -9`."""

import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from cachectl.errors import CannotFinish

HOST = "127.0.0.1"

# The keeper leads the servers' process group. Its input closes however its owner ends.
# SIGINT comes first because Postgres must stop its own children and free its shared memory.
_KEEPER = """
trap '' HUP INT TERM
read -r _
kill -s CONT 0; kill -s INT 0; sleep 2; rm -rf -- "$1"; kill -s KILL 0
"""


class Workspace:
    def __init__(self) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="cachectl-"))
        self.root.chmod(0o711)  # lets the Postgres user through to its own folder
        self._keeper = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER, "cachectl-keeper", self.root],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._children: list[tuple[subprocess.Popen[bytes], signal.Signals]] = []

    def folder(self, label: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{label}-", dir=self.root))

    def spawn(
        self,
        command: Sequence[str | Path],
        folder: Path,
        *,
        stop_signal: signal.Signals = signal.SIGKILL,
        owner: tuple[int, int] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> subprocess.Popen[bytes]:
        """Start `command` in `folder`, as `owner` (uid, gid), with its output in `folder`/log."""
        with (folder / "log").open("ab") as log:
            child = subprocess.Popen(
                command,
                cwd=folder,
                env=env or {"PATH": os.defpath, "LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._keeper.pid,
                user=owner[0] if owner else None,
                group=owner[1] if owner else None,
                extra_groups=[] if owner else None,
            )
        self._children.append((child, stop_signal))
        return child

    def close(self) -> None:
        for child, stop_signal in self._children:
            child.send_signal(stop_signal)
            child.send_signal(signal.SIGCONT)
        for child, _ in self._children:
            child.wait()
        shutil.rmtree(self.root, ignore_errors=True)
        self._keeper.kill()
        self._keeper.communicate()


def log_tail(folder: Path) -> str:
    return " | ".join((folder / "log").read_text(errors="replace").strip().splitlines()[-3:])


def free_port() -> int:
    """A port below the ephemeral range whose cluster bus port, 10000 higher, is free too."""
    while True:
        port = random.SystemRandom().randrange(12_000, 22_000)
        with socket.socket() as first, socket.socket() as second:
            try:
                first.bind((HOST, port))
                second.bind((HOST, port + 10_000))
            except OSError:
                continue
        return port


def wait_until(ready: Callable[[], object], what: str, timeout_s: float = 30) -> None:
    deadline = time.monotonic() + timeout_s
    while not ready():
        if time.monotonic() > deadline:
            raise CannotFinish(f"waited {timeout_s:g} s for {what}")
        time.sleep(0.01)
