"""One private Postgres process."""

import os
import pwd
import secrets
import signal
from collections.abc import Sequence
from pathlib import Path

from cachectl.errors import CannotFinish
from cachectl.sandbox.binaries import postgres_program
from cachectl.sandbox.processes import HOST, Workspace, free_port, log_tail, wait_until

# The superuser needs the password in `dsn`. Roles that it creates need none.
_HBA = f"""
host all,replication postgres {HOST}/32 scram-sha-256
host all all {HOST}/32 trust
"""


class PostgresServer:
    """`settings` are lines of postgresql.conf. With `primary`, this is its streaming standby."""

    def __init__(
        self,
        workspace: Workspace,
        settings: Sequence[str] = (),
        *,
        primary: "PostgresServer | None" = None,
    ) -> None:
        self._workspace = workspace
        self.folder = workspace.folder("postgres")
        self.port = free_port()
        self.password: str = primary.password if primary else secrets.token_hex(12)
        self._owner = None
        if os.geteuid() == 0:  # Postgres refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._owner = (nobody.pw_uid, nobody.pw_gid)
        self._write(self.folder / "password", self.password)
        if self._owner:
            os.chown(self.folder, *self._owner)
        if primary:
            self._run("pg_basebackup", "-d", primary.dsn, "-R", "--no-sync", "--checkpoint=fast")
        else:
            self._run("initdb", "-U", "postgres", "--pwfile=password", "-E", "UTF8", "--no-sync")
        base = [f"listen_addresses = '{HOST}'", f"port = {self.port}", "fsync = off"]
        lines = [*base, "unix_socket_directories = ''", *settings, ""]
        self._write(self.folder / "data/postgresql.conf", "\n".join(lines))
        self._write(self.folder / "data/pg_hba.conf", _HBA)
        self.start()

    def _write(self, path: Path, text: str) -> None:
        path.write_text(text)
        if self._owner:
            os.chown(path, *self._owner)

    def _run(self, program: str, *arguments: str) -> None:
        command = [str(postgres_program(program)), "-D", "data", *arguments]
        if self._workspace.spawn(command, self.folder, owner=self._owner).wait():
            raise CannotFinish(f"{program} failed: {log_tail(self.folder)}")

    @property
    def dsn(self) -> str:
        return self.dsn_for()

    def dsn_for(self, database: str = "postgres", user: str = "postgres") -> str:
        return f"postgresql://{user}:{self.password}@{HOST}:{self.port}/{database}"

    def start(self) -> None:
        self.process = self._workspace.spawn(
            [postgres_program("postgres"), "-D", "data"],
            self.folder,
            stop_signal=signal.SIGQUIT,
            owner=self._owner,
        )
        wait_until(self._ready, "Postgres to start")

    def _ready(self) -> bool:
        if self.process.poll() is not None:
            raise CannotFinish(f"the private Postgres did not start: {log_tail(self.folder)}")
        try:
            status = (self.folder / "data/postmaster.pid").read_text().split()
        except FileNotFoundError:
            return False
        return status[:1] == [str(self.process.pid)] and status[-1] == "ready"

    def kill(self) -> None:
        """Stop at once, as a crash would."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()
