"""Threads for disk I/O, and deferral of their jobs while an earlier keeper still writes."""

import _thread
import os
from _queue import Empty, SimpleQueue
lazy from collections.abc import Callable

from cri_shim.keeper.event_loop import EventLoop, call_and_log_errors
from cri_shim.keeper.minimal_stdlib import deque, partial

type CompletionCallback = Callable[[Exception | None], None]

_IDLE_TIMEOUT_SECONDS = 2
_START_RETRY_SECONDS = 0.2


class IoThreadPool:
    """Runs each job at once in a thread, so that a stalled disk delays no log on another.

    Each log has at most one job, which bounds the number of threads.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._jobs: SimpleQueue[tuple[Callable[[], None], CompletionCallback]] = SimpleQueue()
        self._completions: deque[tuple[CompletionCallback, Exception | None]] = deque()
        self._idle_tokens: deque[None] = deque()  # a token for each thread that no job has claimed
        self._eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        loop.add_reader(self._eventfd, self._run_completions)

    def submit(self, job: Callable[[], None], on_done: CompletionCallback) -> None:
        """Run `job` in a thread, then `on_done` on the loop with the job's error, if any."""
        if not self._claim_idle_thread():
            try:
                _thread.start_new_thread(self._run_jobs, ())
            except RuntimeError:  # at the task limit; failing the job would drop a healthy log
                self._loop.call_later(_START_RETRY_SECONDS, lambda: self.submit(job, on_done))
                return
        self._jobs.put((job, on_done))

    def _claim_idle_thread(self) -> bool:
        try:
            self._idle_tokens.pop()
        except IndexError:
            return False
        return True

    def _run_jobs(self) -> None:
        while True:
            try:
                job, on_done = self._jobs.get(timeout=_IDLE_TIMEOUT_SECONDS)
            except Empty:
                if self._claim_idle_thread():
                    return
                continue
            error = None
            try:
                job()
            except Exception as job_error:
                error = job_error
            self._idle_tokens.append(None)
            self._queue_completion(on_done, error)

    def _queue_completion(self, on_done: CompletionCallback, error: Exception | None) -> None:
        self._completions.append((on_done, error))
        os.eventfd_write(self._eventfd, 1)

    def _run_completions(self) -> None:
        os.eventfd_read(self._eventfd)
        for _ in range(len(self._completions)):
            on_done, error = self._completions.popleft()
            call_and_log_errors(partial(on_done, error))


class DeferredThreadPool:
    """Defers one log's jobs until the previous writer closes its end of `barrier_fd`."""

    def __init__(self, loop: EventLoop, thread_pool: IoThreadPool, barrier_fd: int) -> None:
        self._loop = loop
        self._thread_pool = thread_pool
        self._barrier_fd = os.dup(barrier_fd)
        self._deferred_jobs: list[tuple[Callable[[], None], CompletionCallback]] | None = []
        loop.add_reader(self._barrier_fd, self._submit_deferred_jobs)

    def submit(self, job: Callable[[], None], on_done: CompletionCallback) -> None:
        """Pass `job` and `on_done` to the thread pool, once the barrier has closed."""
        if self._deferred_jobs is None:
            self._thread_pool.submit(job, on_done)
        else:
            self._deferred_jobs.append((job, on_done))

    def _submit_deferred_jobs(self) -> None:
        self._loop.remove_reader(self._barrier_fd)
        os.close(self._barrier_fd)
        jobs = self._deferred_jobs
        self._deferred_jobs = None
        for job, on_done in jobs or ():
            self._thread_pool.submit(job, on_done)
