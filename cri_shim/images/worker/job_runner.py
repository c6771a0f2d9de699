"""The pull worker's job loop, and the capabilities that it drops before it starts."""

import ctypes
import json
import os
import pickle
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn, Self

from cri_shim.images.worker.unpack import unpack_layer
from cri_shim.images.worker_protocol import (
    FixupJob,
    Job,
    JobResult,
    SquashJob,
    TocJob,
    UnpackJob,
    VerifyJob,
)
from cri_shim.linux import syscalls
from cri_shim.registry.client import RegistryClient
from cri_shim.registry.content import ContentSource, open_source
from cri_shim.registry.errors import FetchError
from cri_shim.registry.types import EndpointEvent, RegistryLocation
lazy from cri_shim.images.worker.signature import find_signing_key
lazy from cri_shim.images.worker.toc_job import create_lazy_layer
lazy from cri_shim.snapshots.fixup_layer import build_fixup_layer, build_squashed_layer

_CAPABILITY_BITS = {
    "CAP_CHOWN": 0,
    "CAP_DAC_OVERRIDE": 1,
    "CAP_FOWNER": 3,
    "CAP_FSETID": 4,
    "CAP_MKNOD": 27,
    "CAP_SETFCAP": 31,
}
RETAINED_CAPABILITIES = sum(1 << bit for bit in _CAPABILITY_BITS.values())
_PR_SET_PDEATHSIG = 1
_PR_SET_NO_NEW_PRIVS = 38
_SIGKILL = 9
_CAPABILITY_VERSION_3 = 0x20080522
_HEARTBEAT_INTERVAL_SECONDS = 0.1
_stdout_lock = threading.Lock()


def drop_privileges() -> None:
    """Keep only RETAINED_CAPABILITIES, and die with the daemon. Call before any thread starts."""
    libc = ctypes.CDLL(None, use_errno=True)
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    # The effective, permitted and inheritable sets: the low halves, then the high halves.
    capability_sets = (ctypes.c_uint32 * 6)()
    libc.capget(header, capability_sets)
    retained = capability_sets[1] & RETAINED_CAPABILITIES
    if libc.capset(header, struct.pack("6I", retained, retained, 0, 0, 0, 0)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "capset")
    # Otherwise execve would restore all capabilities to root.
    syscalls.prctl(_PR_SET_NO_NEW_PRIVS, 1)
    syscalls.prctl(_PR_SET_PDEATHSIG, _SIGKILL)


class Heartbeat:
    """Sends the count of received bytes periodically, on exit, and never after that."""

    def __init__(self) -> None:
        self._received_bytes = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._send_periodically)

    def __enter__(self) -> Self:
        self._send_count()  # This exits if the daemon died before PR_SET_PDEATHSIG was set.
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        self._send_count()

    def count_bytes(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yield `chunks`, and add their sizes to the count."""
        for chunk in chunks:
            self._received_bytes += len(chunk)
            yield chunk

    def _send_periodically(self) -> None:
        while not self._stopped.wait(_HEARTBEAT_INTERVAL_SECONDS):
            self._send_count()

    def _send_count(self) -> None:
        _send_result(JobResult(is_done=False, received_bytes=self._received_bytes))


class JobRunner:
    """Runs jobs one at a time. Consecutive jobs of one pull share their connections."""

    def __init__(self) -> None:
        self._source: ContentSource | None = None

    def serve_jobs(self) -> NoReturn:
        """Read jobs from stdin and write their results to stdout, until the daemon exits."""
        while True:
            try:
                job: Job | RegistryLocation = pickle.load(sys.stdin.buffer)
            except EOFError, ConnectionError, pickle.UnpicklingError:
                os._exit(0)
            if isinstance(job, RegistryLocation):
                self._preconnect(job)
                continue
            try:
                with Heartbeat() as heartbeat:
                    result = self._run_job(job, heartbeat)
            except Exception as error:
                result = _create_error_result(FetchError.from_exception(error))
            _send_result(result)

    def _preconnect(self, location: RegistryLocation) -> None:
        self._source = open_source(location, self._source)
        assert isinstance(self._source, RegistryClient)
        with suppress(RuntimeError):  # No thread can be started, which the job will report.
            self._source.preconnect()

    def _run_job(self, job: Job, heartbeat: Heartbeat) -> JobResult:
        match job:
            case UnpackJob():
                self._source = open_source(job.location, self._source, _send_event)
                result = _run_unpack_job(self._source, job, heartbeat)
                return result._replace(endpoint_state=self._source.endpoint_state)
            case TocJob():
                self._source = open_source(job.location, self._source, _send_event)
                info = create_lazy_layer(self._source, job)
                return JobResult(layer_info=info, endpoint_state=self._source.endpoint_state)
            case FixupJob(layer_directories, output_directory):
                return JobResult(layer_info=build_fixup_layer(layer_directories, output_directory))
            case SquashJob(layer_directories, output_directory):
                info = build_squashed_layer(layer_directories, output_directory)
                return JobResult(layer_info=info)
            case VerifyJob():
                return JobResult(signing_key=find_signing_key(job))


def _run_unpack_job(source: ContentSource, job: UnpackJob, heartbeat: Heartbeat) -> JobResult:
    try:
        return JobResult(layer_info=unpack_layer(source, job, heartbeat.count_bytes))
    except Exception as error:
        fetch_error = FetchError.from_exception(error)
    result = _create_error_result(fetch_error)._replace(is_worker_unusable=True)
    if fetch_error.cause != "corrupt":
        return result
    error_message, is_retryable = source.report_corrupt_blob(job.blob, result.error_message)
    return result._replace(error_message=error_message, is_retryable=is_retryable)


def _create_error_result(error: FetchError) -> JobResult:
    return JobResult(error_cause=error.cause, error_message=str(error))


def _send_event(event: EndpointEvent) -> None:
    _send_result(JobResult(is_done=False, endpoint_event=event))


def _send_result(result: JobResult) -> None:
    try:
        with _stdout_lock:
            sys.stdout.buffer.write(json.dumps(result).encode() + b"\n")
            sys.stdout.buffer.flush()
    except ConnectionError:  # The daemon has exited.
        os._exit(0)
