"""The subset of asyncio's event loop that the keeper and reaper need, without its memory cost."""

import os
import select
import sys
import time
lazy from collections.abc import Callable

from cri_shim.keeper.minimal_stdlib import signal

type Callback = Callable[[], object]

_READABLE = select.EPOLLIN | select.EPOLLHUP | select.EPOLLERR
_WRITABLE = select.EPOLLOUT | select.EPOLLHUP | select.EPOLLERR
_MAX_ERROR_LOG_BYTES = 1 << 20
_ERROR_DELAY_SECONDS = 0.01


class Timer:
    """A `callback` that is due after `delay` seconds, while it is in the loop's `timers`."""

    def __init__(self, timers: set[Timer], delay: float, callback: Callback) -> None:
        self.deadline = time.monotonic() + delay
        self.callback = callback
        self._timers = timers
        timers.add(self)

    def cancel(self) -> None:
        """Prevent the callback from running."""
        self._timers.discard(self)


class EventLoop:
    """An epoll loop with asyncio's method names. Callbacks' exceptions are logged."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._registered_fds: set[int] = set()
        self._timers: set[Timer] = set()

    def add_reader(self, fd: int, callback: Callback) -> None:
        """Call `callback` whenever `fd` is readable."""
        self._readers[fd] = callback
        self._update_registration(fd)

    def add_writer(self, fd: int, callback: Callback) -> None:
        """Call `callback` whenever `fd` is writable."""
        self._writers[fd] = callback
        self._update_registration(fd)

    def remove_reader(self, fd: int) -> None:
        """Remove the read callback of `fd`, if it has one."""
        if self._readers.pop(fd, None):
            self._update_registration(fd)

    def remove_writer(self, fd: int) -> None:
        """Remove the write callback of `fd`, if it has one."""
        if self._writers.pop(fd, None):
            self._update_registration(fd)

    def call_later(self, delay: float, callback: Callback) -> Timer:
        """Call `callback` after `delay` seconds."""
        return Timer(self._timers, delay, callback)

    def set_signal_handlers(self, callbacks: dict[int, Callback]) -> None:
        """Run `callbacks`, by signal number, between other callbacks. Call this only once."""
        wakeup_read_fd, wakeup_write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_write_fd, warn_on_full_buffer=False)
        for signal_number in callbacks:
            signal.signal(signal_number, lambda *_: None)

        def dispatch_signals() -> None:
            for signal_number in callbacks.keys() & os.read(wakeup_read_fd, 4096):
                call_and_log_errors(callbacks[signal_number])

        self.add_reader(wakeup_read_fd, dispatch_signals)

    def run_forever(self) -> None:
        """Run iterations until the process exits."""
        while True:
            self.run_once()

    def run_once(self) -> None:
        """Wait for an event or a timer, and run the callbacks that are ready."""
        next_deadline = min((timer.deadline for timer in self._timers), default=None)
        timeout = None if next_deadline is None else max(0, next_deadline - time.monotonic())
        ready_callbacks = [
            (callbacks, fd, callbacks[fd])
            for fd, events in self._epoll.poll(timeout)
            for callbacks, event_mask in ((self._readers, _READABLE), (self._writers, _WRITABLE))
            if events & event_mask and fd in callbacks
        ]
        for callbacks, fd, callback in ready_callbacks:
            # An earlier callback may have closed `fd`, and its number may have been reused.
            if callbacks.get(fd) is callback:
                call_and_log_errors(callback)
        for timer in [timer for timer in self._timers if timer.deadline <= time.monotonic()]:
            if timer in self._timers:
                timer.cancel()
                call_and_log_errors(timer.callback)

    def _update_registration(self, fd: int) -> None:
        mask = select.EPOLLIN * (fd in self._readers) | select.EPOLLOUT * (fd in self._writers)
        if not mask:
            self._registered_fds.remove(fd)
            self._epoll.unregister(fd)
        elif fd in self._registered_fds:
            self._epoll.modify(fd, mask)
        else:
            self._epoll.register(fd, mask)
            self._registered_fds.add(fd)


def call_and_log_errors(callback: Callback) -> None:
    """Call `callback` and print any exception, so that one container's error affects no other."""
    try:
        callback()
    except Exception as error:
        try:
            if os.fstat(2).st_size > _MAX_ERROR_LOG_BYTES:
                os.ftruncate(2, 0)
        except OSError:
            pass
        sys.excepthook(type(error), error, error.__traceback__)
        time.sleep(_ERROR_DELAY_SECONDS)  # a persistent error such as EMFILE must not busy-loop
