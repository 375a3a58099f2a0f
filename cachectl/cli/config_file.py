"""Finds and reads the config file. Nothing in it is ignored: a typo must not turn a check off."""

import stat
import tomllib
from pathlib import Path
from typing import Any

from cachectl.cli.config_table import Table
from cachectl.config import Config, DeclaredFamily, Waiver
from cachectl.errors import UsageError

FILE_NAME = "cachectl.toml"
VERSION = 1
_MAX_BYTES = 1 << 20


def load_config(named: str | None) -> Config:
    if named is not None:
        table = _read(Path(named))
        if table is None:
            raise UsageError(f"{named} has no [tool.cachectl] table")
        return _config(table)
    for folder in (Path.cwd(), *Path.cwd().parents):
        # Anyone can write to /tmp, and a config file chooses where passwords are sent.
        if folder != Path.cwd() and folder.stat().st_mode & stat.S_ISVTX:
            break
        for path in (folder / FILE_NAME, folder / "pyproject.toml"):
            if path.is_file() and (table := _read(path)) is not None:
                return _config(table)
        if (folder / ".git").exists():
            break
    return Config()


def _read(path: Path) -> Table | None:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if path.name == "pyproject.toml" and b"cachectl" not in raw:
        return None
    if len(raw) > _MAX_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB")
    try:
        values: dict[str, Any] = tomllib.loads(raw.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8", "Save it again as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path} nests too deeply, or has too long a number") from error
    if path.name != "pyproject.toml" and list(values) != ["tool"]:
        return Table(values, str(path))
    tools = values.get("tool")
    if not isinstance(tools, dict) or "cachectl" not in tools:
        return None if path.name == "pyproject.toml" else Table(values, str(path))
    return Table(tools["cachectl"], f"{path}, [tool.cachectl]")


def _config(table: Table) -> Config:
    table.allow("version", "url", "dsn", "families", "thresholds", "waivers")
    if str(table.values.get("version", VERSION)) != str(VERSION):
        table.fail(f"this cachectl reads version {VERSION} only", "Upgrade cachectl.")
    families = tuple(map(_family, table.tables("families")))
    patterns = [family.pattern for family in families]
    if len(set(patterns)) < len(patterns):
        table.fail(f"the family '{max(patterns, key=patterns.count)}' is declared twice")
    return Config(
        url=table.text("url"),
        dsn=table.text("dsn"),
        families=families,
        thresholds=_thresholds(table.table("thresholds")),
        waivers=tuple(map(_waiver, table.tables("waivers"))),
    )


def _family(table: Table) -> DeclaredFamily:
    table.allow("pattern", "kind", "no_ttl_reason")
    kind: Any = table.choice("kind", ["cache", "state", "index"])
    return DeclaredFamily(table.required("pattern"), kind, table.text("no_ttl_reason"))


def _thresholds(table: Table) -> dict[str, dict[str, float]]:
    if not table.values:
        return {}
    from cachectl.audit.rule import all_rules

    rules = all_rules()
    table.allow(*(rule.id for rule in rules.values() if rule.thresholds))
    thresholds = {}
    for rule in rules.values():
        given = table.table(rule.id)
        given.allow(*rule.thresholds)
        numbers = {name: given.quantity(name, t.parse) for name, t in rule.thresholds.items()}
        thresholds[rule.id] = {name: n for name, n in numbers.items() if n is not None}
    return thresholds


def _waiver(table: Table) -> Waiver:
    from cachectl.audit.rule import all_rules

    table.allow("rule", "family", "reason", "until")
    rule = table.choice("rule", list(all_rules())) or table.required("rule")
    return Waiver(rule, table.required("reason"), table.date("until"), table.text("family"))
