"""Converts the output of testing/line_recorder into coverage.py's data file, and reports on it."""

import sys
from collections import defaultdict
from pathlib import Path

from coverage import Coverage


def write_reports(recording: Path) -> None:
    """Print the line coverage in `recording`, and write it to .coverage and htmlcov/."""
    line_numbers: dict[str, set[int]] = defaultdict(set)
    for entry in recording.read_text().splitlines():
        path, _, line_number = entry.rpartition(":")
        line_numbers[path].add(int(line_number))
    coverage = Coverage()
    coverage.erase()
    data = coverage.get_data()
    data.add_lines(line_numbers)
    # A module that no test imports counts as 0%.
    data.touch_files([str(path.resolve()) for path in Path("cri_shim").rglob("*.py")])
    coverage.html_report()
    coverage.report()


if __name__ == "__main__":
    write_reports(Path(sys.argv[1]))
