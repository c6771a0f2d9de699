"""Tracked tasks and single-flight calls."""

import asyncio

import pytest
from structlog.testing import capture_logs

from cri_shim.util import tasks


async def test_monitored_task_logs_its_failure():
    async def raise_error():
        raise KeyError("absent")

    with capture_logs() as records:
        await asyncio.wait([tasks.start_monitored_task(raise_error())])
    (record,) = records
    assert record["task"].endswith("raise_error")
    assert isinstance(record["exc_info"], KeyError)


async def test_monitored_task_does_not_delay_shutdown_and_is_cancelled_silently():
    with capture_logs() as records:
        task = tasks.start_monitored_task(asyncio.Event().wait())
        await tasks.wait_for_tasks(3600)
        task.cancel()
        await asyncio.wait([task])
    assert not records


async def test_retries_of_a_stuck_call_share_one_task():
    release = asyncio.Event()
    calls = []

    async def remove_object(name):
        calls.append(name)
        await release.wait()

    for _ in range(100):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(tasks.run_single_flight(remove_object, "stuck"), 0.001)
    release.set()
    await tasks.run_single_flight(remove_object, "stuck")
    assert calls == ["stuck"]
    await tasks.run_single_flight(remove_object, "stuck")
    assert calls == ["stuck", "stuck"]
