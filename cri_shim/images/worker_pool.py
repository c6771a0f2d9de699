"""The daemon's pool of pull worker processes."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

import msgspec
import structlog

from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cgroups.temporary import TemporaryCgroup, remove_recorded_cgroups
from cri_shim.errors import CriError, PullFailed, ResourceExhausted
from cri_shim.images.worker_protocol import Job, JobResult, UnpackJob, VerifyJob
from cri_shim.linux import process, syscalls
from cri_shim.linux.filesystem import remove_tree
from cri_shim.linux.interpreter import build_python_command
from cri_shim.registry.types import RegistryLocation, SourceLocation
from cri_shim.util import installation, tasks, thread_pool

log = structlog.get_logger()
HEARTBEAT_TIMEOUT_SECONDS = 10.0
START_TIMEOUT_SECONDS = 60.0  # On a saturated node, the imports alone can take many seconds.
MAX_JOB_ATTEMPTS = 3
_MAX_LINE_BYTES = 1 << 20
_MAX_ATOMIC_SEND_BYTES = 16 << 10  # A Unix stream socket sends this much whole, or not at all.
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
# Without these, glibc returns each buffer to the kernel, and page-faults on the next one.
_MALLOC_VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_ARENA_MAX": "1",
}
_decode_result = msgspec.json.Decoder(JobResult).decode
type UpdateCallback = Callable[[JobResult], None]


class WorkerUnresponsive(PullFailed):
    """A worker sent no heartbeat, for example because it was stopped."""


class WorkerProcess:
    """One worker. It joins `cgroup`, a child of `parent_cgroup`, before its first job."""

    def __init__(
        self,
        rate_limiter_fd: int,
        temporary_directory: Path,
        parent_cgroup: str,
        cgroup: TemporaryCgroup | None,
    ) -> None:
        self.parent_cgroup = parent_cgroup
        self._cgroup = cgroup
        self._has_joined_cgroup = False
        self._is_starting = True
        self._socket, child_end = socket.socketpair()
        self._socket.setblocking(False)
        self._read_buffer = bytearray()
        with child_end:
            self.process = subprocess.Popen(
                build_python_command("cri_shim.images.worker.main", *filter(None, sys.path)),
                stdin=child_end.fileno(),
                stdout=child_end.fileno(),
                pass_fds=[rate_limiter_fd],
                env=build_environment(temporary_directory),
                start_new_session=True,
            )
        # The worker must not inherit the daemon's protection from the OOM killer. At a cgroup's
        # limit, it must be killed before any of the pod's containers.
        with suppress(OSError):
            Path(f"/proc/{self.process.pid}/oom_score_adj").write_text("1000" if cgroup else "0")

    async def run_job(self, job: Job, on_update: UpdateCallback) -> JobResult:
        """Run `job`, and pass each interim message to `on_update`.

        Raise WorkerUnresponsive if it sends no message in time.
        """
        await self._join_cgroup()
        loop = asyncio.get_running_loop()
        timeout = asyncio.timeout(self._get_timeout_seconds())
        stop_check = loop.call_later(HEARTBEAT_TIMEOUT_SECONDS, self._expire_if_stopped, timeout)
        try:
            async with timeout:
                await loop.sock_sendall(self._socket, pickle.dumps(job))
                while not (result := _decode_result(await self._read_line())).is_done:
                    timeout.reschedule(loop.time() + HEARTBEAT_TIMEOUT_SECONDS)
                    on_update(result)
            return result
        except TimeoutError:
            raise WorkerUnresponsive(
                f"the unpack worker {self.process.pid} sent no heartbeat "
                f"for {self._get_timeout_seconds():g} s"
            ) from None
        except EOFError, ConnectionError:
            raise await self._create_exit_error() from None
        finally:
            stop_check.cancel()

    def request_preconnect(self, location: RegistryLocation) -> None:
        """Have the idle worker connect to `location` in advance. It sends no result."""
        if len(message := pickle.dumps(location)) <= _MAX_ATOMIC_SEND_BYTES:
            with suppress(OSError):
                self._socket.send(message)

    async def terminate(self) -> None:
        """Kill and reap the process, and remove its cgroup."""
        self.process.kill()
        await self._wait_for_exit()
        self._socket.close()
        if self._cgroup and self._has_joined_cgroup:
            await thread_pool.run_in_thread(self._cgroup.remove_cgroup)

    def _get_timeout_seconds(self) -> float:
        return START_TIMEOUT_SECONDS if self._is_starting else HEARTBEAT_TIMEOUT_SECONDS

    def _expire_if_stopped(self, timeout: asyncio.Timeout) -> None:
        """START_TIMEOUT_SECONDS is for a slow worker, and not for one that a signal has stopped."""
        options = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        with suppress(ChildProcessError):  # It has exited.
            if self._is_starting and os.waitid(os.P_PID, self.process.pid, options):
                self._is_starting = False
                if not timeout.expired():
                    timeout.reschedule(0)

    async def _join_cgroup(self) -> None:
        if not self._cgroup or self._has_joined_cgroup:
            return
        self._has_joined_cgroup = True
        try:
            await thread_pool.run_in_thread(self._cgroup.add_process, self.process.pid)
        except OSError as error:
            raise PullFailed(
                f"cannot move the unpack worker to cgroup {self.parent_cgroup}: {error}"
            ) from error

    async def _wait_for_exit(self) -> int:
        """Wait in a thread, since pidfd_open fails when the daemon is out of descriptors."""
        return await thread_pool.run_in_dedicated_thread(self.process.wait)

    async def _create_exit_error(self) -> CriError:
        status = await self._wait_for_exit()
        if (
            status == -signal.SIGKILL
            and self._cgroup
            and await thread_pool.run_in_thread(self._cgroup.was_oom_killed)
        ):
            return ResourceExhausted(
                f"out of memory: the memory limit of the cgroup {self.parent_cgroup} "
                "killed the unpack worker (OOM)"
            )
        cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return PullFailed(f"the unpack worker {cause}")

    async def _read_line(self) -> bytearray:
        while b"\n" not in self._read_buffer:
            if len(self._read_buffer) > _MAX_LINE_BYTES:
                raise PullFailed(f"the unpack worker's reply exceeds {_MAX_LINE_BYTES} bytes")
            if not (data := await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)):
                raise EOFError
            self._read_buffer += data
        self._is_starting = False
        line, _, self._read_buffer = self._read_buffer.partition(b"\n")
        return line


class WorkerPool:
    """Starts a worker for each concurrent job, and terminates it after `idle_timeout` seconds.

    Workers create unnamed files in `temporary_directory`. Their cgroups are recorded in
    `cgroup_records_directory`, so that the next daemon can remove them after a crash.
    """

    def __init__(
        self, temporary_directory: Path, cgroups: CgroupManager, cgroup_records_directory: Path
    ) -> None:
        self.idle_timeout = 0.0
        self.prestart_limit = 0
        """No worker is started in advance while this many jobs are running."""
        self.received_bytes = 0
        """The layer bytes received from registries since the daemon started."""
        self.rate_limiter_fd = syscalls.memfd_create("bandwidth")
        self._temporary_directory = temporary_directory
        self._cgroups = cgroups
        self._cgroup_records_directory = cgroup_records_directory
        self._idle_workers: dict[WorkerProcess, asyncio.TimerHandle] = {}
        self._running_job_count = 0
        self._slotless_job_lock = asyncio.Lock()

    async def remove_stale_cgroups(self) -> None:
        """Call before the first job. Workers die with their daemon, so the cgroups are empty."""
        await thread_pool.run_in_thread(
            lambda: remove_recorded_cgroups(self._cgroup_records_directory.glob("*"))
        )

    async def run_job(
        self, job: Job, parent_cgroup: str, on_update: UpdateCallback, *, has_slot: bool
    ) -> JobResult:
        """Run `job` in a worker below `parent_cgroup`, and replace a worker that is unresponsive.

        Jobs without a download slot (`has_slot`) run one at a time, which bounds their memory.
        When this returns or raises, no process is working on `job`.
        """
        async with nullcontext() if has_slot else self._slotless_job_lock:
            for _ in range(MAX_JOB_ATTEMPTS - 1):
                try:
                    return await self._attempt_job(job, parent_cgroup, on_update)
                except WorkerUnresponsive as error:
                    log.warning("pull worker replaced", error=str(error))
                if not isinstance(job, VerifyJob) and job.output_directory:
                    await tasks.run_shielded(
                        thread_pool.run_in_dedicated_thread(remove_tree, Path(job.output_directory))
                    )
            return await self._attempt_job(job, parent_cgroup, on_update)

    def prestart_worker(self, location: SourceLocation) -> None:
        """Start an idle worker in the daemon's cgroup, for a job that is likely to follow.

        Once an endpoint of `location` has answered, the worker also connects to it.
        """
        if self.idle_timeout and self._running_job_count < self.prestart_limit:
            with suppress(ResourceExhausted):  # The job reports this error itself.
                worker = self._acquire_worker("")
                self._release_worker(worker)
                if isinstance(location, RegistryLocation) and any(
                    url.startswith("https:") for url in location.endpoint_state.manifest_source_urls
                ):
                    worker.request_preconnect(location)

    async def close(self) -> None:
        """Terminate the idle workers."""
        await asyncio.gather(*map(self._shut_down_worker, list(self._idle_workers)))

    async def _attempt_job(
        self, job: Job, parent_cgroup: str, on_update: UpdateCallback
    ) -> JobResult:
        is_download = isinstance(job, UnpackJob) and isinstance(job.location, RegistryLocation)
        counted_bytes = 0

        def count_bytes(update: JobResult) -> None:
            nonlocal counted_bytes
            if is_download and update.received_bytes > counted_bytes:
                self.received_bytes += update.received_bytes - counted_bytes
                counted_bytes = update.received_bytes
            on_update(update)

        worker = self._acquire_worker(parent_cgroup)
        self._running_job_count += 1
        try:
            result = await worker.run_job(job, count_bytes)
        except BaseException:
            await tasks.run_shielded(worker.terminate())
            raise
        finally:
            self._running_job_count -= 1
        if result.is_worker_unusable:
            await tasks.run_shielded(worker.terminate())
        else:
            self._release_worker(worker)
        return result

    def _acquire_worker(self, parent_cgroup: str) -> WorkerProcess:
        for worker in reversed(self._idle_workers):
            if worker.parent_cgroup == parent_cgroup and worker.process.poll() is None:
                self._idle_workers.pop(worker).cancel()
                return worker
        if self._idle_workers:
            self._shut_down_worker(next(iter(self._idle_workers)))
        installation.require_unchanged_installation()
        cgroup = None
        if parent_cgroup:
            record_file = self._cgroup_records_directory / f"cri-shim-pull-{os.urandom(6).hex()}"
            cgroup = TemporaryCgroup(self._cgroups, parent_cgroup, record_file)
        try:
            return WorkerProcess(
                self.rate_limiter_fd, self._temporary_directory, parent_cgroup, cgroup
            )
        except OSError as error:
            raise ResourceExhausted(f"cannot start an unpack worker: {error}") from error

    def _release_worker(self, worker: WorkerProcess) -> None:
        self._idle_workers[worker] = asyncio.get_running_loop().call_later(
            self.idle_timeout, self._shut_down_worker, worker
        )

    def _shut_down_worker(self, worker: WorkerProcess) -> asyncio.Task[None]:
        self._idle_workers.pop(worker).cancel()
        return tasks.start_background_task(worker.terminate())


def build_environment(temporary_directory: Path) -> dict[str, str]:
    """Return a worker's environment. It creates unnamed files in `temporary_directory`."""
    return {
        **process.build_child_environment(),
        **_MALLOC_VARIABLES,
        **{name: os.environ[name] for name in _CERTIFICATE_VARIABLES if name in os.environ},
        "SQLITE_TMPDIR": str(temporary_directory),
    }
