"""The duration and CPU time of the runtime's own commands."""

import resource
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.bench import BenchmarkContext, require_condition
from cri_shim.cli.demo import DEMO_IMAGE, build_busybox_archive
from testing import node
from testing.runtimes import CriRuntime

RUN_COUNT = 9
type Arguments = Sequence[str | Path]


def measure_commands(bench: BenchmarkContext) -> None:
    """Time each command of the launched runtime RUN_COUNT times."""
    if not (runtime := bench.runtime):
        return
    executable, *flags = runtime.write_config()
    for name, arguments in _build_commands(runtime, flags).items():
        for _ in range(RUN_COUNT):
            _measure_command(bench, name, [executable, *arguments])
    bench.cri.RemoveImage(image={"image": DEMO_IMAGE})


def _measure_command(bench: BenchmarkContext, name: str, command: Arguments) -> None:
    before = _read_children_cpu_seconds()
    with bench.measure_time(f"Command: {name}"):
        result = subprocess.run(command, capture_output=True, text=True)
    bench.record_sample(f"CPU of command: {name}", (_read_children_cpu_seconds() - before) * 1000)
    require_condition(
        result.stdout and not result.returncode, f"{name} failed: {result.stderr or result.stdout}"
    )


def _read_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _build_commands(runtime: CriRuntime, flags: Arguments) -> dict[str, Arguments]:
    """Return each command's arguments by name. `flags` are the daemon's arguments."""
    common: dict[str, Arguments] = {"version": ["--version"], "help": ["--help"]}
    match runtime.name:
        case "containerd":
            return common | {
                "default configuration": ["config", "default"],
                "effective configuration": [*flags, "config", "dump"],
            }
        case "crio":
            return common | {
                "default configuration": [*flags, "config", "--default"],
                "effective configuration": [*flags, "config"],
                "completion script": [*flags, "complete", "bash"],
            }
    (archive := node.create_temporary_directory("archive") / "image.tar").write_bytes(
        build_busybox_archive()
    )
    socket: Arguments = ["--socket", runtime.socket]
    return common | {
        "default configuration": ["config", "defaults"],
        "effective configuration": ["config", "show", *flags[1:]],
        "completion script": ["completion", "bash"],
        "config check": ["config", "check", *flags[1:]],
        "doctor": ["doctor", *socket],
        "demo": ["demo", *socket],
        "import": ["import", *socket, archive],
        "pulls": ["pulls", *socket],
    }
