"""Running blocking functions off the event loop.

`run_in_thread` uses one shared pool, so it is for functions that return soon. A function that can
hang, such as any access to a volume, gets a dedicated thread, so that hung calls delay no others.
Use `run_in_dedicated_thread` where a pod's or container's lock bounds the number of callers, and
`run_isolated` elsewhere.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

_locks_by_key: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()


class ThreadPool:
    """Up to `limit` threads, started on demand. With a `limit` of 1, jobs run in order."""

    def __init__(self, name: str, limit: int) -> None:
        self._executor = ThreadPoolExecutor(limit, name)

    async def run_job[**P, T](
        self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `function` in the pool. Once started, it completes despite cancellation."""
        call = partial(function, *args, **kwargs)
        return await asyncio.wrap_future(
            self._executor.submit(contextvars.copy_context().run, call)
        )

    def close(self) -> None:
        """Wait for the queued jobs, and stop the threads."""
        self._executor.shutdown()


async def run_in_dedicated_thread[**P, T](
    function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Run `function` in a thread that then ends, so that it may hang or change its namespaces.

    A pool's thread would run later jobs, and start later children, inside a pod.
    """
    return await asyncio.wrap_future(start_thread(partial(function, *args, **kwargs)))


async def run_isolated[**P, T](
    key: Hashable, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """As `run_in_dedicated_thread`, with at most one thread for each `key`, in order.

    A caller that times out and retries therefore adds no thread while the first call hangs.
    """
    loop = asyncio.get_running_loop()
    lock = _locks_by_key.setdefault(key, asyncio.Lock())

    def release_lock(_: Future[T]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lock.release)

    await lock.acquire()
    try:
        future = start_thread(partial(function, *args, **kwargs))
    except BaseException:
        lock.release()
        raise
    future.add_done_callback(release_lock)
    return await asyncio.wrap_future(future)


def start_thread[T](function: Callable[[], T]) -> Future[T]:
    """Run `function` in a daemon thread. An executor's would block the interpreter's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=resolve_future, name="dedicated", daemon=True, context=context).start()
    return future


run_in_thread = ThreadPool("blocking", 64).run_job
