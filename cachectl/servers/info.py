"""The server's `name:value` and `name=value` texts."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Info:
    """INFO or CLUSTER INFO. Any field can be missing: managed services leave many out."""

    fields: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, reply: bytes) -> "Info":
        lines = (line.partition(":") for line in reply.decode(errors="replace").splitlines())
        return cls({name: value for name, colon, value in lines if colon})

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def text(self, name: str) -> str:
        return self.fields.get(name, "")

    def number(self, name: str) -> float:
        """0 when missing. Use `in` where that differs from zero."""
        return to_number(self.text(name))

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
        return sum(self.number(f"mem_{name}") for name in names)

    @property
    def main_cpu_s(self) -> float:
        """Of the thread that runs commands, where the server tells it apart."""
        thread = "_main_thread" if "used_cpu_sys_main_thread" in self else ""
        return self.number(f"used_cpu_sys{thread}") + self.number(f"used_cpu_user{thread}")

    @property
    def version(self) -> tuple[int, ...]:
        """Redis's or Valkey's own. Empty if INFO does not say."""
        return tuple(map(int, re.findall(r"\d+", self.product)))

    @property
    def product(self) -> str:
        if "valkey_version" in self:  # Valkey also reports a fixed redis_version
            return f"Valkey {self.text('valkey_version')}"
        return f"Redis {self.text('redis_version')}".strip()


def pairs(text: str, separator: str) -> dict[str, str]:
    parts = (part.partition("=") for part in text.split(separator))
    return {name: value for name, equals, value in parts if equals}


def to_number(text: str | None) -> float:
    try:
        return float((text or "").rstrip("%"))
    except ValueError:
        return 0.0
