"""Ordering and isolation of blocking calls."""

import asyncio
import threading

import pytest

from cri_shim.util.thread_pool import ThreadPool, run_in_dedicated_thread, run_isolated


async def test_pool_returns_results_and_raises_errors():
    pool = ThreadPool("test", 4)
    assert await pool.run_job(int, "ff", base=16) == 255
    with pytest.raises(ValueError, match="invalid"):
        await pool.run_job(int, "invalid")
    pool.close()


async def test_blocked_job_does_not_delay_other_jobs():
    pool = ThreadPool("test", 2)
    release = threading.Event()
    blocked_job = asyncio.create_task(pool.run_job(release.wait))
    await asyncio.sleep(0)
    await pool.run_job(release.set)
    assert await blocked_job
    pool.close()


async def test_single_thread_keeps_order_and_skips_cancelled_jobs():
    pool = ThreadPool("test", 1)
    release = threading.Event()
    completed = []
    first = asyncio.create_task(pool.run_job(release.wait))
    queued = [asyncio.create_task(pool.run_job(completed.append, index)) for index in range(4)]
    await asyncio.sleep(0)
    queued[1].cancel()
    await asyncio.sleep(0)  # The cancellation reaches the executor in a callback.
    release.set()
    await asyncio.wait([first, *queued])
    assert completed == [0, 2, 3]
    pool.close()


async def test_dedicated_thread_exits_after_its_call():
    thread = await run_in_dedicated_thread(threading.current_thread)
    thread.join(30)
    assert not thread.is_alive()


async def test_retries_of_a_hung_call_add_no_thread_and_delay_no_other_key():
    release = threading.Event()
    started = []

    def block_thread(attempt):
        started.append(attempt)
        release.wait()

    for attempt in range(100):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run_isolated("hung", block_thread, attempt), 0.001)
    assert await run_isolated("healthy", int, "7") == 7
    release.set()
    assert await run_isolated("hung", started.copy) == [0]
