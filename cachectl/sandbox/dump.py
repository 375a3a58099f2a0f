"""Loads an RDB file into a private server that shows its keys as they were when it was saved.

A primary drops expired keys as it loads, so the server starts as the replica of a closed port.
"""

import contextlib
import datetime
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from cachectl.errors import CannotFinish, UsageError
from cachectl.sandbox import rdb
from cachectl.sandbox.binaries import dump_reader
from cachectl.sandbox.processes import HOST, Workspace
from cachectl.units import format_size

_MOST_OF_FREE_MEMORY = 0.8
_DATABASES = 256
_AGE = re.compile(r"^\S+ (\d+ \w+ \d+ [\d:]+)\.\d+ \S RDB age (\d+) seconds", re.MULTILINE)
_SAVED_SIZE = re.compile(r"RDB memory usage when created ([\d.]+) Mb")
_FROM_AN_AOF = (
    "Get a dump with redis-cli --rdb dump.rdb, or start a server on a copy of it all and SAVE."
)
_MODULE_NOTES = re.compile(r"AUX module data I can't load: no matching module '([\w-]{9})'")
_MODULE = re.compile(r"module data I can't load: no [\w ]*module[\w ]* '([\w-]{9})'")


@dataclass(frozen=True)
class LoadedDump:
    socket_path: Path
    saved_at_ms: int
    greeting: tuple[tuple[str, ...], ...]  # what each connection must say to see expired keys
    gaps: tuple[str, ...] = ()  # what the file leaves open


class _HasModuleNotes(UsageError):
    """Beside its keys, as RediSearch leaves in every dump."""


def free_memory_bytes() -> float:
    """Also within a container's limit. Infinite where the system does not say."""
    free = float("inf")
    with contextlib.suppress(OSError, IndexError):
        free = 1024 * int(
            re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]
        )
    with contextlib.suppress(OSError, ValueError):
        limit, used = (
            int(Path("/sys/fs/cgroup", n).read_text()) for n in ("memory.max", "memory.current")
        )
        stat = Path("/sys/fs/cgroup/memory.stat").read_text()
        reclaimable = sum(map(int, re.findall(r"^(?:in)?active_file (\d+)", stat, re.MULTILINE)))
        free = min(free, limit - used + reclaimable)
    return free


def _is_valkeys(path: Path) -> bool:
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"--rdb: {path} is not a file")
        with path.open("rb") as file:
            magic = file.read(9)
    except OSError as error:
        raise UsageError(f"--rdb: cannot read {path}: {error.strerror}") from error
    if re.match(rb"\*\d+\r\n|#TS:|file ", magic):
        raise UsageError(f"--rdb: {path} is an append-only file or its manifest", _FROM_AN_AOF)
    if not re.fullmatch(rb"REDIS\d{4}|VALKEY\d{3}", magic):
        raise UsageError(
            f"--rdb: {path} is not a Redis or Valkey dump", "If it is compressed, unpack it first."
        )
    return magic.startswith(b"VALKEY")


@contextlib.contextmanager
def load_dump(path: Path, progress: Callable[[int, int], None]) -> Iterator[LoadedDump]:
    """The server listens only on a socket in a folder that no other user can enter."""
    valkey = _is_valkeys(path)
    if rdb.starts_an_aof(path):
        raise UsageError(
            f"--rdb: {path} is part of an append-only file: only its start is a dump, and the "
            "writes after that would be left out",
            _FROM_AN_AOF,
        )
    with contextlib.ExitStack() as stack:
        try:
            dump = stack.enter_context(_served(path, valkey, progress, without_notes=False))
        except _HasModuleNotes:
            dump = stack.enter_context(_served(path, valkey, progress, without_notes=True))
        yield dump


@contextlib.contextmanager
def _served(
    path: Path, valkey: bool, progress: Callable[[int, int], None], *, without_notes: bool
) -> Iterator[LoadedDump]:
    program = dump_reader(valkey=valkey)
    with contextlib.closing(Workspace()) as workspace, socket.socket() as closed:
        closed.bind((HOST, 0))  # and never listens, so that nothing else can
        folder = workspace.folder("dump")
        if without_notes:
            _copy_without_notes(path, folder / "dump.rdb")
        else:
            # Whatever the server might write would replace the link, and not the file.
            (folder / "dump.rdb").symlink_to(path.absolute())
        options = {
            "port": 0,
            "unixsocket": folder / "redis.sock",
            "save": "",
            "databases": _DATABASES,
            "sanitize-dump-payload": "yes",
            "crash-log-enabled": "no",
            **({"import-mode": "yes"} if valkey else {"enable-debug-command": "yes"}),
        }
        words = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
        words += ["--replicaof", HOST, str(closed.getsockname()[1])]
        env = {"PATH": os.defpath, "LC_ALL": "C", "TZ": "UTC"}
        process = workspace.spawn([program, *words], folder, env=env)
        with redis.Redis(
            unix_socket_path=str(folder / "redis.sock"), protocol=2, retry=Retry(NoBackoff(), 0)
        ) as client:
            log = _await_load(path, folder, client, process.poll, progress)
            if valkey:
                client.execute_command("REPLICAOF", "NO", "ONE")
            else:
                client.execute_command("DEBUG", "SET-ALLOW-ACCESS-EXPIRED", 1)
        greeting = (("CLIENT", "IMPORT-SOURCE", "ON"),) if valkey else ()
        if saved_at_ms := _saved_at_ms(log):
            yield LoadedDump(folder / "redis.sock", saved_at_ms, greeting)
        else:
            gap = (
                "the dump does not say when it was saved, so times count from the file's date, "
                "and keys that had expired by then are left out (touch -d sets the date)"
            )
            changed_at_ms = max(path.stat().st_mtime_ns // 10**6, 1)
            yield LoadedDump(folder / "redis.sock", changed_at_ms, greeting, (gap,))


def _copy_without_notes(path: Path, copy: Path) -> None:
    try:
        rdb.copy_without_module_notes(path, copy)
    except (ValueError, IndexError) as error:
        raise UsageError(f"--rdb: {path} is damaged: a module's notes do not end") from error
    except OSError as error:
        raise CannotFinish(
            f"--rdb: cannot copy {path} without its modules' notes: {error.strerror}",
            "Set TMPDIR to a folder with room for it.",
        ) from error


def _await_load(
    path: Path,
    folder: Path,
    client: redis.Redis,
    exit_code: Callable[[], int | None],
    progress: Callable[[int, int], None],
) -> str:
    """Returns the server's log."""
    room = _MOST_OF_FREE_MEMORY * free_memory_bytes()
    while True:
        ended, info = exit_code() is not None, {}
        with contextlib.suppress(redis.RedisError):
            info = dict(client.info())
        log = (folder / "log").read_text(errors="replace")
        if ended:
            raise _refusal(path, log)
        saved = max((float(mb) * 2**20 for mb in _SAVED_SIZE.findall(log)), default=0)
        if (needed := max(saved, info.get("used_memory", 0))) > room:
            raise CannotFinish(
                f"--rdb: {path} is too large for this machine: it needs {format_size(needed)} of "
                f"memory or more, and {format_size(room)} can be spared",
                "Audit it on a larger machine.",
            )
        if info and not info["loading"]:
            return log
        progress(info.get("loading_loaded_bytes", 0), info.get("loading_total_bytes", 0))
        time.sleep(0.02)


def _refusal(path: Path, log: str) -> UsageError:
    """The log can quote keys, so only its known phrases are passed on."""
    if found := _MODULE_NOTES.search(log):
        return _HasModuleNotes(
            f"--rdb: {path} holds notes of the module {found[1]} that cannot be passed over",
            "Load it into a server with that module, and audit that.",
        )
    if found := _MODULE.search(log):
        why = f"holds data of the module type {found[1]}, which the private server lacks"
        return UsageError(
            f"--rdb: {path} {why}", "Load it into a server with that module, and audit that."
        )
    if re.search(r"Short read|Unexpected EOF", log):
        return UsageError(f"--rdb: {path} is cut short", "Copy it again, once it is fully saved.")
    if found := re.search(r"Can't handle RDB format version (\d+)", log):
        return UsageError(
            f"--rdb: {path} is in format {found[1]}, which is newer than the private server"
        )
    if "more than" in log and "databases" in log:
        return UsageError(f"--rdb: {path} has more than {_DATABASES} databases")
    why = "its checksum is wrong" if "checksum" in log else "the private server could not load it"
    return UsageError(f"--rdb: {path} is damaged: {why}")


def _saved_at_ms(log: str) -> int | None:
    """Redis has recorded it since 3.2."""
    if not (found := _AGE.search(log)):
        return None
    logged = datetime.datetime.strptime(f"{found[1]} +0000", "%d %b %Y %H:%M:%S %z")
    return (int(logged.timestamp()) - int(found[2])) * 1000
