"""Tracked asyncio tasks: background work, shielding from cancellation, and retries."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable
from typing import Any

import structlog

from cri_shim.errors import CriError
from cri_shim.util.backoff import generate_delays

_INITIAL_RETRY_SECONDS = 1
_MAX_RETRY_SECONDS = 60

log = structlog.get_logger()
_tracked_tasks: set[asyncio.Task[Any]] = set()
_monitored_tasks: set[asyncio.Task[Any]] = set()
_calls_in_flight: dict[Hashable, asyncio.Task[None]] = {}


def start_background_task[T](coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Run `coroutine` as a tracked task that no caller awaits. An exception is logged."""
    task = create_tracked_task(coroutine)
    task.add_done_callback(_log_failure)
    return task


def start_monitored_task[T](coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Run `coroutine` as a long-lived task that its owner cancels. An exception is logged.

    `wait_for_tasks` does not wait for it. It outlives the RPC that starts it, so it inherits none
    of that RPC's context variables.
    """
    context = contextvars.Context()
    task = context.run(_create_task, coroutine, _monitored_tasks)
    task.add_done_callback(_log_failure, context=context)
    return task


async def run_shielded[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine`, which completes even if the caller is cancelled."""
    return await _join_task(create_tracked_task(coroutine))


async def run_single_flight[*Arguments](
    function: Callable[[*Arguments], Coroutine[Any, Any, None]], *arguments: *Arguments
) -> None:
    """Await `function(*arguments)` as `run_shielded` does, or join an equal call in flight.

    Otherwise each retry of an idempotent call would add a task that waits for the same lock.
    """
    key = function, arguments

    async def call_function() -> None:
        try:
            await function(*arguments)
        finally:
            del _calls_in_flight[key]

    if key not in _calls_in_flight:
        _calls_in_flight[key] = create_tracked_task(call_function())
        _calls_in_flight[key].set_name(function.__qualname__)
    await _join_task(_calls_in_flight[key])


async def gather_all(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run `coroutines` concurrently to completion, then raise the first exception."""
    for result in await asyncio.gather(*coroutines, return_exceptions=True):
        if result is not None:
            raise result


async def retry_with_backoff(function: Callable[[], Awaitable[None]]) -> None:
    """Call `function` until it raises no `CriError` or `OSError`, with exponential back-off."""
    for delay in generate_delays(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS):
        try:
            await function()
            return
        except (CriError, OSError) as error:
            log.warning("background task will be retried", error=str(error), seconds=delay)
        await asyncio.sleep(delay)


async def wait_for_tasks(timeout: float) -> None:
    """Wait up to `timeout` seconds for the tracked tasks, before the daemon exits."""
    if _tracked_tasks:
        await asyncio.wait(_tracked_tasks, timeout=timeout)


def create_tracked_task[T](coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Run `coroutine` as a task that stays referenced, and that `wait_for_tasks` waits for."""
    return _create_task(coroutine, _tracked_tasks)


async def cancel_and_wait(*tasks: asyncio.Task[None] | None) -> None:
    """Cancel `tasks` and wait until they have ended. None is ignored."""
    started_tasks = [task for task in tasks if task]
    for task in started_tasks:
        task.cancel()
    await asyncio.gather(*started_tasks, return_exceptions=True)


async def _join_task[T](task: asyncio.Task[T]) -> T:
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.remove_done_callback(_log_failure)  # log once, even if several callers were cancelled
        task.add_done_callback(_log_failure)
        raise


def _create_task[T](
    coroutine: Coroutine[Any, Any, T], references: set[asyncio.Task[Any]]
) -> asyncio.Task[T]:
    """The event loop references tasks weakly, so `references` holds each until it ends."""
    task = asyncio.create_task(coroutine, name=getattr(coroutine, "__qualname__", None))
    references.add(task)
    task.add_done_callback(references.discard)
    return task


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        exc_info = None if isinstance(error, CriError | OSError) else error
        message = f"{type(error).__name__}: {error}"
        log.error("background task failed", task=task.get_name(), error=message, exc_info=exc_info)
