"""The one table of output formats. Light, because --help needs their names."""

import importlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from cachectl.report.ci import Suite
    from cachectl.report.model import Document


@dataclass(frozen=True)
class Output:
    """A command's result, in each shape that a format may want."""

    data: Mapping[str, object]
    document: Callable[[], "Document"]
    suite: Callable[[], "Suite"] | None = None


Writer = Callable[[Output, TextIO], object]


def _json(output: Output, stream: TextIO) -> None:
    stream.write(json.dumps({"schema": 1, **output.data}, indent=2, default=str) + "\n")


def _document(module: str) -> Writer:
    def write(output: Output, stream: TextIO) -> None:
        importlib.import_module(f"cachectl.report.{module}").render(output.document(), stream)

    return write


def _suite(function: str) -> Writer:
    def write(output: Output, stream: TextIO) -> None:
        assert output.suite
        render = getattr(importlib.import_module("cachectl.report.ci"), function)
        stream.write(render(output.suite()))

    return write


FORMATS: dict[str, Writer] = {
    "text": _document("terminal"),
    "json": _json,
    "markdown": _document("markdown"),
    "html": _document("html"),
    "junit": _suite("junit"),
    "github": _suite("annotations"),
    "sarif": _suite("sarif"),
}
