"""Results as JUnit XML and as GitHub Actions annotations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from cachectl.text import printable


@dataclass(frozen=True)
class Case:
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    message: str
    details: Sequence[str] = ()
    doubtful: bool = False  # worth a warning, though it does not fail the build


def junit(suite_name: str, cases: Sequence[Case]) -> str:
    outcomes = [case.outcome for case in cases]
    counts = {"tests": len(cases), "failures": outcomes.count("failed"), "errors": 0}
    counts["skipped"] = outcomes.count("skipped")
    root = ElementTree.Element("testsuites")
    attributes = {"name": suite_name} | {name: str(count) for name, count in counts.items()}
    suite = ElementTree.SubElement(root, "testsuite", attributes)
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", name=case.name, classname=suite_name)
        if case.outcome == "passed":
            ElementTree.SubElement(element, "system-out").text = printable(case.message)
        else:
            tag = "failure" if case.outcome == "failed" else "skipped"
            child = ElementTree.SubElement(element, tag, message=printable(case.message))
            child.text = "\n".join(map(printable, [case.message, *case.details]))
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, "us-ascii")
    return xml.decode() + "\n"


def annotations(cases: Sequence[Case]) -> str:
    lines = []
    for case in cases:
        if case.outcome != "passed":
            level = (
                "error" if case.outcome == "failed" else "warning" if case.doubtful else "notice"
            )
            parts = (printable(part).replace("%", "%25") for part in [case.message, *case.details])
            lines.append(f"::{level} title=cachectl {case.name}::{'%0A'.join(parts)}")
    passed = sum(case.outcome == "passed" for case in cases)
    return "\n".join([*lines, f"cachectl: {passed} of {len(cases)} passed", ""])
