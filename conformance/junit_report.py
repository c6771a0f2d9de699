"""Merges the JUnit reports of pytest and critest, and prints a summary table."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from rich.console import Console
from rich.table import Table

OUTCOMES = ("passed", "failed", "lacking", "skipped")
# critest pulls one image by a fixed digest, which no fixture image can have.
_ONLINE_SPEC_NAME = "public image with digest should be pulled and removed"


class CaseResult(NamedTuple):
    """The result of one test case. `outcome` is one of OUTCOMES."""

    area: str
    name: str
    outcome: str
    message: str


def merge_reports(
    reports: Iterable[Path], output_path: Path, *, is_offline: bool
) -> list[CaseResult]:
    """Merge `reports` into the file `output_path`, and return their cases.

    With `is_offline`, a failure of the spec that requires a public registry counts as skipped.
    """
    root = ElementTree.Element("testsuites")
    cases = []
    for report in reports:
        for suite in ElementTree.parse(report).iter("testsuite"):
            root.append(suite)
            for element in suite.iter("testcase"):
                if is_offline and _ONLINE_SPEC_NAME in element.attrib["name"]:
                    _mark_skipped(suite, element, "needs a public registry")
                if case := _parse_case(report.stem, element):
                    cases.append(case)
    ElementTree.ElementTree(root).write(output_path, encoding="utf-8", xml_declaration=True)
    return cases


def has_passed(cases: Iterable[CaseResult]) -> bool:
    """Return whether at least one of `cases` passed, and none failed."""
    outcomes = {case.outcome for case in cases}
    return "passed" in outcomes and "failed" not in outcomes


def print_summary(cases: list[CaseResult]) -> None:
    """Print the failures in `cases`, and the counts for each area."""
    console = Console(highlight=False, markup=False, soft_wrap=True)
    for case in cases:
        if case.outcome == "failed":
            console.print(f"FAILED {case.area}: {case.name}", style="bold red")
            console.print(f"  {case.message}")
    areas: dict[str, Counter[str]] = defaultdict(Counter)
    for case in cases:
        areas[case.area][case.outcome] += 1
    table = Table("Area", caption="lacking: optional behaviour that this runtime does not have")
    for outcome in OUTCOMES:
        table.add_column(outcome, justify="right")
    for area, counts in [*sorted(areas.items()), ("all", sum(areas.values(), Counter()))]:
        cells = (str(counts[outcome] or "") for outcome in OUTCOMES)
        table.add_row(area, *cells, style="red" if counts["failed"] else None)
    console.print(table)


def _mark_skipped(suite: ElementTree.Element, element: ElementTree.Element, reason: str) -> None:
    if (failure := element.find("failure")) is not None:
        element.remove(failure)
        element.set("status", "skipped")
        ElementTree.SubElement(element, "skipped", message=reason)
        for key, change in (("failures", -1), ("skipped", 1)):
            suite.set(key, str(int(suite.attrib[key]) + change))


def _parse_case(source: str, element: ElementTree.Element) -> CaseResult | None:
    """Return the result in `element`, or None for a successful critest set-up or clean-up."""
    outcome, message = _parse_outcome(element)
    name = element.attrib["name"]
    if source == "suite":
        area = element.attrib["classname"].rpartition("test_")[2].replace("_", " ")
        return CaseResult(area, name, outcome, message)
    if spec := re.fullmatch(r"\[It\] (?:\[k8s.io\] )?((\w+(?: Context| Containers)?).*)", name):
        return CaseResult(f"critest: {spec[2]}", spec[1], outcome, message)
    return None if outcome == "passed" else CaseResult("critest", name, outcome, message)


def _parse_outcome(element: ElementTree.Element) -> tuple[str, str]:
    for child in element:
        if child.tag in ("failure", "error"):
            return "failed", " ".join(child.get("message", "").split())[:240]
        if child.tag == "skipped":
            return "lacking" if child.get("type") == "pytest.xfail" else "skipped", ""
    return "passed", ""
