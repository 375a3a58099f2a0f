"""Holds names in a file that has no name, and so cannot outlive the process."""

import marshal
import tempfile
from collections.abc import Iterator
from typing import Generic, TypeVar

from cachectl.errors import CannotFinish

Record = TypeVar("Record")


class Spool(Generic[Record]):
    """Records are tuples of numbers, bytes and lists of them."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.size_bytes = 0

    def add(self, record: Record) -> None:
        packed = marshal.dumps(record, 2)  # type: ignore[arg-type]
        try:
            self._file.write(len(packed).to_bytes(8) + packed)
            self._file.flush()
        except OSError as error:
            raise CannotFinish(
                f"cannot keep the list of keys in {tempfile.gettempdir()}: {error.strerror}",
                "TMPDIR chooses another folder.",
            ) from error
        self.size_bytes += len(packed)

    def __iter__(self) -> Iterator[Record]:
        self._file.seek(0)
        while length := self._file.read(8):
            yield marshal.loads(self._file.read(int.from_bytes(length)))

    def close(self) -> None:
        self._file.close()
