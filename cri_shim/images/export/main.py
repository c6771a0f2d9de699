"""The archive writer's entry point."""

import sys

lazy from cri_shim.images.export.writer import write_planned_archive


def main() -> None:
    """Write one archive. The command-line arguments are the daemon's `sys.path`."""
    sys.path += [directory for directory in sys.argv[1:] if directory not in sys.path]
    write_planned_archive()
