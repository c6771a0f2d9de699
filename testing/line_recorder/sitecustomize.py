"""Appends each executed line of cri_shim to the file $CRI_COVERAGE_FILE, as "PATH:LINE".

scripts/coverage puts this directory on PYTHONPATH. coverage.py's own collector does not suit these
processes: it saves at exit, whereas tests end them with SIGKILL, and the keeper, the reaper and the
pull workers run with `python -I -S`, which ignores its start-up hook.
"""

import fcntl
import os
import sys
from types import CodeType

_REPOSITORY_ROOT = __file__.rsplit("/", 3)[0]
_MIN_DESCRIPTOR = 512  # above those that a process assigns with dup2


def record_lines(output_path: str) -> None:
    """Record to `output_path`, in this process and in the isolated interpreters that it starts."""
    opened_fd = os.open(output_path, os.O_WRONLY | os.O_APPEND)
    output_fd = fcntl.fcntl(opened_fd, fcntl.F_DUPFD_CLOEXEC, _MIN_DESCRIPTOR)
    os.close(opened_fd)
    monitoring = sys.monitoring
    package_prefix = f"{_REPOSITORY_ROOT}/cri_shim/"

    def on_line(code: CodeType, line_number: int) -> object:
        if code.co_filename.startswith(package_prefix):
            os.write(output_fd, f"{code.co_filename}:{line_number}\n".encode())
        return monitoring.DISABLE  # report each line once

    monitoring.use_tool_id(monitoring.COVERAGE_ID, "line_recorder")
    monitoring.register_callback(monitoring.COVERAGE_ID, monitoring.events.LINE, on_line)
    monitoring.set_events(monitoring.COVERAGE_ID, monitoring.events.LINE)
    _patch_python_command(output_path)


def _patch_python_command(output_path: str) -> None:
    # Not `lazy import`, which the previous release's interpreter could not parse.
    from cri_shim.linux import interpreter

    build_original_command = interpreter.build_python_command
    preamble = (
        f"import sys; sys.path.append({_REPOSITORY_ROOT!r}); "
        "from testing.line_recorder.sitecustomize import record_lines; "
        f"record_lines({output_path!r}); "
    )

    def build_python_command(module: str, *arguments: str) -> list[str]:
        command = build_original_command(module, *arguments)
        source_index = command.index("-c") + 1
        command[source_index] = preamble + command[source_index]
        return command

    interpreter.build_python_command = build_python_command


# Other environments, such as the previous release's, have their own copy of the package.
if __name__ == "sitecustomize" and sys.prefix == f"{_REPOSITORY_ROOT}/.venv":
    _output_path = os.environ.get("CRI_COVERAGE_FILE", "")
    if os.access(_output_path, os.W_OK):
        record_lines(_output_path)
