"""Finds and reads the config file. Nothing in it is ignored: a typo must not turn a check off."""

import re
import stat
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachectl.config import Attestation, Config, DeclaredFamily, StaleCheck, Waiver
from cachectl.config.section import Section
from cachectl.errors import UsageError
from cachectl.units import parse_duration, parse_size

FILE_NAME = "cachectl.toml"
VERSION = 1
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Vocabulary:
    """What a config may name. `rules` gives each one's thresholds, and is slow to load."""

    rules: Callable[[], Mapping[str, Mapping[str, Callable[[str], float]]]]
    gates: Sequence[str]
    url_rules: Callable[[], Sequence[str]]  # those whose findings have a URL, not a family


def load_config(named: str | None, known: Vocabulary) -> Config:
    path = find_config() if named is None else Path(named)
    if path is None:
        return Config()
    table = _read(path)
    if table is None:
        raise UsageError(f"{path} has no [tool.cachectl] table")
    return _config(table, known)


def find_config() -> Path | None:
    for folder in (Path.cwd(), *Path.cwd().parents):
        # Anyone can write to /tmp, and a config file chooses where passwords are sent.
        if folder != Path.cwd() and folder.stat().st_mode & stat.S_ISVTX:
            break
        if (folder / FILE_NAME).is_file():
            return folder / FILE_NAME
        if (shared := folder / "pyproject.toml").is_file() and _read(shared) is not None:
            return shared
        if (folder / ".git").exists():
            break
    return None


def add_entries(path: Path, **lines_for: Callable[[str], str]) -> None:
    """For each list of the config, appends the lines for the name that it has in this file."""
    text = path.read_bytes().decode("utf-8-sig")
    nested = "tool" in tomllib.loads(text)
    lines = ""
    for name, lines_of in lines_for.items():
        spelled = re.search(rf"(?im)^\s*\[\[\s*((?:tool\.cachectl\.)?{name})\s*\]\]", text)
        usual = f"tool.cachectl.{name}" if nested else name
        lines += lines_of(spelled[1] if spelled else usual)
    addition = (("\n" if not text.endswith("\n") else "") + lines) if lines else ""
    try:
        tomllib.loads(text + addition)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{path} lists its families or checks in a form that cannot be added to",
            "Add these by hand: " + " ".join(lines.split()),
        ) from error
    with path.open("a", encoding="utf-8", newline="\r\n" if "\r\n" in text else "\n") as file:
        file.write(addition)


def _read(path: Path) -> Section | None:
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
        return Section(values, str(path))
    tools = values.get("tool")
    if not isinstance(tools, dict) or "cachectl" not in tools:
        return None if path.name == "pyproject.toml" else Section(values, str(path))
    return Section(tools["cachectl"], f"{path}, [tool.cachectl]")


def _config(table: Section, known: Vocabulary) -> Config:
    table.allow("version", *Config.__dataclass_fields__)
    if str(table.values.get("version", VERSION)) != str(VERSION):
        table.fail(f"this cachectl reads version {VERSION} only", "Upgrade cachectl.")
    families = tuple(map(_family, table.tables("families")))
    patterns = [family.pattern for family in families]
    if len(set(patterns)) < len(patterns):
        table.fail(f"the family '{max(patterns, key=patterns.count)}' is declared twice")
    checks = tuple(map(_stale_check, table.tables("stale_checks")))
    names = [check.name for check in checks]
    if len(set(names)) < len(names):
        table.fail(f"'{max(names, key=names.count)}' is checked twice")
    metrics_url = table.text("metrics_url")
    edge_urls = table.texts("edge_urls")
    for key, urls in (("metrics_url", filter(None, [metrics_url])), ("edge_urls", edge_urls or ())):
        if not all(url.lower().startswith(("http://", "https://")) for url in urls):
            table.fail(f"'{key}' must start with http:// or https://")
    return Config(
        url=table.text("url"),
        dsn=table.text("dsn"),
        families=families,
        thresholds=_thresholds(table.table("thresholds"), known),
        waivers=tuple(_waiver(each, known) for each in table.tables("waivers")),
        attestations=tuple(_attestation(each, known) for each in table.tables("attestations")),
        critical_tables=table.texts("critical_tables"),
        metrics_url=metrics_url,
        machine_memory=table.quantity("machine_memory", parse_size),
        stale_checks=checks,
        edge_urls=edge_urls,
    )


def _stale_check(table: Section) -> StaleCheck:
    table.allow(*StaleCheck.__dataclass_fields__)
    texts = table.text("key"), table.text("query"), table.text("app")
    check = StaleCheck(
        *texts, table.texts("ignore_fields") or (), table.quantity("settle", parse_duration)
    )
    if not check.is_whole:
        table.fail("a check has a 'key' and a 'query', or else an 'app'")
    return check


def _family(table: Section) -> DeclaredFamily:
    table.allow("pattern", "kind", "no_ttl_reason", "no_evict_reason")
    kind: Any = table.choice("kind", ["cache", "state", "index", "unknown"])
    reasons = table.text("no_ttl_reason"), table.text("no_evict_reason")
    return DeclaredFamily(table.required("pattern"), kind, *reasons)


def _thresholds(table: Section, known: Vocabulary) -> dict[str, dict[str, float]]:
    if not table.values:
        return {}
    rules = {rule: parsers for rule, parsers in known.rules().items() if parsers}
    table.allow(*rules)
    thresholds = {}
    for rule, parsers in rules.items():
        given = table.table(rule)
        given.allow(*parsers)
        numbers = {name: given.quantity(name, parse) for name, parse in parsers.items()}
        thresholds[rule] = {name: n for name, n in numbers.items() if n is not None}
    return thresholds


def _waiver(table: Section, known: Vocabulary) -> Waiver:
    table.allow("rule", "gate", "family", "url", "reason", "until")
    if ("rule" in table.values) == ("gate" in table.values):
        table.fail("a waiver names either a 'rule' or a 'gate'")
    rule, gate = table.choice("rule", list(known.rules())), table.choice("gate", known.gates)
    for key, fits in (("family", False), ("url", True)):
        if key in table.values and gate:
            table.fail(f"'{key}' goes with 'rule', since a gate is waived whole")
        if key in table.values and (rule in known.url_rules()) != fits:
            table.fail(f"the findings of {rule} have no '{key}'")
    reason, until = table.required("reason"), table.date("until")
    return Waiver(rule, reason, until, table.text("family"), gate, table.text("url"))


def _attestation(table: Section, known: Vocabulary) -> Attestation:
    table.allow("gate", "reason", "until")
    gate = table.choice("gate", known.gates) or table.required("gate")
    return Attestation(gate, table.required("reason"), table.date("until"))
