"""The server's `name:value` and `name=value` texts."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from cachectl.errors import CannotFinish
from cachectl.units import format_size

# Some services write 0 for what they do not tell. No running server has these at 0.
_NEVER_ZERO = ("run_id", "used_memory", "used_memory_rss", "total_system_memory", "process_id")


class NotShown(CannotFinish):
    """A figure that the server does not give."""


@dataclass(frozen=True)
class Info:
    """INFO or CLUSTER INFO. Any field can be missing: managed services leave many out."""

    fields: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, reply: bytes) -> "Info":
        fields = fields_in(reply)
        for name in _NEVER_ZERO:
            if not fields.get(name, "").strip("0"):
                fields.pop(name, None)
        return cls(fields)

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def text(self, name: str) -> str:
        return self.fields.get(name, "")

    def number(self, name: str) -> float | None:
        try:
            number = float(self.text(name).rstrip("%"))
        except ValueError:
            return None
        return number if math.isfinite(number) else None

    def need(self, name: str) -> float:
        """For work that cannot go on without it. A rule that meets `NotShown` is not checked."""
        if (number := self.number(name)) is None:
            raise NotShown(f"this server's INFO has no {name}")
        return number

    def lacks(self, *names: str) -> str | None:
        absent = [name for name in names if name not in self]
        return f"this server's INFO has no {absent[0]}" if absent else None

    def sum_of_shown(self, *names: str) -> float:
        """For parts of a whole, where a server that does not name a part has none of it."""
        return sum(self.number(name) or 0 for name in names)

    def record(self, name: str) -> dict[str, str]:
        """A value such as `keys=5,expires=2`."""
        return pairs(self.text(name), ",")

    def records(self, prefix: str) -> dict[str, dict[str, str]]:
        names = (name for name in self.fields if name.startswith(prefix))
        return {name.removeprefix(prefix): self.record(name) for name in names}

    def replicas(self) -> list[dict[str, str]]:
        return [record for name, record in self.records("slave").items() if name.isdigit()]

    def calls(self, command: str) -> float:
        """Calls of a command, with its subcommands, since the statistics were last reset."""
        return sum(
            to_number(record.get("calls"))
            for name, record in self.records("cmdstat_").items()
            if name.partition("|")[0] == command
        )

    @property
    def buffer_bytes(self) -> float:
        names = ("clients_normal", "clients_slaves", "replication_backlog", "aof_buffer")
        return self.sum_of_shown(*(f"mem_{name}" for name in names))

    @property
    def main_cpu_s(self) -> float:
        """Of the thread that runs commands, where the server tells it apart."""
        thread = "_main_thread" if "used_cpu_sys_main_thread" in self else ""
        return self.sum_of_shown(f"used_cpu_sys{thread}", f"used_cpu_user{thread}")

    @property
    def version(self) -> tuple[int, ...]:
        """Redis's or Valkey's own. Empty if INFO does not say."""
        return tuple(map(int, re.findall(r"\d+", self.product)))

    @property
    def product(self) -> str:
        if "valkey_version" in self:  # Valkey also reports a fixed redis_version
            return f"Valkey {self.text('valkey_version')}"
        return f"Redis {self.text('redis_version')}".strip()


def fields_in(reply: bytes) -> dict[str, str]:
    lines = (line.partition(":") for line in reply.decode(errors="replace").splitlines())
    return {name: value for name, colon, value in lines if colon}


def total(infos: Iterable[Info], name: str) -> float | None:
    """Over several servers. It is unknown if any of them does not say."""
    numbers = [info.number(name) for info in infos]
    return None if None in numbers else sum(filter(None, numbers))


def memory_in_use(used_bytes: float | None, limit_bytes: float | None) -> str:
    """Such as "5 MB of 1 GB"."""
    used = "unknown" if used_bytes is None else format_size(used_bytes)
    if limit_bytes is None:
        return used if used_bytes is None else f"{used} of an unknown limit"
    return f"{used} of {format_size(limit_bytes)}" if limit_bytes else f"{used} with no limit"


def pairs(text: str, separator: str) -> dict[str, str]:
    parts = (part.partition("=") for part in text.split(separator))
    return {name: value for name, equals, value in parts if equals}


def to_number(text: str | None) -> float:
    try:
        return float((text or "").rstrip("%"))
    except ValueError:
        return 0.0
