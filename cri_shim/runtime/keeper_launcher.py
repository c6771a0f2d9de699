"""Starting, configuring and restarting the keeper and its reaper."""

import asyncio
import marshal
import os
import resource
import signal
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import structlog

from cri_shim import layout
from cri_shim.cgroups import hierarchy
from cri_shim.errors import Unavailable
from cri_shim.keeper import procfs, protocol
from cri_shim.linux import process, syscalls
from cri_shim.linux.filesystem import closing_fd
from cri_shim.linux.interpreter import build_python_command
from cri_shim.util import thread_pool

log = structlog.get_logger()
_RLIMIT_COUNT = 16  # `resource` has no name for RLIMIT_LOCKS
_CGROUP_NAME = "cri-shim-keeper"
# Every module that the keeper or the reaper can load.
_SOURCE_PATTERNS = ("keeper/*.py", "linux/*.py", "cgroups/oom_counter.py", "layout.py")
_REAPER_REPLACEMENT_TIMEOUT_SECONDS = 5
# By default glibc returns each log buffer to the kernel, and faults it in again for the next read.
_MALLOC_ENVIRONMENT = dict.fromkeys(
    ["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(4 << 20)
)


def list_keeper_sources() -> list[Path]:
    """Return the source files that the build hash covers."""
    package_directory = Path(__file__).parents[1]
    return sorted(path for pattern in _SOURCE_PATTERNS for path in package_directory.glob(pattern))


def write_keeper_command(directory: Path) -> str:
    """Make the reaper in `directory` start this installation's keeper. Return its build hash."""
    source_paths = list_keeper_sources()
    code = b"".join([os.fsencode(sys.executable), *(path.read_bytes() for path in source_paths)])
    build_hash = f"{zlib.crc32(code):08x}"
    directory.mkdir(mode=0o700, exist_ok=True)
    command = build_python_command("cri_shim.keeper.server", build_hash, str(directory))
    content = marshal.dumps(command, 2)  # the last version that gives equal values equal bytes
    command_path = directory / layout.KEEPER_COMMAND_FILE
    if not command_path.exists() or command_path.read_bytes() != content:
        temporary_path = command_path.with_suffix(".new")
        temporary_path.write_bytes(content)
        temporary_path.rename(command_path)
    return build_hash


async def start_keeper(directory: Path, cgroups: hierarchy.CgroupManager) -> None:
    """Start a reaper and a keeper in `directory`, in their own scope or cgroup of `cgroups`.

    Stopping the daemon's service then does not kill them. Raise Unavailable on failure.
    """
    command = build_python_command("cri_shim.keeper.bootstrap", str(directory))
    if hierarchy.is_systemd_running():
        unit = f"--unit={_CGROUP_NAME}-{os.urandom(4).hex()}"
        scope = ["systemd-run", "--scope", "--quiet", "--collect", unit]
        command = [*scope, "--description=cri-shim keeper", "-p", "TasksMax=infinity", *command]
    else:
        command += map(str, _list_keeper_cgroups(cgroups))
    result = await process.run_process(command, env=_MALLOC_ENVIRONMENT, timeout=30)
    if result.exit_code:
        raise Unavailable(f"cannot start the keeper: {result.error_message}")


def copy_process_limits(directory: Path, keeper_pid: int) -> None:
    """Copy the daemon's rlimits, CPU affinity and priority to `keeper_pid`.

    Containers inherit them from the keeper, which may be older than the daemon's settings. The
    reaper in `directory` gets the open-file limit too.
    """
    for limit in set(range(_RLIMIT_COUNT)) - {resource.RLIMIT_NOFILE}:
        _apply_setting(resource.prlimit, keeper_pid, limit, resource.getrlimit(limit))
    _apply_setting(os.sched_setaffinity, keeper_pid, os.sched_getaffinity(0))
    _apply_setting(os.setpriority, os.PRIO_PROCESS, keeper_pid, os.getpriority(os.PRIO_PROCESS, 0))
    for pid in filter(None, (keeper_pid, _find_reaper_pid(directory))):
        _apply_setting(_raise_open_file_limit, pid)


def _raise_open_file_limit(pid: int) -> None:
    """Never lower it: the descriptors of running containers are already open."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit > resource.prlimit(pid, resource.RLIMIT_NOFILE)[1]:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _apply_setting[*Ts](setter: Callable[[*Ts], object], *arguments: *Ts) -> None:
    try:
        setter(*arguments)
    except ProcessLookupError:  # the next keeper gets the setting
        return
    except OSError as error:
        call = f"{setter.__name__}{arguments}"
        log.warning("cannot copy a process limit to the keeper", call=call, error=str(error))


async def restart_unresponsive_keeper(directory: Path) -> list[int]:
    """Have the reaper in `directory` restart its keeper, or kill a keeper that has no reaper.

    A keeper of release 0.1.0 holds the lock and ignores requests indefinitely if it cannot import
    the code to replace its reaper, as during an upgrade. Return read ends of a killed keeper's
    pipes, which the caller must keep open until the next keeper runs, to prevent SIGPIPE.
    """
    if reaper_pid := _find_reaper_pid(directory):
        with suppress(ProcessLookupError):
            os.kill(reaper_pid, signal.SIGCONT)
            os.kill(reaper_pid, protocol.RESTART_KEEPER_SIGNAL)
        return []
    # A stopped keeper can still become the reaper, which keeps terminals and exit codes.
    await thread_pool.run_in_thread(_resume_orphaned_keepers, directory)
    await asyncio.sleep(_REAPER_REPLACEMENT_TIMEOUT_SECONDS)
    return await thread_pool.run_in_thread(_kill_orphaned_keepers, directory)


def _resume_orphaned_keepers(directory: Path) -> None:
    for pid, _ in _iterate_orphaned_keepers(directory):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def _kill_orphaned_keepers(directory: Path) -> list[int]:
    pipe_fds: list[int] = []
    for pid, pipe_paths in _iterate_orphaned_keepers(directory):
        for path in pipe_paths:
            with suppress(OSError):
                pipe_fds.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return pipe_fds


def _iterate_orphaned_keepers(directory: Path) -> Iterator[tuple[int, list[Path]]]:
    """Until a reaper runs, yield the pid and pipes of each process with the lock of `directory`."""
    lock_path = directory.resolve() / layout.LOCK_FILE
    for pid in procfs.list_pids():
        with suppress(OSError):
            if not os.path.samefile(f"/proc/{pid}/cwd", directory):
                continue
            targets = {path: path.readlink() for path in Path(f"/proc/{pid}/fd").iterdir()}
            if lock_path in targets.values() and not _find_reaper_pid(directory):
                yield pid, [path for path in targets if targets[path].name.startswith("pipe:")]


async def wait_for_keeper_exit(directory: Path, cgroups: hierarchy.CgroupManager) -> None:
    """Wait up to 1 s for the reaper in `directory` to exit, and remove its cgroups if empty."""
    if reaper_pid := _find_reaper_pid(directory):
        with (
            suppress(ProcessLookupError, TimeoutError),
            closing_fd(syscalls.pidfd_open(reaper_pid)) as pidfd,
        ):
            await asyncio.wait_for(process.wait_readable(pidfd), 1)
    for cgroup in _list_keeper_cgroups(cgroups):
        with suppress(OSError):
            cgroup.rmdir()


def _find_reaper_pid(directory: Path) -> int | None:
    """Return the pid in the lock file if that process runs in `directory`, as every reaper does."""
    pid = procfs.read_text(f"{directory}/{layout.LOCK_FILE}")
    with suppress(OSError, ValueError):
        if os.path.samefile(f"/proc/{int(pid)}/cwd", directory):
            return int(pid)
    return None


def _list_keeper_cgroups(cgroups: hierarchy.CgroupManager) -> list[Path]:
    return [path / _CGROUP_NAME for path in cgroups.hierarchies if path.name != "cpuset"]
