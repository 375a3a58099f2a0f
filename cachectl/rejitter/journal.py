"""The record of old and new deadlines, written before the changes that it describes.

The format is in docs/formats.md.
"""

import datetime
import fcntl
import json
import os
import secrets
import shutil
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import platformdirs

from cachectl.errors import CannotFinish, UsageError
from cachectl.keyspace.forecast import Integers
from cachectl.servers.topology import Deployment

_MAGIC = b"cachectl-journal"
_VERSION = 1
_HEADER = struct.Struct("<16sIQ")  # magic, version, bytes that are whole
_FRAME = struct.Struct("<QI")  # length, CRC-32
_BYTES_A_KEY = 20


@dataclass(frozen=True)
class JournalServer:
    url: str
    db: int
    ids: list[str]

    @classmethod
    def of(cls, deployment: Deployment) -> "JournalServer":
        # A replication id outlasts a failover, which a run id does not.
        fields = ("run_id", "master_replid", "master_replid2")
        ids = {node.info.text(name) for node in deployment.nodes for name in fields}
        address = deployment.address
        return cls(str(address), address.db, sorted(each for each in ids if each.strip("0")))

    def same_as(self, other: "JournalServer") -> bool:
        return self.db == other.db and bool(self.url == other.url or set(self.ids) & set(other.ids))


@dataclass(frozen=True, eq=False)
class Changes:
    names: list[bytes]
    old_ms: Integers
    new_ms: Integers


def default_path() -> Path:
    name = f"rejitter-{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}.journal"
    return platformdirs.user_state_path("cachectl") / name


class Journal:
    """Checked whole when it is opened, and locked until it is closed."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._fd = path, descriptor
        self._end = _HEADER.size
        self._frames: list[int] = []  # where each starts; the first holds the origin
        self.keys = 0

    @classmethod
    @contextmanager
    def open(cls, path: Path, deployment: Deployment, *, create: bool) -> Iterator["Journal"]:
        """With `create`, a new journal, or more of one that an earlier run began."""
        try:
            if create:
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY, 0o600)
        except OSError as error:
            raise UsageError(f"cannot open the journal {path}: {error.strerror}") from error
        journal, here = cls(path, descriptor), JournalServer.of(deployment)
        try:
            journal._lock()
            if create and not os.fstat(descriptor).st_size:
                journal._write(json.dumps(asdict(here)).encode())
            elif not (origin := journal._check()).same_as(here):
                raise UsageError(
                    f"{path} is the journal of another server or database, {origin.url}",
                    "Nothing was changed.",
                )
            yield journal
        finally:
            os.close(descriptor)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotFinish(f"another cachectl is using the journal {self.path}") from None

    def reserve(self, keys: int, name_bytes: int) -> None:
        needed = keys * _BYTES_A_KEY + name_bytes
        if shutil.disk_usage(self.path.parent).free < needed:
            raise CannotFinish(
                f"the journal {self.path} needs {needed:,} bytes, and its disk is too full",
                "Nothing was changed. --journal chooses another place.",
            )

    def append(self, changes: Changes) -> None:
        count = len(changes.names)
        lengths = np.fromiter(map(len, changes.names), "<u4", count)
        arrays = (changes.old_ms.astype("<i8"), changes.new_ms.astype("<i8"), lengths)
        parts = [count.to_bytes(4, "little"), *(array.tobytes() for array in arrays)]
        self._write(b"".join([*parts, *changes.names]))
        self.keys += count

    def _write(self, payload: bytes) -> None:
        frame = _FRAME.pack(len(payload), zlib.crc32(payload)) + payload
        header = _HEADER.pack(_MAGIC, _VERSION, self._end + len(frame))
        try:
            # The header counts a frame only once the frame is on disk.
            for data, offset in ((frame, self._end), (header, 0)):
                if os.pwrite(self._fd, data, offset) < len(data):
                    raise OSError(0, "No space left on device")
                os.fsync(self._fd)
            if not self._frames:  # an empty file may have been there, with another mode
                os.fchmod(self._fd, 0o600)
        except OSError as error:
            raise CannotFinish(f"cannot write the journal {self.path}: {error.strerror}") from error
        self._frames.append(self._end)
        self._end += len(frame)

    def _check(self) -> JournalServer:
        header = os.pread(self._fd, _HEADER.size, 0)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise UsageError(f"{self.path} is not a cachectl journal", "Nothing was changed.")
        _, version, whole = _HEADER.unpack(header)
        if version != _VERSION:
            raise UsageError(f"{self.path} has journal format {version}", "Upgrade cachectl.")
        while self._end < whole or not self._frames:
            payload = self._read(self._end)
            self.keys += int.from_bytes(payload[:4], "little") if self._frames else 0
            self._frames.append(self._end)
            self._end += _FRAME.size + len(payload)
        if self._end != whole:
            raise self._damaged(0)
        return JournalServer(**json.loads(self._read(self._frames[0])))

    def _read(self, offset: int) -> bytes:
        frame = os.pread(self._fd, _FRAME.size, offset).ljust(_FRAME.size, b"\xff")
        length, checksum = _FRAME.unpack(frame)
        if not 0 < length <= os.fstat(self._fd).st_size - offset - _FRAME.size:
            raise self._damaged(offset)
        payload = os.pread(self._fd, length, offset + _FRAME.size)
        if zlib.crc32(payload) != checksum:
            raise self._damaged(offset)
        return payload

    def _damaged(self, offset: int) -> UsageError:
        return UsageError(
            f"the journal {self.path} is damaged or cut short at byte {offset:,}",
            "Nothing was changed.",
        )

    def newest_first(self) -> Iterator[Changes]:
        for offset in reversed(self._frames[1:]):
            payload = self._read(offset)
            count = int.from_bytes(payload[:4], "little")
            old_ms, new_ms = np.frombuffer(payload, "<i8", 2 * count, 4).reshape(2, count)
            lengths = np.frombuffer(payload, "<u4", count, 4 + 16 * count).tolist()
            bounds = accumulate(lengths, initial=4 + _BYTES_A_KEY * count)
            yield Changes([payload[start:end] for start, end in pairwise(bounds)], old_ms, new_ms)
