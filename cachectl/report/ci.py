"""Results as JUnit XML, GitHub Actions annotations and SARIF."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote
from xml.etree import ElementTree

from cachectl import __version__
from cachectl.text import printable


@dataclass(frozen=True)
class Case:
    name: str  # the id of a rule or a gate
    outcome: Literal["passed", "failed", "skipped"]
    message: str
    details: Sequence[str] = ()
    level: Literal["error", "warning", "note"] = "note"
    subjects: Sequence[str] = ()  # key families
    checked: bool = True  # otherwise it says why there is no verdict


@dataclass(frozen=True)
class Suite:
    name: str
    cases: Sequence[Case]
    descriptions: Mapping[str, str]  # by the name of a case
    anchor: str  # code scanning shows only results that name a file


def junit(suite: Suite) -> str:
    outcomes = [case.outcome for case in suite.cases]
    counts = {"tests": len(outcomes), "failures": outcomes.count("failed"), "errors": 0}
    counts["skipped"] = outcomes.count("skipped")
    root = ElementTree.Element("testsuites")
    attributes = {"name": suite.name} | {name: str(count) for name, count in counts.items()}
    parent = ElementTree.SubElement(root, "testsuite", attributes)
    taken: dict[str, int] = {}
    for case in suite.cases:
        # Viewers show one case of each name.
        name = printable(
            f"{case.name} {case.subjects[0]}" if len(case.subjects) == 1 else case.name
        )
        taken[name] = taken.get(name, 0) + 1
        if taken[name] > 1:
            name += f" ({taken[name]})"
        element = ElementTree.SubElement(parent, "testcase", name=name, classname=suite.name)
        if case.outcome == "passed":
            ElementTree.SubElement(element, "system-out").text = printable(case.message)
        else:
            tag = "failure" if case.outcome == "failed" else "skipped"
            child = ElementTree.SubElement(element, tag, message=printable(case.message))
            child.text = "\n".join(_lines(case))
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, "us-ascii")
    return xml.decode() + "\n"


def _lines(case: Case) -> list[str]:
    return [printable(line) for line in (case.message, *case.details)]


def annotations(suite: Suite) -> str:
    lines = []
    for case in suite.cases:
        if case.outcome != "passed":
            level = "notice" if case.level == "note" else case.level
            text = "%0A".join(line.replace("%", "%25") for line in _lines(case))
            lines.append(f"::{level} title=cachectl {case.name}::{text}")
    passed = sum(case.outcome == "passed" for case in suite.cases)
    return "\n".join([*lines, f"cachectl: {passed} of {len(suite.cases)} passed", ""])


def sarif(suite: Suite) -> str:
    rules = [
        {"id": name, "shortDescription": {"text": text}}
        for name, text in suite.descriptions.items()
    ]
    open_cases = [case for case in suite.cases if case.outcome != "passed"]
    notices = [
        {"level": "note", "message": _sarif_message(case), "associatedRule": {"id": case.name}}
        for case in open_cases
        if not case.checked
    ]
    run = {
        "tool": {"driver": {"name": "cachectl", "version": __version__, "rules": rules}},
        "automationDetails": {"id": f"{suite.name}/"},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notices}],
        "results": [_sarif_result(case, suite.anchor) for case in open_cases if case.checked],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _sarif_message(case: Case) -> dict[str, str]:
    # In SARIF's plain text, `[text](target)` is a link.
    return {"text": "\n".join(_lines(case)).replace("](", "] (")}


def _sarif_result(case: Case, anchor: str) -> dict[str, object]:
    place = {"artifactLocation": {"uri": quote(anchor)}, "region": {"startLine": 1}}
    families = [{"name": subject, "kind": "resource"} for subject in dict.fromkeys(case.subjects)]
    # A finding about several families stays the same one as they come and go.
    identity = f"{case.name} {case.subjects[0] if len(case.subjects) == 1 else ''}"
    fingerprint = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16]
    return {
        "ruleId": case.name,
        "level": case.level,
        "message": _sarif_message(case),
        "locations": [{"physicalLocation": place, "logicalLocations": families}],
        "partialFingerprints": {"primaryLocationLineHash": f"{fingerprint}:1"},
    }
