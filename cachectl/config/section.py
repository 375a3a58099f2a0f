"""One TOML table, read with errors that name the place and the nearest right word."""

import datetime
from collections.abc import Callable, Sequence
from typing import NoReturn

from cachectl.errors import UsageError, did_you_mean


def _folded(word: str) -> str:
    return word.strip().lower().replace("-", "_")


class Section:
    """Keys and fixed words match in any letter case, with `-` or `_`."""

    def __init__(self, values: object, place: str) -> None:
        self.place = place
        if not isinstance(values, dict):
            self.fail("this must be a table")
        self._spelling: dict[str, str] = {}
        for key in values:
            if self._spelling.setdefault(_folded(key), key) != key:
                self.fail(f"'{key}' and '{self._spelling[_folded(key)]}' are the same key")
        self.values: dict[str, object] = {_folded(key): value for key, value in values.items()}

    def fail(self, problem: str, hint: str = "") -> NoReturn:
        raise UsageError(f"{self.place}: {problem}", hint)

    def allow(self, *keys: str) -> None:
        for key in self.values.keys() - set(map(_folded, keys)):
            self.fail(f"unknown key '{self._spelling[key]}'", did_you_mean(key, keys))

    def table(self, key: str) -> "Section":
        return Section(self.values.get(_folded(key), {}), f"{self.place}, {key}")

    def tables(self, key: str) -> list["Section"]:
        items = self.values.get(key, [])
        if not isinstance(items, list):
            self.fail(f"'{key}' must be a list of tables", f"Start each one with [[{key}]].")
        return [
            Section(item, f"{self.place}, [[{key}]] no. {n}") for n, item in enumerate(items, 1)
        ]

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        if value is not None and (not isinstance(value, str) or not value.strip()):
            self.fail(f"'{key}' must be text in quotes, and not empty")
        return value

    def texts(self, key: str) -> tuple[str, ...] | None:
        value = self.values.get(key)
        if value is None:
            return None
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) and item.strip() for item in items):
            self.fail(f"'{key}' must be a list of names in quotes")
        return tuple(str(item).strip() for item in items)

    def required(self, key: str) -> str:
        return self.text(key) or self.fail(f"'{key}' is missing")

    def choice(self, key: str, choices: Sequence[str]) -> str | None:
        word = self.text(key)
        if word is None:
            return None
        found = {_folded(choice): choice for choice in choices}.get(_folded(word))
        return found or self.fail(f"there is no {key} '{word}'", did_you_mean(word, choices))

    def date(self, key: str) -> datetime.date:
        value = self.values.get(key) or self.fail(f"'{key}' is missing", f"Add {key} = YYYY-MM-DD.")
        try:
            return datetime.datetime.fromisoformat(str(value).strip()).date()
        except ValueError:
            self.fail(f"'{value}' is not a date", f"Write {key} = YYYY-MM-DD.")

    def quantity(self, key: str, parse: Callable[[str], float]) -> float | None:
        if key not in self.values:
            return None
        try:
            return parse(str(self.values[key]))
        except UsageError as error:
            self.fail(f"{key}: {error}")
