"""The command line of an OCI runtime, and detection of wrappers around runc and crun."""

import mmap
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import msgspec
import structlog

from cri_shim.cgroups.stats import CgroupUsage
from cri_shim.errors import RuntimeFailed
from cri_shim.keeper.runtime_process import (
    CONSOLE_SOCKET_PLACEHOLDER,
    LOG_FILE_PLACEHOLDER,
    PID_FILE_PLACEHOLDER,
    SPEC_FILE_PLACEHOLDER,
)
from cri_shim.linux import readonly_executable
from cri_shim.linux.process import run_process

log = structlog.get_logger()

_LOG_OPTIONS = ("--log", LOG_FILE_PLACEHOLDER, "--log-format", "json")
# Every value is passed as an argument. A failure empties the PID file, because a keeper that
# adopts the start treats a PID as success.
_CREATE_AND_START_SCRIPT = """
id=$1 bundle=$2 pid_file=$3 console=$4; shift 4
"$@" create --bundle "$bundle" ${pid_file:+--pid-file "$pid_file"} \\
  ${console:+--console-socket "$console"} "$id" && "$@" start "$id" && exit
status=$?
[ -z "$pid_file" ] || : >"$pid_file"
exit $status
"""
# The Go linker records an executable's main package after this sentinel.
_GO_MAIN_PACKAGE_PATTERN = re.compile(
    re.escape(bytes.fromhex("3077af0c9274080241e1c107e6d618e6") + b"path\t") + rb"(.*)\n"
)
_RUNC_PACKAGE = b"github.com/opencontainers/runc"
# A symbol imported from libcrun, and a string that a statically linked libcrun contains.
_CRUN_MARKERS = (b"libcrun_container_run\0", b"run.oci.handler\0")


@dataclass
class OciCli:
    """Builds the commands that the keeper runs, and runs the others in the daemon."""

    runtime_path: str
    state_directory: str
    is_systemd_cgroup: bool
    timeout_seconds: float
    arguments: tuple[str, ...] = ()
    """The handler's global options, which precede every subcommand."""

    def build_run_command(
        self, container_id: str, bundle_directory: Path, *, tty: bool
    ) -> list[str]:
        """Return the command that starts `container_id` from `bundle_directory`, detached.

        One `run` is faster than `create` and `start`, but a wrapper such as
        nvidia-container-runtime edits the spec on `create` only.
        """
        if is_runc_or_crun(self.runtime_path):
            command = self._build_detached_command("run", tty=tty)
            return [*command, "--bundle", str(bundle_directory), container_id]
        return self.build_create_start_command(container_id, bundle_directory, tty=tty)

    def build_create_command(
        self, container_id: str, bundle_directory: Path, *, tty: bool
    ) -> list[str]:
        """Return the command that creates `container_id` from `bundle_directory`."""
        command = self._build_process_command("create", tty=tty)
        return [*command, "--bundle", str(bundle_directory), container_id]

    def build_create_start_command(
        self,
        container_id: str,
        bundle_directory: Path,
        *,
        tty: bool,
        pid_file: str = PID_FILE_PLACEHOLDER,
        global_options: Sequence[str] = (),
    ) -> list[str]:
        """Return a command that runs `create`, then `start`. An empty `pid_file` writes none."""
        console_socket = CONSOLE_SOCKET_PLACEHOLDER if tty else ""
        arguments = [container_id, str(bundle_directory), pid_file, console_socket]
        runtime = [*self.build_base_command(), *_LOG_OPTIONS, *global_options]
        return ["/bin/sh", "-c", _CREATE_AND_START_SCRIPT, "cri-shim-start", *arguments, *runtime]

    def build_restore_command(
        self, container_id: str, bundle_directory: Path, images_directory: Path, *, tty: bool
    ) -> list[str]:
        """Return the command that restores `container_id` from CRIU's `images_directory`."""
        command = self._build_detached_command("restore", tty=tty)
        criu_options = _build_criu_options(images_directory, bundle_directory)
        return [*command, *criu_options, "--bundle", str(bundle_directory), container_id]

    def build_exec_command(self, container_id: str, *, tty: bool) -> list[str]:
        """Return the command that starts a process in `container_id`, detached."""
        command = self._build_detached_command("exec", tty=tty)
        return [*command, "--process", SPEC_FILE_PLACEHOLDER, container_id]

    async def start_container(self, container_id: str) -> None:
        """Run the command of the created `container_id`."""
        await self.run_command("start", container_id)

    async def get_status(self, container_id: str) -> str:
        """Return the OCI status of `container_id`, such as created or running."""
        output = await self.run_command("state", container_id)
        try:
            return msgspec.json.decode(output, type=_ContainerState).status
        except msgspec.DecodeError as error:
            raise RuntimeFailed(f"{self.runtime_path} state: {error}") from error

    async def delete_container(self, container_id: str) -> None:
        """Delete the exited `container_id`. Omit --force, with which runc always sleeps 100 ms."""
        await self.run_command("delete", container_id)

    async def kill_container(self, container_id: str, signal_number: int) -> None:
        """Send `signal_number` to the main process of `container_id`."""
        await self.run_command("kill", container_id, str(signal_number))

    async def pause_container(self, container_id: str) -> None:
        """Freeze `container_id`."""
        await self.run_command("pause", container_id)

    async def resume_container(self, container_id: str) -> None:
        """Thaw `container_id`."""
        await self.run_command("resume", container_id)

    async def checkpoint_container(
        self,
        container_id: str,
        images_directory: Path,
        work_directory: Path,
        timeout_seconds: float,
        *,
        allow_tcp: bool,
    ) -> None:
        """Dump `container_id` into `images_directory`. CRIU logs to `work_directory`."""
        options = ["--leave-running", *_build_criu_options(images_directory, work_directory)]
        if allow_tcp:
            options.append("--tcp-established")
        await self.run_command(
            "checkpoint", *options, container_id, timeout_seconds=timeout_seconds
        )

    async def get_stats(self, container_id: str) -> CgroupUsage:
        """Return the usage that `events --stats` reports for `container_id`."""
        output = await self.run_command("events", "--stats", container_id)
        try:
            stats = msgspec.json.decode(output, type=_StatsEvent).data
        except msgspec.DecodeError as error:
            log.warning(
                "cannot parse the runtime's stats", container=container_id, error=str(error)
            )
            raise RuntimeFailed(str(error)) from error
        return CgroupUsage(
            cpu_nanoseconds=stats.cpu.usage.total,
            memory_bytes=stats.memory.usage.usage,
            task_count=stats.pids.current,
        )

    async def run_command(self, *arguments: str, timeout_seconds: float = 0) -> bytes:
        """Run the runtime with `arguments` and return its stdout, or raise RuntimeFailed."""
        try:
            executable, environment = readonly_executable.prepare_executable(self.runtime_path)
            result = await run_process(
                [*self.build_base_command(), *arguments],
                executable=executable,
                env=environment,
                timeout=timeout_seconds or self.timeout_seconds,
            )
        except OSError as error:
            raise RuntimeFailed(f"{self.runtime_path} {arguments[0]}: {error}") from error
        if result.exit_code:
            raise RuntimeFailed(f"{self.runtime_path} {arguments[0]}: {result.error_message}")
        return result.stdout

    def parse_runtime_error(self, log_text: str) -> str:
        """Return the last error in the JSON log `log_text`. A line that is not JSON is an error."""
        errors = []
        for line in log_text.splitlines():
            try:
                entry = msgspec.json.decode(line.encode(errors="replace"), type=_LogEntry)
            except msgspec.DecodeError:
                errors.append(line)
            else:
                if entry.level in ("error", "fatal"):
                    errors.append(entry.msg)
        return f"{os.path.basename(self.runtime_path)}: {errors[-1] if errors else log_text}"

    def build_base_command(self) -> list[str]:
        """Return the executable and the global options with which every command starts."""
        cgroup_options = ["--systemd-cgroup"] if self.is_systemd_cgroup else []
        return [self.runtime_path, *self.arguments, "--root", self.state_directory, *cgroup_options]

    def _build_detached_command(self, subcommand: str, *, tty: bool) -> list[str]:
        return self._build_process_command(subcommand, "--detach", tty=tty)

    def _build_process_command(self, *subcommand: str, tty: bool) -> list[str]:
        options = ["--pid-file", PID_FILE_PLACEHOLDER]
        if tty:
            options += ["--console-socket", CONSOLE_SOCKET_PLACEHOLDER]
        return [*self.build_base_command(), *_LOG_OPTIONS, *subcommand, *options]


def is_runc_or_crun(path: str) -> bool:
    """Return whether `path` is runc or crun itself, not a wrapper. Cached until it changes."""
    try:
        status = os.stat(path)
        return _inspect_executable(path, (status.st_dev, status.st_ino, status.st_ctime_ns))
    except OSError, ValueError:  # mmap raises ValueError for an empty file.
        return False


class _LogEntry(msgspec.Struct):
    level: str
    msg: str


class _ContainerState(msgspec.Struct):
    status: str


class _Usage(msgspec.Struct, frozen=True):
    total: int = 0
    usage: int = 0


class _ControllerStats(msgspec.Struct, frozen=True):
    usage: _Usage = _Usage()
    current: int = 0


class _ContainerStats(msgspec.Struct):
    cpu: _ControllerStats = _ControllerStats()
    memory: _ControllerStats = _ControllerStats()
    pids: _ControllerStats = _ControllerStats()


class _StatsEvent(msgspec.Struct):
    data: _ContainerStats


def _build_criu_options(images_directory: Path, work_directory: Path) -> list[str]:
    paths = ["--image-path", str(images_directory), "--work-path", str(work_directory)]
    return [*paths, "--file-locks"]


@lru_cache(maxsize=32)
def _inspect_executable(path: str, _file_version: tuple[int, int, int]) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        if contents[:4] != b"\x7fELF":
            return False
        if go_packages := set(_GO_MAIN_PACKAGE_PATTERN.findall(contents)):
            return go_packages == {_RUNC_PACKAGE}
        return any(contents.find(marker) >= 0 for marker in _CRUN_MARKERS)
